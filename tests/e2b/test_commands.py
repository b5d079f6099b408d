"""Commands and terminals."""

import queue
from typing import Any

import e2b
import pytest
from servers import IS_OLD_SDK, Server, until


def test_a_command_runs_as_user_in_its_home_with_the_variables_of_both_levels(Sandbox: Any) -> None:
    box = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    assert (
        box.commands.run("whoami; pwd; echo $HOME $A $B", envs={"B": "é"}).stdout
        == "user\n/home/user\n/home/user sandbox é\n"
    )
    assert box.commands.run("id -u; pwd", user="root").stdout == "0\n/root\n"
    assert box.commands.run("mkdir -p a/b; sudo id -u").stdout == "0\n"
    assert [box.commands.run("pwd", cwd=cwd).stdout for cwd in ["/tmp", "a/b", "~/a"]] == [
        "/tmp\n",
        "/home/user/a/b\n",
        "/home/user/a\n",
    ]
    box.kill()


def test_output_streams_and_a_failure_has_its_code_and_both_streams(box: Any) -> None:
    out, err = list[str](), list[str]()
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run("seq 200000; echo bad >&2; exit 3", on_stdout=out.append, on_stderr=err.append)
    expected = "".join(f"{number}\n" for number in range(1, 200001))
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (3, expected, "bad\n")
    assert ("".join(out), err) == (expected, ["bad\n"])
    with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
        box.commands.run("true", cwd="/missing")
    with pytest.raises(e2b.InvalidArgumentException, match="nobody-here"):
        box.commands.run("true", user="nobody-here")


def test_a_command_is_killed_at_its_timeout(box: Any) -> None:
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=0.3)
    until(lambda: box.commands.list() == [])


def test_background_commands_are_listed_by_their_real_pids_and_killed(box: Any) -> None:
    handle = box.commands.run("sleep 600", background=True, envs={"A": "b"}, cwd="/tmp")
    other = box.commands.run("sleep 601", background=True, timeout=0)
    first, second = box.commands.list()
    assert (first.pid, first.cmd, first.args, second.pid) == (
        handle.pid,
        "/bin/bash",
        ["-l", "-c", "sleep 600"],
        other.pid,
    )
    assert (first.envs, first.cwd) == ({"A": "b"}, "/tmp")
    assert box.commands.run(f"readlink /proc/{handle.pid}/cwd").stdout == "/tmp\n"
    assert handle.kill() and box.commands.kill(other.pid)
    assert not box.commands.kill(other.pid) and box.commands.list() == []
    with pytest.raises(e2b.CommandExitException):
        handle.wait()
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(handle.pid)


def test_a_command_outlives_its_client_and_another_feeds_it_and_reads_on(box: Any) -> None:
    handle = box.commands.run("cat", background=True, stdin=True)
    handle.disconnect()
    handle = box.commands.connect(handle.pid)
    box.commands.send_stdin(handle.pid, "one ")
    handle.send_stdin("two")
    handle.close_stdin()
    assert handle.wait().stdout == "one two"
    handle = box.commands.run("wc -c", background=True, stdin=True)
    box.commands.close_stdin(handle.pid)
    assert (handle.wait().stdout, box.commands.run("cat").stdout) == ("0\n", "")


def test_a_terminal_takes_input_and_a_new_size_and_is_killed(box: Any, is_async: bool) -> None:
    shown = list[bytes]()
    follow = {"on_data": shown.append} if is_async else {}
    handle = box.pty.create(e2b.PtySize(rows=24, cols=80), envs={"A": "b"}, **follow)
    handle.disconnect()
    handle = box.pty.connect(handle.pid, **follow)
    box.pty.resize(handle.pid, e2b.PtySize(rows=30, cols=100))
    box.pty.send_stdin(handle.pid, b"echo is-$A-$TERM-$(stty size); exit\n")
    assert handle.wait(**({} if is_async else {"on_pty": shown.append})).exit_code == 0
    assert b"is-b-xterm-256color-30 100" in b"".join(shown)
    handle = box.pty.create(e2b.PtySize(rows=24, cols=80), **follow)
    assert box.pty.kill(handle.pid) and not box.pty.kill(handle.pid)


if not IS_OLD_SDK:

    def test_input_is_streamed_to_a_command_and_to_a_terminal(box: Any, is_async: bool) -> None:
        shown = queue.Queue[bytes]()
        cat = box.commands.run("head -n 2", background=True, stdin=True)
        shell = box.pty.create(e2b.PtySize(rows=24, cols=80), **({"on_data": shown.put} if is_async else {}))
        if is_async:
            for feeder, pieces in [
                (box.commands.stream_input(cat.pid), ["a\n", "b\n"]),
                (box.pty.stream_input(shell.pid), [b"exit", b" 0\n"]),
            ]:
                for piece in pieces:
                    feeder.send(piece)
                feeder.close()
        else:
            box.commands.stream_input(cat.pid, ["a\n", "b\n"])
            box.pty.stream_input(shell.pid, [b"exit", b" 0\n"])
        assert (cat.wait().stdout, shell.wait().exit_code) == ("a\nb\n", 0)


def test_a_killed_sandbox_can_be_opened_at_the_command_that_went_wrong(server: Server) -> None:
    with e2b.Sandbox.create(metadata={"sample": "went/wrong"}) as box:
        box.files.write("answer", "41")
        with pytest.raises(e2b.CommandExitException):
            box.commands.run("grep 42 answer")
        box.commands.run("rm answer")
    assert box.sandbox_id in server.ax("get", "sandboxes", "-l", "sample=went_wrong")
    (failed,) = [event for event in server.events(box, "command_finished") if event["exitCode"]]
    assert (
        server.ax("ssh", f"sandbox/{box.sandbox_id}", "--at", str(failed["seq"]), "--", "cat", "/home/user/answer")
        == "41"
    )
