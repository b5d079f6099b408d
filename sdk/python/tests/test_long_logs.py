"""A run with a long log is loaded from a saved state, and must act as if all its events had been read."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from waiting import until

pytestmark = pytest.mark.usefixtures("on_sqlite")


def restart_on_a_saved_state(rig):
    def has_state():
        with closing(sqlite3.connect(Path(rig.socket()).with_name("log.sqlite"))) as log:
            return log.execute("SELECT 1 FROM states").fetchone()

    until(has_state)
    rig.kill_server()


def test_a_sandbox_and_its_fork_remember_every_call(rig, box):
    first = box.exec("echo ran | tee -a runs", id="first")
    seqs = [box.write("count", str(count)) for count in range(260)]
    restart_on_a_saved_state(rig)
    for same in [box, *box.fork(count=1)]:
        assert same.exec("echo ran | tee -a runs", id="first").seq == first.seq
        assert same.exec("cat runs count").stdout == "ran\n259"
    assert [box.read("count", at=seqs[count]) for count in (3, 100, 258)] == [b"3", b"100", b"258"]


def test_an_ended_turn_is_replayed_and_a_new_one_starts(rig, client):
    def program(key, work):
        with client.durable("job", key=key) as context:
            context.say("starting")
            return [context.step("step", work, count, idempotent=True) for count in range(70)]

    assert program("first", str) == [str(count) for count in range(70)]
    restart_on_a_saved_state(rig)
    assert program("first", pytest.fail) == [str(count) for count in range(70)]
    rig.kill_server()
    assert program("second", abs) == list(range(70))


def test_a_model_is_shown_the_turns_of_another_agent_that_the_state_left_out(rig, client, model):
    with client.durable("chat") as context:
        for count in range(70):
            context.say(f"note {count}")
    restart_on_a_saved_state(rig)
    model.script = lambda _: "done"
    command = [rig.binary, "exec", "--conversation=chat", "--agent=coding", "--model=openai/m", "--input=go"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    shown = str(model.requests[-1]["messages"])
    assert [count for count in range(70) if f"note {count}" not in shown] == []
