"""Each key of a quota, beside an atespace that it does not hold back."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import ax
import pytest
from conftest import manifest, until


def start(server, **quotas):
    server.config["quotas"] = quotas
    assert server.start(), server.said()


def running(server):
    tasks = json.loads(server.by("viewer-a", "get", "-o", "json"))["items"]
    return [task["metadata"]["name"] for task in tasks if task["status"]["phase"] == "Running"]


def sleeper(name, **requests):
    return manifest("Task", name, {"command": ["sleep", "1000"], "resources": {"requests": requests}})


def test_tasks_over_the_quota_wait_in_order_and_hold_up_nobody_else(unstarted):
    server = unstarted
    start(server, **{"*": {"running_tasks": 2}})
    server.apply("user-a", *(sleeper(f"t{number}") for number in range(5)))
    until(lambda: running(server) == ["t0", "t1"])
    server.by("user-default", "run", "--cpu", "100m", "--", "true", atespace="default")
    assert running(server) == ["t0", "t1"]
    server.by("user-a", "cancel", "t0")
    until(lambda: running(server) == ["t1", "t2"])
    server.stop()
    assert server.start()
    until(lambda: running(server) == ["t1", "t2"])
    server.save(quotas={"*": {"running_tasks": 2}, "a": {"running_tasks": 3}})
    until(lambda: running(server) == ["t1", "t2", "t3"])


@pytest.mark.parametrize(
    ("key", "part", "whole", "more"), [("cpu", "100m", "250m", "300m"), ("memory", "64Mi", "128Mi", "1Gi")]
)
def test_what_tasks_reserve_adds_up(unstarted, key, part, whole, more):
    server = unstarted
    start(server, a={key: whole})
    server.apply("user-a", *(sleeper(name, **{key: part}) for name in "xy"))
    until(lambda: running(server) == ["x", "y"])
    assert "must state its own" in server.by("user-a", "run", "--", "true", code=125)
    assert f"quota of its atespace is {whole}" in server.by("user-a", "run", f"--{key}", more, "--", "true", code=125)
    server.apply("user-a", sleeper("z", **{key: part}))
    server.by("user-default", "run", f"--{key}", more, "--", "true", atespace="default")
    assert running(server) == ["x", "y"]
    server.by("user-a", "suspend", "x")
    until(lambda: running(server) == ["y", "z"])


def test_the_number_of_runs_holds_for_every_way_of_making_one(unstarted):
    server = unstarted
    start(server, a={"runs": 3})
    client = server.client("user-a")
    client.run("true", name="t", key="first")
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(client.run, "true") for _ in range(8)]
    assert [type(done.exception()) for done in tries if done.exception()] == [ax.QuotaExceeded] * 6
    assert client.run("true", name="t", key="first").exit_code == 0

    exported = server.by("user-a", "export", "t")
    for refusal in [
        server.by("user-a", "fork", "t", code=1),
        server.by("user-a", "exec", "--input", "hi", code=1),
        server.by("user-a", "import", "-", "--name", "u", input=exported, code=1),
        server.apply("user-a", sleeper("u"), code=1),
    ]:
        assert 'the quota of atespace "a" has runs: 3' in refusal
    server.by("user-a", "delete", "t")
    child = (
        """curl -s -w '%{http_code}' -o /dev/null -X PUT -d '{"command": ["true"]}' $AX_METADATA_URL/v1/children/c"""
    )
    assert client.run(child).stdout == "429"


def test_a_batch_and_a_parent_that_waits_leave_room_for_their_own(unstarted):
    server = unstarted
    start(server, a={"running_tasks": 1})
    (server.work / "cases").write_text("x\ny\n")
    server.by("user-a", "run", "--name", "b", "--each", "cases", "--", "true")
    child = """curl -s -X PUT -d '{"command": ["true"]}' $AX_METADATA_URL/v1/children/c?wait"""
    assert json.loads(server.client("user-a").run(child).stdout)["status"]["phase"] == "Completed"


def test_open_turns_are_counted(unstarted):
    server = unstarted
    start(server, a={"open_turns": 1})
    assert server.by("user-a", "exec", "--conversation", "c", "--input", "hi") == "done"
    with server.client("user-a").durable("long"):
        for name in ["c", "d"]:
            assert "open_turns: 1" in server.by("user-a", "exec", "--conversation", name, "--input", "hi", code=1)
    assert server.by("user-a", "exec", "--conversation", "c", "--input", "hi") == "done"


def test_storage_refuses_uploads_and_new_runs_until_files_are_freed(unstarted):
    server = unstarted
    start(server, a={"storage": "1Mi"})
    (server.work / "large").write_bytes(os.urandom(2 << 20))
    assert "storage: 1Mi" in server.by("user-a", "run", "--dir", ".", "--", "true", code=125)
    server.by("user-default", "run", "--name", "t", "--dir", ".", "--", "true", atespace="default")
    exported = server.by("user-default", "export", "t", "--files", atespace="default")
    assert "storage: 1Mi" in server.by("user-a", "import", "-", input=exported, code=1)

    # What a run has written is kept, though it is too much.
    server.by("user-a", "run", "--name", "t", "--", "sh", "-c", "head -c 2000000 /dev/urandom > large")
    assert "storage: 1Mi" in server.by("user-a", "run", "--", "true", code=125)
    server.by("user-a", "delete", "t")
    server.by("admin-a", "gc")
    server.by("user-a", "run", "--", "true")
