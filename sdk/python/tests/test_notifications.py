"""No run waits in silence: webhooks, the server's log, gauges and alerts."""

import json
import os
import re
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import ax
import pytest
from waiting import until

ASK = """curl -s $OPENAI_BASE_URL/chat/completions -d '{"model": "m", "messages": []}' > /dev/null"""


def apply(rig, kind, name, spec):
    manifest = {"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
    subprocess.run([rig.binary, "apply", "-f", "-"], input=json.dumps(manifest), text=True, check=True)


def serve(rig, *wrapper):
    """Starts `ax serve`, and returns its process, the file with its log, and a function that reads its metrics."""
    log = rig.folder.parent / "server.log"
    with log.open("w") as stderr:
        server = rig.spawn(
            *wrapper, rig.binary, "--config", rig.config, "serve", "--addr", "127.0.0.1:0", stderr=stderr
        )
    address = until(lambda: re.search(r"listening on (\S+),", log.read_text()))[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return server, log, lambda: opener.open(f"http://{address}/metrics").read().decode()


def test_every_kind_of_run_that_needs_a_person_says_so_once_also_across_a_crash(rig, client, model, hook, monkeypatch):
    model.script = lambda request: {"command": "true"}
    hook.answer = 503
    limited = {"model": "openai/m", "budget": {"modelCalls": 1}}
    twice = f"{ASK}; {ASK}; sleep 100"
    client.start(twice, name="task", notify=f"{hook.url}/own", **limited)
    client.sandbox(name="box", **limited).start(twice)
    client.batch(twice, ["a", "b", "c"], name="batch", **limited)
    assert client.conversation("chat").ask("go", model="openai/m").approval
    rule = {"host": "example.test", "approval": "required"}
    apply(rig, "Gateway", "guarded", {"egress": {"allowlist": {"hosts": [rule]}}})
    client.start("curl -s http://example.test/; sleep 100", name="held", gateway="guarded")
    client.start("sleep 100", name="keyless", model="openai/m")
    keys = {name: hook.about(name)[0]["key"] for name in ["task", "box", "batch", "chat", "held"]}
    until(lambda: client.task("keyless").status().phase == "Running")

    monkeypatch.delenv("OPENAI_API_KEY")
    client.close()
    rig.kill_server()
    hook.answer = 204
    _, log, metrics = serve(rig)
    until(lambda: len([post for post in hook.posts if post["answer"] == 204]) >= 6)
    told = {(p["metadata"]["name"], p["event"], p["reason"], p["path"], p["key"]) for p in hook.posts}
    assert told == {
        ("task", "Waiting", "BudgetExceeded", "/own", keys["task"]),
        ("box", "Waiting", "BudgetExceeded", "/default", keys["box"]),
        ("batch", "Waiting", "BudgetExceeded", "/default", keys["batch"]),
        ("chat", "Waiting", "AwaitingApproval", "/default", keys["chat"]),
        ("held", "Waiting", "AwaitingApproval", "/default", keys["held"]),
        ("keyless", "Waiting", "CredentialMissing", "/default", hook.about("keyless")[0]["key"]),
    }
    assert "WARN task/keyless in atespace default waits for a key" in log.read_text()
    assert 'ax_runs{kind="conversation",phase="Suspended",reason="AwaitingApproval"} 1\n' in metrics()
    assert 'ax_runs{kind="task",phase="Suspended",reason="CredentialMissing"} 1\n' in metrics()
    rig.ax("delete", "task/keyless")
    assert 'ax_runs{kind="task",phase="Suspended",reason="CredentialMissing"} 0\n' in metrics()

    alerts = rig.root / "deploy/helm/ax/alerts.yaml"
    rules = re.sub(r"#.*", "", alerts.read_text())
    assert all(f"# TYPE {name} " in metrics() for name in re.findall(r"\bax_\w+", rules))
    subprocess.run(
        [rig.root / ".cache/promtool/promtool", "test", "rules", alerts.parents[1] / "alerts-test.yaml"], check=True
    )


def test_only_an_ax_yaml_that_was_named_chooses_the_default_webhook(on_sqlite, rig, hook):
    rig.config.write_text(json.dumps({"notify": {"url": f"{hook.url}/configured"}}))
    refused = subprocess.run([rig.binary, "get", "tasks"], capture_output=True, text=True)
    assert "only found sets notify.url" in refused.stderr
    rig.ax("--config", rig.config, "run", "--name", "t", "--schedule", "* * * * * *", "--", "false")
    assert hook.about("t")[0]["path"] == "/configured"


def test_a_sandbox_that_waits_for_a_workspace_or_a_key_ends_at_its_ttl(rig, client):
    apply(rig, "Model", "keyless", {"provider": "openai", "model": "m"})
    for name, needs in {"a": {"workspaces": [{"name": "missing"}]}, "b": {"model": {"name": "keyless"}}}.items():
        apply(rig, "Sandbox", name, {"ttl": "1s"} | needs)
    until(lambda: [status.message for status in client.sandboxes()] == ["its time to live ran out"] * 2)
    waits = [rig.ax("events", f"sandbox/{name}") for name in "ab"]
    assert "WorkspaceMissing" in waits[0] and "CredentialMissing" in waits[1]


@pytest.mark.parametrize("reserve", ["kept", "gone"])
def test_runs_wait_out_a_full_disk_and_lose_nothing(on_sqlite, rig, model, hook, reserve):
    home, signals = Path(os.environ["AX_HOME"]), rig.folder / "signals"
    signals.mkdir()
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    mount = f'mount -t tmpfs -o size=160m,mode=700 none {home} && exec "$@"'
    server, log, metrics = serve(rig, "unshare", "--mount", *as_root, "sh", "-c", mount, "sh")
    disk = Path(f"/proc/{server.pid}/root{home}")
    folder = until(lambda: list(disk.glob("configs/*/reserve")))[0].parent
    (rig.folder / "socket").symlink_to(folder / "ax.sock")
    work = f"head -c 12M /dev/urandom > big; cksum big; until [ -e {signals}/go ]; do sleep 0.05; done"

    with ax.Client(f"unix:{rig.folder}/socket") as client:
        task, doomed = (client.start(work, name=name, mounts=[signals]) for name in ["task", "doomed"])
        box = client.sandbox(name="box", mounts=[signals])
        command = box.start(work)
        model.script = lambda request: "done" if request["messages"][-1]["role"] == "tool" else {"command": work}
        options = ["--server", f"unix:{rig.folder}/socket", "--model", "openai/m", "--mount", signals, "--yes"]
        chat = rig.spawn(rig.binary, "exec", "--conversation", "chat", "--input", "go", *options)
        until(lambda: [big.stat().st_size for big in folder.glob("scratch/*/upper*/big")] == [12 << 20] * 4)
        until(lambda: all(any(event.type == "output" for event in run.events()) for run in [task, doomed, box]))
        if reserve == "gone":
            (folder / "reserve").unlink()
        with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))
        (signals / "go").touch()

        assert {hook.about(name)[0]["reason"] for name in ["task", "doomed", "box", "chat"]} == {"DiskFull"}
        assert "task/task in atespace default waits for room" in log.read_text()
        if reserve == "kept":
            late = client.start("echo late", name="late")
            assert hook.about("late")[0]["status"]["phase"] == "Pending"
            # A notice does not wait for the log, which may have room for the reason only at the next try.
            until(lambda: task.status().reason == "DiskFull")
            until(lambda: 'ax_runs{kind="sandbox",phase="Running",reason="DiskFull"} 1\n' in metrics())
            doomed.delete()
        (disk / "filler").unlink()

        result = task.wait().check()
        rig.ax(*options[:2], "fork", "task/task", "--name", "again", "--", "cksum", "big")
        assert client.task("again").wait().check().stdout == result.stdout * 2
        assert result.status.document["status"]["attempts"] == 1
        assert box.fork().exec("cksum big").stdout == command.wait().check().stdout
        assert chat.wait(60) == 0 and len(client.conversation("chat").read("big")) == 12 << 20
        assert reserve == "gone" or late.wait().check().stdout == "late\n"
        until((folder / "reserve").exists)
