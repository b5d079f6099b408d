"""The processes that a test deals with: agents, and ax as a server and as a command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE

import controller_pb2 as executor
import grpc
import pytest
import stores
from controller_pb2_grpc import ControllerServiceStub, ConversationServiceStub
from wire import PATIENCE, AxStub, gist, text, until, v1

LAYOUTS = ["original", "renumbered", "harness"]
MODEL_VARIABLES = ["OPENAI_BASE_URL", "OPENAI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "GOOGLE_API_KEY"]


class Agents:
    def __init__(self, folder):
        self.folder, self.processes, self.ports = folder, {}, {}
        for layout in LAYOUTS:
            self.start(layout)

    def start(self, layout):
        script, port = Path(__file__).with_name("agent.py"), str(self.ports.get(layout, 0))
        process = subprocess.Popen([sys.executable, "-B", script, layout, port, self.folder], stdin=PIPE, stdout=PIPE)
        self.processes[layout], self.ports[layout] = process, int(process.stdout.readline())

    def kill(self, layout):
        self.processes[layout].kill()
        self.processes[layout].communicate()

    def open(self, gate):
        (self.folder / gate).touch()

    def noted(self, key="heard"):
        calls = self.folder / "calls"
        notes = map(json.loads, calls.read_text().split("\n")[:-1] if calls.exists() else [])
        return [note[key] for note in notes if key in note]

    def registry(self):
        def entry(name, layout):
            protocol = "harness" if layout == "harness" else "axp"
            return {"id": name, "address": f"127.0.0.1:{self.ports[layout]}", "protocol": protocol}

        more = [entry("with_underscore", "original"), entry("with-dash", "renumbered")]
        return {"max_depth": 3, "remote_agents": [entry(layout, layout) for layout in LAYOUTS] + more}


class Ax:
    def __init__(self, folder, agents):
        self.folder, self.agents, self.address, self.server = folder, agents, ":0", None
        self.env = {"AX_HOME": str(folder / "home"), "PATH": "/usr/bin:/bin"}
        self.env |= {name: os.environ[name] for name in MODEL_VARIABLES} | stores.KEYS
        self.stores = stores.sections()
        self.work = folder / "work"
        self.work.mkdir()
        self.configure()
        self.serve()

    def configure(self, **keys):
        planner = {"openai": {"model": "first"}}
        config = {"planner": planner, "registry": self.agents.registry()} | ({} if "eventlog" in keys else self.stores)
        (self.folder / "ax.yaml").write_text(json.dumps(config | keys))

    def spawn(self, *arguments, config="ax.yaml", **more):
        where = [] if "--server" in arguments else ["--config", self.folder / config]
        options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "text": True, "cwd": self.work} | more
        return subprocess.Popen([os.environ["AX"], *where, *map(str, arguments)], env=self.env, **options)

    def serve(self):
        """Starts the server, and after the first time on the same port."""
        self.messages = self.folder / "messages"
        with open(self.messages, "w") as messages:
            self.server = self.spawn("serve", "--addr", self.address, stdout=messages, stderr=messages)

        def listening():
            assert self.server.poll() is None, self.messages.read_text()
            return re.search(r"listening on (\S+),", self.messages.read_text())

        self.address = until(listening)[1]
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
        self.channel = grpc.insecure_channel(self.address, options)
        self.v1, self.conversations = AxStub(self.channel), ConversationServiceStub(self.channel)

    def crash(self):
        self.server.kill()
        self.server.wait()

    def restart(self):
        self.crash()
        self.serve()

    def stop(self):
        self.crash()
        self.channel.close()
        assert not re.search("ERROR|panicked", self.messages.read_text()), self.messages.read_text()

    def run(self, *arguments, code=0, **more):
        """Returns the output of a command or, of one that is to fail, the errors."""
        process = self.spawn(*arguments, **more)
        out, err = process.communicate(timeout=PATIENCE)
        assert process.returncode == code, f"{arguments}: {out}\n{err}"
        return (err if code else out).strip()

    def turn(self, name, words, *more, **options):
        return self.run("exec", "--conversation", name, "--input", words, *more, **options)

    def stream(self, name, *inputs, agent="original", stub=ControllerServiceStub, **more):
        inputs = [text(item) if isinstance(item, str) else item for item in inputs]
        request = executor.ExecRequest(conversation_id=name, inputs=inputs, agent_id=agent, **more)
        return stub(self.channel).Exec(request, timeout=PATIENCE)

    def exec(self, name, *inputs, **more):
        return said(self.stream(name, *inputs, **more))

    def fork(self, source, seq, name):
        request = executor.ForkConversationRequest(src_conversation_id=source, src_seq=seq, dest_conversation_id=name)
        return self.conversations.ForkConversation(request).conversation_id

    def delete(self, name):
        self.conversations.DeleteConversation(executor.DeleteConversationRequest(conversation_id=name))

    def follow(self, name, after=0, until="UNTIL_NOW"):
        return self.v1.Follow(v1.FollowRequest(run=ref(name), after=after, until=until), timeout=PATIENCE)

    def log(self, name, kind=None):
        events = [json.loads(update.event.json) for update in self.follow(name) if update.HasField("event")]
        return [event for event in events if kind in (None, event["type"])]

    def status(self, name):
        return json.loads(self.v1.Get(ref(name)).json)["status"]

    def statuses(self):
        runs = [json.loads(item.json) for item in self.v1.List(v1.ListRequest(kind="conversation")).items]
        return {run["metadata"]["name"]: run["status"] for run in runs}

    def until_status(self, name, **wanted):
        until(lambda: self.status(name).items() >= wanted.items())


def ref(name):
    return v1.Ref(kind="conversation", name=name)


def said(responses):
    return [gist(message) for response in responses for message in response.outputs]


def plan(*calls):
    """The input that has the model call these agents, each with its prompt."""
    return json.dumps([[name, {"command" if name == "bash" else "prompt": words}] for name, words in calls])


def refused(code, words, call):
    with pytest.raises(grpc.RpcError) as refusal:
        call()
    assert (refusal.value.code().name, words in refusal.value.details()) == (code, True), refusal.value.details()
