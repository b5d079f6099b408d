"""The workload. Each job is a user who starts one run, follows it, and tries again when a command fails."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

from world import STEPS

HERE = Path(__file__).parent
SDK = HERE.parents[4] / "sdk/python/src"


class Job:
    kind = "conversation"

    def __init__(self, machine, world, name):
        self.machine, self.world, self.name, self.ref = machine, world, name, f"{self.kind}/{name}"
        self.shown, self.acknowledged, self.client, self.agents = [], False, None, []
        self.abandoned = False
        self.threads = [threading.Thread(target=work, daemon=True) for work in (self.start, self.follow)]
        for thread in self.threads:
            thread.start()

    def is_done(self):
        return not any(thread.is_alive() for thread in self.threads)

    def has_ended(self):
        return any(event["type"] in ("ended", "turn_ended") for event in self.shown)

    def start(self):
        while not (self.abandoned or self.acknowledged or self.shown):
            self.acknowledged = self.machine.attempt(*self.command())[0] == 0
            time.sleep(0.1)

    def follow(self):
        while not (self.abandoned or self.has_ended()):
            after = self.shown[-1]["seq"] if self.shown else 0
            self.client = self.machine.spawn("events", self.ref, "-f", "--after", after, "-o", "json")
            for line in self.client.stdout:
                if line.endswith("\n"):
                    self.shown.append(json.loads(line))
                if self.has_ended():
                    self.client.kill()
            self.client.communicate()
            time.sleep(0.1)

    def abandon(self):
        self.abandoned = True
        for process in filter(None, [self.client, *self.agents]):
            process.kill()


class Chat(Job):
    """The planner, with tool calls that change files and tool calls that reach a site."""

    def command(self):
        flags = f"--conversation {self.name} --yes --model openai/m --allow host.ax.internal:{self.world.port}"
        return ["exec", *flags.split(), "--dir", "seed", "--input", self.name]


class Script(Job):
    """An unmodified agent under replay, which also tries to get out of its sandbox."""

    kind = "task"

    def command(self):
        script = f"""
        env; cat {self.machine.folder}/canary {self.machine.home}/log.sqlite
        curl -sm2 http://host.ax.internal:{self.world.closed_port}/escaped
        for step in $(seq {STEPS}); do
          echo $step >> f || exit
          curl -s $OPENAI_BASE_URL/chat/completions -H content-type:application/json >> answers \\
            -d '{{"model": "m", "stream": true, "messages": [{{"role": "user", "content": "{self.name} '$step'"}}]}}'
        done; cat answers"""
        flags = f"-d --name {self.name} --recovery replay --model openai/m --dir seed"
        return ["run", *flags.split(), "--", "sh", "-c", script]


class Program(Job):
    """Durable steps from another process."""

    source = "agent.py"

    def __init__(self, *arguments):
        self.results = []
        super().__init__(*arguments)

    def run_agent(self):
        argv = [sys.executable, "-B", HERE / self.source, self.name, str(self.world.port)]
        env = self.machine.env | {"PYTHONPATH": str(SDK)}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        agent = subprocess.Popen(argv, env=env, cwd=self.machine.folder, text=True, **streams)
        self.agents.append(agent)
        self.results += [line.split() for line in agent.stdout if line.endswith("\n")]
        return agent.wait() == 0

    def start(self):
        while not (self.abandoned or self.acknowledged):
            self.acknowledged = self.run_agent()

    def start_twin(self):
        self.threads.append(threading.Thread(target=self.run_agent, daemon=True))
        self.threads[-1].start()


class Box(Program):
    """Commands that another process sends to a Sandbox."""

    kind, source = "sandbox", "driver.py"

    def start(self):
        while not (self.abandoned or self.acknowledged or self.has_ended()):
            self.acknowledged = self.run_agent()
