import json
import shutil
import subprocess
from pathlib import Path

import pytest
import smmap
from harnesses import DEBIAN, ROOT, commands_in_turn, ended, write


def test_commands_end_as_they_do_in_the_docker_environment(client, harness, monkeypatch):
    monkeypatch.setenv("TOKEN", "not-for-the-log")
    program = f"""
import json, logging
from minisweagent.environments import get_environment
from minisweagent.exceptions import Submitted

logging.disable()

config = dict(environment_class="ax.minisweagent.AxEnvironment", image={DEBIAN!r}, cwd="/new", forward_env=["TOKEN"])
try:
    get_environment(config | dict(run_args=["--rm", "--gpus", "all"]))
except ValueError as error:
    print(json.dumps(str(error)))
env = get_environment(config | dict(env=dict(A="a"), run_args=["--network", "none"], container_timeout="1h"))
print(json.dumps(env.execute(dict(command="echo $A; echo $PWD >&2; echo ${{#TOKEN}} $HTTP_PROXY; exit 3"))))
print(json.dumps(env.execute(dict(command="echo started; sleep 100"), timeout=1)))
print(json.dumps(env.execute(dict(command="true"), cwd="/absent")))
try:
    env.execute(dict(command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo patch"))
except Submitted as submitted:
    print(json.dumps([submitted.messages[0]["content"], env.serialize()["info"]["sandbox"]]))
"""
    refusal, failed, late, lost, last = map(json.loads, harness("python", "-c", program).splitlines())
    assert "cannot honour --gpus all" in refusal
    assert failed == {"output": "a\n/new\n15\n", "returncode": 3, "exception_info": ""}
    assert late["returncode"] == lost["returncode"] == -1
    assert "timed out after 1 seconds" in late["exception_info"] and "/absent" in lost["exception_info"]
    box = ended(client, "tool=mini-swe-agent")
    assert last == ["patch\n", f"sandbox/{box.name}"]
    assert "not-for-the-log" not in json.dumps([event.json for event in box.events()])


@pytest.mark.slow
def test_the_swe_bench_runner_solves_an_instance_in_that_instances_image(rig, client, harness, model):
    # As in SWE-bench's images, the repository is /testbed, and root's .bashrc activates the environment for it.
    dockerfile = f"""FROM {DEBIAN}
COPY git.deb /tmp/
RUN dpkg -x /tmp/git.deb / && python3 -m venv --without-pip /opt/miniconda3/envs/testbed
RUN echo 'source /opt/miniconda3/envs/testbed/bin/activate' > /root/.bashrc
COPY testbed /testbed
WORKDIR /testbed
RUN git init -q && git add . && git -c user.name=a -c user.email=a@b.test commit -qm base
"""
    write({"image/Dockerfile": dockerfile, "image/testbed/.gitignore": "__pycache__\n"})
    shutil.copy(next((ROOT / ".cache/debian/repository").glob("git_*.deb")), "image/git.deb")
    shutil.copytree(Path(smmap.__file__).parent, "image/testbed/smmap", ignore=shutil.ignore_patterns("__pycache__"))
    source = Path("image/testbed/smmap/util.py")
    right = source.read_text()
    source.write_text(right.replace("return self.ofs + self.size", "return self.ofs - self.size"))
    client.build("image", tag="swebench/sweb.eval.x86_64.gitpython_1776_smmap-1")

    instance = {"instance_id": "gitpython__smmap-1", "problem_statement": "A window ends before it starts."}
    write({"data/test.jsonl": json.dumps(instance)})
    commands = [
        "python -c 'import sys, smmap.util as u; print(sys.prefix, u.MapWindow(5, 2).ofs_end())'; id -un",
        "sed -i 's/self.ofs - self.size/self.ofs + self.size/' smmap/util.py",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff",
    ]
    model.script = commands_in_turn(lambda task: commands)
    flags = ["--subset", "data", "--split", "test", "--model", "openai/m", "--output", "out"]
    printed = harness("mini-extra", "swebench", *flags, "--environment-class", "ax.minisweagent.AxEnvironment")
    assert len(model.requests) == 3, printed
    assert "/opt/miniconda3/envs/testbed 3\nroot\n" in model.requests[1]["messages"][-1]["content"]

    box = ended(client, "instance=gitpython__smmap-1")
    [trajectory] = Path("out").glob("*/*.traj.json")
    assert json.loads(trajectory.read_text())["info"]["sandbox"] == f"sandbox/{box.name}"
    submitted = json.loads(Path("out/preds.json").read_text())["gitpython__smmap-1"]
    from_history = json.loads(rig.ax("diff", "-l", "tool=mini-swe-agent", "--predictions"))
    assert from_history["instance_id"] == "gitpython__smmap-1"
    for prediction in (submitted, from_history):
        for direction, is_right in (([], True), (["--reverse"], False)):
            patch = ["patch", "-p1", "-d", "image/testbed", *direction]
            subprocess.run(patch, input=prediction["model_patch"], text=True, check=True)
            assert (source.read_text() == right) == is_right
