"""A run that is at work is read as it is now."""

import ax
import pytest


def test_a_fork_and_a_snapshot_of_a_running_task_have_what_it_has_just_written(client):
    task = client.start(["sleep", "infinity"], debug=True)
    task.exec("echo first > f")
    assert task.fork().exec("cat f").stdout == "first\n"
    task.exec("echo second > f")
    assert client.run("cat f", dir=task.snapshot()).stdout == "second\n"

    task.exec("mkdir -p $(printf 'd/%.0s' $(seq 300))")
    with pytest.raises(ax.Conflict, match="nested more than 256 deep"):
        task.snapshot()
    task.cancel()
    assert task.wait().snapshot is None
