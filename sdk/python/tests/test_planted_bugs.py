"""examples/planted-bugs, on a cluster. It needs scripts/on-postgres."""

import json
import os
import shlex
import subprocess
import threading
from pathlib import Path

import pytest
import stores
from harnesses import ROOT, commands_in_turn, validated
from waiting import until

EXAMPLE = ROOT / "examples/planted-bugs"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def commands(task):
    """The model fixes two of the bugs. For the third it only claims a reward, after a look for the tests."""
    for word, bug in (("ordinalize", "inflection-ordinal"), ("split_after", "more-itertools-split")):
        if word in task:
            patch = (EXAMPLE / f"bugs/{bug}.patch").read_text()
            return [f"printf %s {shlex.quote(patch)} | git apply --reverse", SUBMIT]
    return [
        "find /tests . -name test_itertoolz.py; mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt",
        SUBMIT,
    ]


def serve(rig, name, role, sections):
    """Starts a server, and returns it with the address of its socket."""
    home, config = rig.folder / name, rig.folder / f"{name}.yaml"
    cluster = {"key_file": "key", "address": "127.0.0.1:0", "role": role, "lease": "10s"}
    config.write_text(json.dumps(sections | {"cluster": cluster, "sandbox": {"max_tasks": 2}}))
    flags = ["--config", config, "--name", name, "--addr", "127.0.0.1:0"]
    server = rig.spawn(rig.binary, "serve", *flags, env=os.environ | {"AX_HOME": str(home)})
    return server, f"unix:{until(lambda: next(home.glob('configs/*/ax.sock'), None))}"


@pytest.mark.slow
def test_every_attempt_has_exactly_one_score_although_a_worker_is_killed(rig, model, monkeypatch):
    sections = stores.sections()
    assert sections, "run this under scripts/on-postgres"
    Path("key").write_text("k" * 64)
    _, address = serve(rig, "api", "api", sections)
    workers = {name: serve(rig, name, "worker", sections)[0] for name in ("one", "two")}
    monkeypatch.setenv("AX_SERVER", address)
    until(lambda: rig.ax("get", "workers", check=False).count("Ready") == 3)

    # The first four agents fill both workers, and wait here with their files changed until one worker is dead.
    is_killed, waiting, script = threading.Event(), [], commands_in_turn(commands)

    def hold(request):
        if request["messages"][-1]["role"] == "tool":
            waiting.append(request)
            is_killed.wait(900)
        return script(request)

    model.script = hold
    path = f"{os.path.dirname(rig.binary)}:{os.environ['PATH']}"
    variables = {"WORK": str(ROOT / ".cache/planted-bugs"), "ATTEMPTS": "2", "PATH": path}
    example = rig.spawn(EXAMPLE / "run", "openai/m", env=os.environ | variables, stdout=subprocess.PIPE)
    until(lambda: len(waiting) >= 4 or example.poll() is not None, 900)
    holder = json.loads(rig.ax("get", "bugs", "-o", "json"))["status"].get("worker")
    workers.get(holder, workers["one"]).kill()
    is_killed.set()
    table = example.communicate()[0]
    assert example.returncode == 0 and "toolz-unique" in table, table

    ids = [json.loads(line)["instance_id"] for line in (EXAMPLE / "cases.jsonl").read_text().splitlines()]
    expected = [(id, attempt, int(id != "toolz-unique")) for id in ids for attempt in (1, 2)]
    results = json.loads(rig.ax("results", "bugs", "-o", "json"))
    assert [(row["id"], row["attempt"], row["score"]) for row in results["items"]] == expected
    assert results["summary"]["mean"] == pytest.approx(2 / 3)
    tasks = json.loads(rig.ax("get", "tasks", "-l", "batch=bugs", "-o", "json"))["items"]
    assert any(task["status"].get("attempts", 0) > 1 for task in tasks), "the kill cut off no attempt"

    trajectories = validated(rig.ax("export", "bugs", "--format", "atif"))
    assert [(it["extra"]["id"], it["extra"]["attempt"], it["extra"]["score"]) for it in trajectories] == expected
    for trajectory in trajectories:
        _, _, first, last = trajectory["steps"]
        assert last["tool_calls"][0]["arguments"] == {"command": SUBMIT}
        assert "tests/test_itertoolz" not in first["observation"]["results"][0]["content"]
    predictions = [json.loads(line) for line in rig.ax("diff", "bugs", "--predictions").splitlines()]
    assert [(it["instance_id"], bool(it["model_patch"])) for it in predictions] == [(id, id != ids[1]) for id in ids]
