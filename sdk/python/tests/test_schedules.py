"""Tasks that run by cron."""

import json
import subprocess
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import ax
import pytest
from waiting import logged, until

EVERY_SECOND = "* * * * * *"
ASK = """curl -s $OPENAI_BASE_URL/chat/completions -d '{"model": "m", "messages": []}' > /dev/null"""


def apply(rig, name, **spec):
    manifest = {"apiVersion": "ax.io/v1alpha1", "kind": "Task", "metadata": {"name": name}, "spec": spec}
    return subprocess.run([rig.binary, "apply", "-f", "-"], input=json.dumps(manifest), capture_output=True, text=True)


def occurrences(task):
    return [event for event in task.events() if event.type == "occurrence_started"]


def test_occurrences_go_on_from_their_last_files_through_failures_a_crash_and_downtime(rig, client, hook):
    script = 'echo "$AX_OCCURRENCE $AX_SCHEDULED_AT" >> seen; [ "$AX_OCCURRENCE" != 2 ]'
    rig.ax("run", "--name", "t", "--schedule", EVERY_SECOND, "--notify", f"{hook.url}/own", "--", "sh", "-c", script)
    task = client.task("t")
    first, second = sorted(hook.about("t", 2), key=lambda post: post["status"]["schedule"]["occurrences"])[:2]
    assert [(post["event"], post["reason"]) for post in (first, second)] == [
        ("OccurrenceEnded", None),
        ("OccurrenceEnded", "Error"),
    ]
    rig.ax("suspend", "t")
    rig.ax("resume", "t")
    rig.kill_server()
    rig.ax("daemon", "stop")
    stopped = datetime.now(UTC)
    until(lambda: (datetime.now(UTC) - stopped).seconds >= 2)
    restarted = datetime.now(UTC).replace(microsecond=0)
    rig.stop_server()
    until(lambda: datetime.fromisoformat(occurrences(task)[-1]["scheduledAt"]) > restarted)
    task.cancel()

    times = [event["scheduledAt"] for event in occurrences(task)]
    assert all(earlier < later for earlier, later in pairwise(times))
    assert not [time for time in times if stopped < datetime.fromisoformat(time) < restarted]
    marks = [event.type for event in task.events() if event.type in ("occurrence_started", "occurrence_ended")]
    assert set(marks[::2]) == {"occurrence_started"} and set(marks[1::2]) == {"occurrence_ended"}
    seen = list(dict.fromkeys(task.read("seen").decode().splitlines()))
    assert seen == [f"{number} {time}" for number, time in enumerate(times, 1)][: max(len(seen), len(times) - 1)]
    assert (task.status().reason, task.status().next_occurrence) == ("Cancelled", None)


def test_each_occurrence_has_its_own_budget_timeout_and_children(client, model, hook):
    model.script = lambda request: "yes"
    calls = client.start(
        f'{ASK}; [ "$AX_OCCURRENCE" != 2 ] || {{ {ASK}; sleep 100; }}',
        name="calls",
        schedule=EVERY_SECOND,
        model="openai/m",
        budget={"modelCalls": 1},
    )
    slow = client.start("sleep 100", name="slow", schedule=EVERY_SECOND, timeout=0.2)
    child = """{"command": ["sleep", "100"]}"""
    parent = client.start(f"curl -fsX PUT $AX_METADATA_URL/v1/children/c -d '{child}'", schedule=EVERY_SECOND)

    def reasons(task, count):
        found = [event.json.get("reason") for event in logged(task, "occurrence_ended", count)][:count]
        task.cancel()
        return found

    assert reasons(slow, 2) == ["DeadlineExceeded"] * 2
    assert reasons(parent, 2) == [None] * 2
    assert reasons(calls, 3) == [None, "BudgetExceeded", None]
    children = [client.task(event["task"]).status().reason for event in logged(parent, "child_created", 2)]
    assert set(children) == {"Cancelled"}
    assert (hook.about("slow")[0]["path"], hook.about("slow")[0]["reason"]) == ("/default", "DeadlineExceeded")


def test_a_schedule_shows_its_next_time_and_can_be_forked_suspended_and_changed(rig, client, monkeypatch):
    # A server without tzdata still knows the zones.
    monkeypatch.setenv("TZDIR", "/nonexistent")
    task = client.start("echo ran", name="t", schedule="30 3 29 2 *", time_zone="Asia/Kathmandu")
    status = task.status()
    assert (status.phase, status.reason, status.settled) == ("Suspended", "Scheduled", False)
    assert f"{status.next_occurrence.astimezone(ZoneInfo('Asia/Kathmandu')):%m-%d %H:%M}" == "02-29 03:30"
    assert "-02-29 03:30:00 +0545" in rig.ax("describe", "t") and "NEXT" in rig.ax("get", "tasks")
    assert "unchanged" in rig.ax("resume", "t")
    assert not list((Path(rig.socket()).parent / "scratch").glob("*/upper*"))
    assert task.fork().wait().check().stdout == "ran\n"

    assert task.suspend().next_occurrence is None
    command = ["sh", "-c", "echo ran"]
    assert "configured" in apply(rig, "t", command=command, schedule={"cron": EVERY_SECOND}).stdout
    logged(task, "occurrence_ended")
    assert "cannot be added or removed" in apply(rig, "t", command=command).stderr


def test_a_schedule_that_cannot_be_kept_is_refused(rig, client):
    for schedule, complaint in [
        ({"cron": "61 * * * *"}, "spec.schedule.cron"),
        ({"cron": "0 0 31 4 *"}, "no year has"),
        ({"cron": "@daily", "timeZone": "Berlin"}, "such as Europe/Berlin"),
    ]:
        assert complaint in apply(rig, "t", command=["true"], schedule=schedule).stderr
    with pytest.raises(ax.Invalid, match="only a Task"):
        client.sandbox(image="any", spec={"schedule": {"cron": "@daily"}})
    with pytest.raises(ax.Error, match="a batch runs once"):
        client.batch("true", ["a"], spec={"schedule": {"cron": "@daily"}})
    with pytest.raises(TypeError, match="schedule"):
        client.run("true", schedule="@daily")
    assert client.tasks() == []
