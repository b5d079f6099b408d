"""A Sandbox's history: crashes, calls that are sent again, forks, rewinds and named snapshots."""

import socket
import threading
from contextlib import suppress
from pathlib import Path

import ax
import pytest
from ax import _proto

EVERYWHERE = "/workspace/f ~/f /tmp/f"


def mark(box, text):
    return box.exec(f"echo {text} | tee {EVERYWHERE}").check()


def marks(box):
    return box.exec(f"cat {EVERYWHERE}").stdout.split()


def test_after_a_kill_the_next_call_has_the_files_and_learns_that_the_processes_are_gone(rig, box):
    process = box.start("echo up; exec sleep 1000")
    next(process.output())
    assert not mark(box, "kept").processes_lost
    rig.kill_server()
    with pytest.warns(ax.ProcessesLost, match=box.name):
        result = box.exec(f"cat {EVERYWHERE}")
    assert (result.stdout.split(), result.processes_lost, box.processes()) == (["kept"] * 3, True, [])
    assert 0 < box.processes_lost_at < result.seq
    with pytest.raises(ax.Interrupted) as raised:
        process.wait()
    assert (raised.value.result.stdout, raised.value.result.exit_code) == ("up\n", None)
    assert not box.exec("true").processes_lost
    assert not rig.client.get_sandbox(box.name).exec("true").processes_lost


def test_a_command_that_a_kill_cuts_off_is_interrupted_and_does_not_run_again(rig, box):
    with pytest.warns(ax.ProcessesLost), pytest.raises(ax.Interrupted, match="interrupted") as raised:
        box.exec("echo once; sleep 1000", on_stdout=lambda _: rig.kill_server())
    assert raised.value.result.stdout == "once\n"
    assert [event.type for event in box.events()].count("command_started") == 1
    assert [box.exec("true").processes_lost for _ in range(2)] == [True, False]


def test_a_call_with_an_earlier_id_gets_the_earlier_answer_also_from_a_new_server(rig, box):
    def calls():
        call, run, write = rig.client._connection.call, box._ref, _proto.WriteFileRequest
        opening = write(open=write.Open(run=run, id="write", path=b"a"))
        result = box.exec("echo ran | tee -a runs", id="exec")
        return [
            (result.seq, result.stdout),
            call("WriteFile", lambda: [opening, write(data=b"first"), write(end=True)]).seq,
            call("EditFiles", _proto.EditFilesRequest(run=run, id="move", path=b"a", move_to=b"b")).seq,
            call("Rewind", _proto.RewindRequest(run=run, id="rewind", to=result.seq)).seq,
        ]

    answers = calls()
    box.write("a", "later")
    assert calls() == answers
    rig.kill_server()
    assert calls() == answers
    assert box.read_tree() == {"runs": b"ran\n", "a": b"later"}


class Cutter(socket.socket):
    """Relays to the server's socket, and hangs up once in place of passing on a reply that has some word."""

    def __init__(self, path, server):
        super().__init__(socket.AF_UNIX)
        self.cuts, self._word, self._server = 0, None, server
        self.bind(path)
        self.listen()
        threading.Thread(target=self._serve, daemon=True).start()

    def cut_at(self, word):
        self._word = word

    def _serve(self):
        with suppress(OSError):
            while client := self.accept()[0]:
                server = socket.socket(socket.AF_UNIX)
                server.connect(self._server)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._relay, args=(*ends, ends[0] is server), daemon=True).start()

    def _relay(self, source, sink, is_reply):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if is_reply and self._word and self._word in data:
                    self._word, self.cuts = None, self.cuts + 1
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def test_a_broken_connection_repeats_no_call_and_loses_no_output(rig):
    with Cutter("relay.sock", rig.socket()) as relay, ax.Client("unix:relay.sock") as client:
        client.sandboxes()
        relay.cut_at(b"box-")
        box = client.sandbox()
        relay.cut_at(b"TWO")
        script = "echo ran >> runs; echo ONE; until [ -e go ]; do sleep 0.02; done; echo two | tr a-z A-Z; echo THREE"
        result = box.exec(script, on_stdout=lambda _: rig.client.get_sandbox(box.name).write("go", ""))
        assert (result.stdout, result.processes_lost, box.read("runs")) == ("ONE\nTWO\nTHREE\n", False, b"ran\n")
        relay.cut_at(b"apiVersion")
        box.fork()
        assert (relay.cuts, len(client.sandboxes())) == (3, 2)


def test_forks_start_at_any_seq_go_their_own_ways_and_outlive_their_source(client):
    Path("key").write_text("copied\n")
    with client.sandbox(labels={"a": "1"}, env={"A": "a"}) as box:
        early = mark(box, "early")
        process = box.start(["sleep", "1000"])
        mark(box, "late")
        past, *now = (
            box.fork(early.seq),
            *box.fork(count=2, name="try", labels={"b": "2"}, env={"B": "b"}, copy=["key"]),
        )
        mark(now[0], "own")
        assert (marks(box), [found.id for found in box.processes()]) == (["late"] * 3, [process.id])
    assert [marks(fork) for fork in (past, *now)] == [["early"] * 3, ["own"] * 3, ["late"] * 3]
    assert (now[1].exec("echo $A$B; cat ~/key").stdout, now[1].processes()) == ("ab\ncopied\n", [])
    assert [status.name for status in client.sandboxes("a=1,b=2")] == ["try-1", "try-2"]
    now[0].delete()
    with pytest.raises(ax.AlreadyExists):
        past.fork(count=3, name="try")
    assert [status.name for status in client.sandboxes()] == [past.name, "try-2"]


def test_a_rewind_puts_files_back_ends_processes_and_can_itself_be_undone(box):
    before = mark(box, "before")
    process = box.start(["sleep", "1000"])
    box.write("added", "")
    after = mark(box, "after")
    assert box.rewind(before.seq) > after.seq
    with pytest.raises(ax.Interrupted):
        process.wait()
    assert (marks(box), box.exec("ls").stdout, box.processes_lost_at) == (["before"] * 3, "f\n", 0)
    box.rewind(after.seq)
    assert (marks(box), box.read("added")) == (["after"] * 3, b"")
    box.rewind(1)
    assert marks(box) == []


def test_a_named_snapshot_outlives_its_run_and_starts_any_kind_of_run(rig, client):
    with client.sandbox() as box:
        first = mark(box, "first")
        mark(box, "second")
        box.save("old", at=first.seq, labels={"age": "old"})
        box.save("new")
    rig.ax("gc")
    assert (client.snapshots(), client.snapshots("age=old")) == (["old", "new"], ["old"])
    again = client.sandbox(snapshot="old")
    assert client.run(f"cat {EVERYWHERE}", snapshot="new").stdout.split() == ["second"] * 3
    with client.durable("job", snapshot="new") as context:
        assert context.sandbox("cat f").stdout == "second\n"
    client.delete_snapshot("old")
    assert (marks(again), client.snapshots()) == (["first"] * 3, ["new"])
    with pytest.raises(ax.NotFound, match="old"):
        client.sandbox(snapshot="old")


def test_a_command_whose_files_cannot_be_saved_is_not_acknowledged_and_does_not_end_the_sandbox(rig, box):
    too_deep = "mkdir -p $(printf 'd/%.0s' $(seq 300))"
    with pytest.raises(ax.Unsaved, match="nested more than 256 deep") as raised:
        box.exec(too_deep)
    assert raised.value.result.exit_code == 0
    assert box.exec("rm -r d; touch saved").ok
    with pytest.raises(ax.Unsaved):
        box.exec(too_deep)
    rig.stop_server()
    assert box.exec("ls").stdout == "saved\n"


def test_a_server_that_is_killed_just_as_it_has_started_is_started_again(rig, monkeypatch):
    Path("ax").write_text(f'#!/bin/sh\n[ -e tried ] && exec {rig.binary} "$@"\ntouch tried; exit 1')
    Path("ax").chmod(0o755)
    monkeypatch.setenv("AX", "./ax")
    assert (rig.client.sandboxes(), Path("tried").exists()) == ([], True)
