"""Batches from Python."""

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
