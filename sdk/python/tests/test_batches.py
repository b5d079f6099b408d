"""Batches from Python."""

import os
import pty
import re
import signal
import subprocess
import termios
from pathlib import Path

import ax
import pytest


def test_records_are_run_graded_and_graded_again(client):
    for name in "ab":
        Path("tests", name).mkdir(parents=True)
        Path("tests", name, "want").write_text("a 1\n")
    cases = ({"name": name, "answer": "hidden"} for name in "ab")
    batch = client.batch(
        'echo "$NAME $AX_ATTEMPT" > out; echo "$AX_INPUT"',
        cases,
        id="name",
        show=["name"],
        attempts=2,
        env={"NAME": "{{name}}"},
        timeout=600,
        spec={"retry": {"maxRetries": 1}},
        verify="cmp out /tests/want",
        verify_copy={"tests/{{name}}": "/tests"},
    )
    assert batch.wait().ok
    scores = batch.scores()
    assert [(row.id, row.attempt, row.score) for row in scores.items] == [
        ("a", 1, 1),
        ("a", 2, 0),
        ("b", 1, 0),
        ("b", 2, 0),
    ]
    assert (scores.summary.mean, scores.summary.pass_at) == (0.25, {1: 0.25, 2: 0.5})
    first = client.task(scores.items[0].task).wait()
    assert (first.stdout, first.status.document["spec"]["retry"]) == ('{"name":"a"}\n', {"maxRetries": 1})

    batch.verify("grep -q hidden $AX_INPUT_FILE")
    assert batch.wait().ok
    assert client.get_batch(batch.name).scores().summary.mean == 1


def test_a_mistake_in_the_cases_is_refused(client):
    with pytest.raises(ax.Error, match='cases.jsonl:2: it has no field "image"'):
        client.batch("true", [{"image": "a"}, {}], image="{{image}}")
    with pytest.raises(ax.Invalid, match="one line"):
        client.batch("true", ["two\nlines"])
    assert client.tasks() == []


def test_the_progress_bar_shows_the_score_so_far(client):
    Path("cases").write_text("0\n600\n")
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    verify = "echo 0.25 > /logs/verifier/reward.txt"
    command = [os.environ["AX"], "run", "--each", "cases", "--verify", verify, "--", "sh", "-c", "exec sleep $AX_INPUT"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as running:
        os.close(terminal)
        shown = b""
        while not re.search(rb"Score 0\.250 .* 1/2", shown):
            shown += os.read(reader, 4096)
        running.send_signal(signal.SIGINT)
    os.close(reader)
    assert running.returncode == 130


def test_a_submission_that_is_sent_again_runs_no_attempt_again(client):
    task = ax._proto.CreateTaskRequest(name="again", spec_json='{"command": ["false"]}', idempotency_key="once")
    for _ in range(2):
        client._connection.call("StartBatch", ax._proto.StartBatchRequest(task=task, inputs=["a"], parallel=1))
        events = list(client.task("again").events(follow=True))
    assert [event.type for event in events].count("attempt_ended") == 1
