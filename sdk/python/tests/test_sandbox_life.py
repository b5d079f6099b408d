"""A Sandbox's options, its idleness and its end, and what applies to it as to a Task."""

import json
import os
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import ax
import pytest
from waiting import logged, until

IDLE = {"idle": {"freezeAfter": "100ms", "suspendAfter": "300ms"}}


def manifest(kind, name, **spec):
    return {"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def test_every_kind_of_run_takes_copies_and_workspaces(client, model):
    Path("notes").mkdir()
    for path in ("notes/note", "a", "b"):
        Path(path).write_text(f"{path}\n")
    client.apply(manifest("Workspace", "notes", local={"path": os.path.abspath("notes")}))
    options = {"copy": [Path("a"), "b:deep/c"], "workspace": "notes:/data"}
    script, printed = "cat note ~/a ~/deep/c; pwd", "notes/note\na\nb\n/data\n"
    assert client.sandbox(**options).exec(script).stdout == printed
    assert client.run(script, **options).stdout == printed
    assert dict(client.fan_out({1: "cat ~/c"}, copy={"b": "c"}))[1].stdout == "b\n"
    model.script = lambda request: "Done." if request["messages"][-1]["role"] == "tool" else {"command": script}
    client.conversation(**options).ask("Look", approve_all=True).check()
    assert printed in model.requests[-1]["messages"][-1]["content"]


def test_limits_mounts_keys_and_atespaces_apply(client):
    Path("shown").write_text("host")
    box = client.sandbox(key="k", mounts=["shown"], cpu=1, memory="64Mi", pids=64, disk="1Gi", runtime="native")
    assert box.status().document["spec"]["resources"]["limits"].keys() == {"cpu", "memory", "pids", "disk"}
    assert box.exec(["cat", os.path.abspath("shown")]).stdout == "host"
    assert not box.exec(["python3", "-c", "b'x' * (500 << 20)"]).ok
    assert box.exec("true").ok
    assert client.sandbox(key="other").name == client.sandbox(key="other").name != box.name
    with ax.Client(atespace="team") as tenant, pytest.raises(ax.NotFound):
        tenant.get_sandbox(box.name)
    with pytest.raises(ax.Conflict, match="absent"):
        client.sandbox(image="oci:absent")


def test_a_step_that_a_rule_has_thinned_says_so(client):
    box = client.sandbox(keep_history=1)
    first, last = (box.exec(f"echo {word} > file") for word in ("first", "last"))
    until(lambda: not is_readable(box, first.seq))
    for use in (box.rewind, lambda seq: box.fork(at=seq)):
        with pytest.raises(ax.Conflict, match="history was thinned"):
            use(first.seq)
    assert box.fork(at=last.seq).exec("cat file").stdout == "last\n"


def test_a_conversation_goes_on_after_thinning_and_is_not_forked_where_its_files_are_gone(client, model):
    model.script = lambda request: "Done." if request["messages"][-1]["role"] == "tool" else {"command": "echo >> file"}
    chat = client.conversation(keep_history=1)
    for _ in range(2):
        chat.ask("Write", approve_all=True).check()
    first = next(event["seq"] for event in chat.events() if event["type"] == "turn_ended")
    until(lambda: not is_readable(chat, first))
    with pytest.raises(ax.Conflict, match="history was thinned"):
        chat.fork(at=first)
    fork = chat.fork()
    fork.ask("Write", approve_all=True).check()
    assert (chat.read("file"), fork.read("file")) == (b"\n\n", b"\n\n\n")


def is_readable(box, seq):
    try:
        return bool(box.read("file", at=seq))
    except ax.Conflict:
        return False


def test_an_idle_sandbox_is_suspended_and_woken_but_one_with_a_process_is_only_frozen(client):
    commanded, left_behind, empty = (client.sandbox(spec=IDLE) for _ in range(3))
    process = commanded.start(["cat"], open_stdin=True)
    pid = left_behind.exec("mkfifo /tmp/p; cat /tmp/p >/dev/null 2>&1 & echo $!").stdout
    until(lambda: [box.status().reason for box in (commanded, left_behind)] == ["Frozen"] * 2)
    # By the time that this one has been suspended twice, the others have been idle for longer than that takes.
    for text in ("one", "two"):
        empty.write("f", text)
        until(lambda: empty.status().reason == "Idle")
    result = empty.exec("cat f")
    assert (result.stdout, result.processes_lost) == ("two", False)
    process.send("alive", close=True)
    assert (process.wait().stdout, left_behind.exec(f"kill -0 {pid}").ok) == ("alive", True)


def test_a_suspension_by_hand_ends_processes_and_says_so(box):
    box.start(["sleep", "1000"])
    assert box.suspend().phase == "Suspended"
    with pytest.warns(ax.ProcessesLost):
        box.write("f", "")
    assert box.exec("cat f").check().processes_lost


def test_a_ttl_ends_a_sandbox_unless_it_is_extended_and_its_files_stay(client):
    extended = client.sandbox(ttl=2)
    first_end = extended.status().expires_at
    assert extended.extend(timedelta(hours=1)).expires_at > first_end + timedelta(minutes=59)
    heir = extended.fork()
    assert heir.status().expires_at == extended.status().expires_at
    box, asleep = client.sandbox(ttl=3600), client.sandbox(ttl=3600)
    seq, process = box.write("f", "kept"), box.start(["sleep", "1000"])
    asleep.suspend()
    for short in (box, asleep):
        short.extend(0.2)
    with pytest.raises(ax.Interrupted, match="time to live"):
        process.wait(20)
    until(lambda: [short.status().phase for short in (box, asleep)] == ["Completed"] * 2)
    for call in (lambda: box.exec("true"), lambda: box.write("f", ""), lambda: box.rewind(seq), lambda: box.extend(9)):
        with pytest.raises(ax.Conflict, match="ended"):
            call()
    assert (box.read("f"), box.fork().exec("cat f").stdout) == (b"kept", "kept")
    until(lambda: time.time() > first_end.timestamp() + 0.2)
    assert extended.exec("true").ok
    assert extended.cancel().reason == "Cancelled"
    with pytest.raises(ax.Conflict, match="ended"):
        extended.exec("true")
    extended.delete()
    with pytest.raises(ax.NotFound):
        extended.exec("true")


def test_a_gateway_lets_requests_out_and_the_router_leads_them_in(rig, client, model):
    hosts = [{"host": "host.ax.internal", "port": model.server_port}]
    listeners = [{"name": "http", "port": 8080, "protocol": "HTTP"}]
    client.apply(manifest("Gateway", "web", listeners=listeners, egress={"allowlist": {"hosts": hosts}}))
    model.script = lambda request: "reached"
    box, fetch = client.sandbox(gateway="web", spec=IDLE), f"curl -fsS -d {{}} host.ax.internal:{model.server_port}"
    assert "reached" in box.exec(fetch).check().stdout
    assert not client.sandbox().exec(fetch).ok

    def get(port=""):
        headers = [f"-H{name}: {value}" for name, value in box.router_headers(port).items()]
        through = ["--noproxy", "*", "--unix-socket", rig.socket()]
        return subprocess.check_output(["curl", "-sS", *through, *headers, "http://localhost/page"], text=True)

    box.write("page", "served")
    box.start(["python3", "-m", "http.server", "8080"])
    assert (get(), get("http"), get(8080)) == ("served",) * 3
    until(lambda: box.status().reason == "Frozen")
    assert get() == "served"


def test_a_model_is_called_without_its_key_and_forks_share_the_budget(client, model):
    model.script = lambda request: "hello"
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}]})
    ask = f"curl -fsS $OPENAI_BASE_URL/chat/completions -H content-type:application/json -d '{body}'"
    box = client.sandbox(model="openai/m", budget={"modelCalls": 2})
    assert "scripted" not in box.exec("env").stdout
    assert "hello" in box.exec(ask).check().stdout
    assert "hello" in box.fork().exec(ask).check().stdout
    with pytest.warns(ax.ProcessesLost), pytest.raises(ax.Interrupted):
        box.exec(ask)
    assert (box.status().reason, len(model.requests), len(logged(box, "model_answered"))) == ("BudgetExceeded", 2, 1)
    with pytest.raises(ax.Conflict, match="(?i)budget"):
        box.exec("true")
    assert box.listdir() == []


BACKEND = """
import zipfile

def build_editable(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/app-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("app.pth", "/workspace")
        wheel.writestr("app-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: app\\nVersion: 1\\n")
        wheel.writestr("app-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("app-1.dist-info/RECORD", "")
    return "app-1-py3-none-any.whl"
"""


def test_a_package_that_pip_installed_once_is_in_every_fork(rig):
    Path("pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]')
    Path("backend.py").write_text(BACKEND)
    Path("app.py").write_text("print(open('/workspace/fix.patch').read())")
    with ax.Client() as client, client.sandbox(env={"PIP_BREAK_SYSTEM_PACKAGES": "1"}, dir=".") as box:
        before = box.exec("pip install -e .", timeout=300).check()
        box.write("fix.patch", "patch")
        tries = box.fork(count=8)
        box.rewind(before.seq)
        assert "FileNotFoundError" in box.exec("python3 -m app", cwd="/").stderr
    assert [fork.exec("python3 -m app", cwd="/").stdout for fork in tries[::7]] == ["patch\n"] * 2
    assert len(rig.client.sandboxes()) == 8
