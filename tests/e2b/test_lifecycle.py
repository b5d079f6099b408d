"""Creating, finding, pausing, copying and ending sandboxes."""

import os
import shutil
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import e2b
import pytest
from servers import IS_OLD_SDK, ROOT, Server, options, until

COUNTER = "for ((n = 1; ; n++)); do echo $n >> count; sleep 0.02; done"


def seconds_left(box: Any) -> float:
    return float((box.get_info().end_at - datetime.now(UTC)).total_seconds())


def test_a_sandbox_is_found_again_and_once_killed_it_is_not(Sandbox: Any) -> None:
    box = Sandbox.create(timeout=100, metadata={"key": "a value"})
    box.files.write("f", "kept")
    info = box.get_info()
    assert (info.sandbox_id, info.template_id, info.state.value, info.metadata) == (
        box.sandbox_id,
        "base",
        "running",
        {"key": "a value"},
    )
    assert box.is_running() and 0 < seconds_left(box) <= 100
    assert Sandbox.connect(box.sandbox_id, timeout=1000).files.read("f") == "kept"
    box.connect(timeout=200)
    assert 900 < seconds_left(box) <= 1000
    box.set_timeout(200)
    assert 100 < seconds_left(box) <= 200

    handle = box.commands.run("sleep 600", background=True)
    assert box.kill() and not Sandbox.kill(box.sandbox_id) and not box.is_running()
    for call in [handle.wait, lambda: box.commands.run("true"), lambda: box.files.read("f")]:
        with pytest.raises(e2b.TimeoutException, match="was not found"):
            call()
    for call in [
        box.get_info,
        box.connect,
        box.pause,
        lambda: box.set_timeout(9),
        lambda: Sandbox.connect("No such id"),
    ]:
        with pytest.raises(e2b.SandboxNotFoundException):
            call()


def test_a_list_is_filtered_and_comes_in_pages_with_the_newest_first(Sandbox: Any) -> None:
    group = {"group & co": f"{uuid.uuid4()} =%20+é"}
    killed, first, second, third = [Sandbox.create(metadata=group | {"n": str(n)}) for n in range(4)]
    killed.kill()
    Sandbox.beta_pause(second.sandbox_id)

    def ids(**query: Any) -> list[str]:
        return [one.sandbox_id for one in Sandbox.list(e2b.SandboxQuery(**query)).next_items()]

    pages = Sandbox.list(e2b.SandboxQuery(metadata=group), limit=2)
    assert [[one.metadata["n"] for one in pages.next_items()] for _ in range(2)] == [["3", "2"], ["1"]]
    assert not pages.has_next
    assert ids(metadata=group | {"n": "1"}) == [first.sandbox_id]
    assert ids(metadata=group, state=[e2b.SandboxState.PAUSED]) == [second.sandbox_id]
    assert len(ids(metadata=group, state=list(e2b.SandboxState))) == 3
    if not IS_OLD_SDK:
        assert ids(metadata=group, started_after=third.get_info().started_at, template="base") == [third.sandbox_id]
        assert (
            Sandbox.list(e2b.SandboxQuery(metadata=group), order="asc").next_items()[0].sandbox_id == first.sandbox_id
        )
    assert all(box.kill() for box in [first, second, third])


def test_a_pause_stops_the_processes_and_they_go_on_afterwards(box: Any, server: Server) -> None:
    handle = box.commands.run(COUNTER, background=True)
    until(lambda: box.files.exists("count"))
    assert box.pause() and not box.pause()
    assert (box.get_info().state.value, box.is_running()) == ("paused", False)
    with pytest.raises(e2b.TimeoutException, match="paused"):
        box.commands.run("true")
    copies = [server.folder / f"{box.sandbox_id}-{n}" for n in range(2)]
    for copy in copies:
        server.ax("cp", f"sandbox/{box.sandbox_id}:/home/user/count", str(copy))
    stopped_at = copies[0].read_text()
    assert copies[1].read_text() == stopped_at

    assert box.connect().commands.run(f"kill -0 {handle.pid}").exit_code == 0
    assert [process.pid for process in box.commands.list()] == [handle.pid]
    counted = until(lambda: (text := box.files.read("count")) != stopped_at and text).split()
    assert counted == [str(n + 1) for n in range(len(counted))]
    assert box.pause(keep_memory=False)
    assert box.connect().commands.list() == [] and box.files.read("count").startswith(stopped_at)


def test_at_its_timeout_a_sandbox_ends_or_pauses_and_a_request_can_resume_it(server: Server) -> None:
    lifecycles: list[Any] = [None, {"on_timeout": "pause"}, {"on_timeout": "pause", "auto_resume": True}]
    lifecycles.append({"on_timeout": {"action": "pause", "keep_memory": False}})
    boxes = ends, pauses, resumes, reboots = [e2b.Sandbox.create(lifecycle=lifecycle) for lifecycle in lifecycles]
    for box in boxes:
        box.commands.run("sleep 600", background=True)
        box.set_timeout(0)
    until(lambda: not ends.is_running())
    for box in boxes[1:]:
        until(lambda box=box: server.get(box)["status"]["reason"] in ["Paused", "TaskSuspended"])
        assert box.get_info().state.value == "paused"
    assert not pauses.is_running() and len(pauses.connect().commands.list()) == 1
    assert resumes.commands.run("echo woken").stdout == "woken\n"
    assert len(resumes.commands.list()) == 1 and seconds_left(resumes) > 200
    assert resumes.get_info().lifecycle["auto_resume"] and reboots.connect().commands.list() == []
    assert [box.kill() for box in boxes] == [False, True, True, True]


def test_a_snapshot_is_a_template_until_it_is_deleted(Sandbox: Any) -> None:
    box, name = Sandbox.create(envs={"A": "kept"}), f"Team/{uuid.uuid4()}"
    box.files.write("f", "first")
    unnamed, named = box.create_snapshot(), box.create_snapshot(name=name)
    box.files.write("f", "second")
    assert box.create_snapshot(name=name).snapshot_id == named.snapshot_id and named.names == [f"{name}:default"]
    assert [one.snapshot_id for one in box.list_snapshots().next_items()] == [named.snapshot_id, unnamed.snapshot_id]
    box.commands.run("sleep 600", background=True)
    with pytest.raises(e2b.SandboxException, match="keeps only files"):
        box.create_snapshot()
    if not IS_OLD_SDK:
        assert Sandbox.delete_snapshot(box.create_snapshot(mode="filesystem").snapshot_id)
    assert box.kill() and Sandbox.create(name).kill()
    for template, text in [(unnamed.snapshot_id, "first"), (named.snapshot_id, "second")]:
        copy = Sandbox.create(template)
        assert copy.commands.run("echo $(whoami) $A $(cat f)").stdout == f"user kept {text}\n"
        assert copy.kill() and Sandbox.delete_snapshot(template) and not Sandbox.delete_snapshot(template)
    with pytest.raises(e2b.SandboxException, match="404.*ax build -t .*Template.build"):
        Sandbox.create(name)


def test_metrics_show_what_the_processes_use(box: Any) -> None:
    box.commands.run("head -c 3000000 /dev/urandom > big")
    box.commands.run("python3 -c 'held = b\"x\" * 50_000_000\nwhile True: pass'", background=True)
    last = until(lambda: (last := box.get_metrics()[-1]).mem_used > 50_000_000 and last.cpu_used_pct > 0 and last)
    assert last.cpu_count >= 1 and last.mem_used < last.mem_total and 3_000_000 <= last.disk_used < last.disk_total
    assert box.get_metrics(end=datetime.now(UTC) - timedelta(days=1)) == []


if not IS_OLD_SDK:

    def test_forks_have_the_files_and_the_processes_or_else_are_refused(box: Any) -> None:
        box.files.write("f", "source")
        one, two = box.fork(count=2, timeout=50)
        one.files.write("f", "one")
        assert [each.files.read("f") for each in [box, one, two]] == ["source", "one", "source"]
        assert two.commands.run("echo $E2B_SANDBOX $E2B_SANDBOX_ID").stdout == f"true {two.sandbox_id}\n"
        assert 0 < seconds_left(two) <= 50 and one.kill() and two.kill()
        box.commands.run("setsid sleep 600 > /dev/null 2>&1 &")
        if os.environ.get("AX_TEST_HAS_CHECKPOINTS"):
            assert "sleep" in box.fork()[0].commands.run("cat /proc/[0-9]*/comm").stdout
        else:
            with pytest.raises(e2b.SandboxException, match="only under gVisor"):
                box.fork()

    def test_a_size_is_a_limit_and_an_idempotency_key_makes_one_sandbox(server: Server) -> None:
        key = str(uuid.uuid4())
        box, again = [e2b.Sandbox.create(cpu_count=1, memory_mb=256, idempotency_key=key) for _ in range(2)]
        assert (again.sandbox_id, box.get_info().cpu_count, box.get_info().memory_mb) == (box.sandbox_id, 1, 256)
        assert server.get(box)["spec"]["resources"]["limits"] == {"cpu": "1", "memory": "256Mi"}
        with pytest.raises(e2b.SandboxException, match="another request"):
            e2b.Sandbox.create(idempotency_key=key)
        box.commands.run("sleep 600", background=True)
        assert box.pause() and box.connect(on_resume="reboot").commands.list() == [] and box.kill()


def test_what_ax_cannot_honour_is_an_error_that_names_it(server: Server) -> None:
    refused: dict[str, dict[str, Any]] = {
        "mcp": {"mcp": {"duckduckgo": {}}},
        "volumeMounts": {"volume_mounts": {"/data": "volume"}},
        "rules": {"network": {"rules": {"api.example.test": [{"transform": {"headers": {"A": "b"}}}]}}},
        "example.test": {"network": {"deny_out": ["example.test"]}},
    }
    if not IS_OLD_SDK:
        refused["httpsPorts"] = {"network": {"https_ports": [8443]}}
        refused["exposeLocalhostPorts"] = {"network": {"expose_localhost_ports": False}}
        refused["pausedRetentionSeconds"] = {"lifecycle": {"paused_retention": 3600}}
    for word, arguments in refused.items():
        with pytest.raises(e2b.SandboxException, match=f"400.*{word}"):
            e2b.Sandbox.create(**arguments)
    with pytest.raises(Exception, match="501.*does not support POST /volumes"):
        e2b.Volume.create("data")


def test_an_image_that_names_no_user_runs_commands_as_user(server: Server, folder: Path) -> None:
    """crates/ax/tests/e2e/e2b.rs also runs this on a server with a single id."""
    shutil.copy(ROOT / ".cache/registry/busybox", folder)
    server.ax("build", "-t", "no-user", "-f", str(ROOT / "tests/e2b/tiny.Dockerfile"), str(folder))
    with e2b.Sandbox.create("no-user") as box:
        box.files.write("notes", "kept")
        assert box.commands.run("echo $USER $PWD $(cat notes); touch mine").stdout == "user /home/user kept\n"


def test_ax_yaml_names_the_default_templates_image_and_a_crash_loses_only_processes(folder: Path) -> None:
    with Server(folder, {"e2b": {"image": f"oci:{ROOT}/.cache/debian/image"}}) as own:
        box = e2b.Sandbox.create(**options(own.relay()))
        assert box.commands.run("whoami; pwd; touch f").stdout == "user\n/home/user\n"
        box.commands.run("touch /usr/bin/new", user="root")
        box.commands.run("sleep 600", background=True)
        own.crash()
        until(lambda: own.run("daemon", "status").returncode)
        assert box.commands.run("ls f /usr/bin/new").stdout == "/usr/bin/new\nf\n" and box.commands.list() == []
