"""A Sandbox's commands."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import ax
import pytest
from waiting import until

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


def sleepers(box):
    """The arguments of each `sleep` that runs in the sandbox."""
    listing = box.exec("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '").stdout
    return {number for number in ("1001", "1002", "1003", "1004", "1005") if f"sleep {number} " in listing}


def test_a_command_takes_a_script_or_argv_a_folder_variables_and_input(client):
    box = client.sandbox(env={"A": "a", "B": "b"})
    script = "pwd; echo $A$B; cat; echo oh >&2; [[ -n $BASH ]] && exit 3"
    result = box.exec(script, cwd="/usr", env={"B": "unlogged"}, stdin="héllo")
    assert (result.stdout, result.stderr, result.exit_code, result.ok) == ("/usr\naunlogged\nhéllo", "oh\n", 3, False)
    with pytest.raises(ax.RunFailed, match="code 3\noh"):
        result.check()
    started, finished = (event for event in box.events() if event.type.startswith("command_"))
    assert (started["script"], started["env"], finished.seq, finished["exitCode"]) == (script, ["B"], result.seq, 3)
    assert box.exec(["echo", "$A *"]).check().stdout == "$A *\n"
    assert [box.exec("pwd", cwd=cwd).stdout for cwd in ("", "~", "..")] == ["/workspace\n", "/home/agent\n", "/\n"]
    assert (box.exec("cat").stdout, box.exec("kill -TERM $$").exit_code) == ("", 143)


def test_input_and_output_are_bytes_of_any_size(box):
    data = bytes(range(256)) * 20_000
    assert box.exec(["cat"], stdin=data).stdout_bytes == data
    assert box.exec(["head", "-c3"], stdin=data).stdout_bytes == data[:3]
    assert box.exec(r"printf '\xff' >&2").stderr == "\ufffd"


def test_output_arrives_while_the_command_runs(box):
    out, err = [], []

    def hear(data):
        out.append(data)
        box.write("go", "")

    box.exec(f"printf one; {UNTIL_GO}; printf two >&2", on_stdout=hear, on_stderr=err.append, timeout=20).check()
    assert (out, err) == ([b"one"], [b"two"])


def test_a_terminal_has_a_size_takes_keys_and_can_be_resized(box):
    assert box.exec("test -t 0 && stty size >&2", terminal=True).stdout == "24 80\r\n"
    process = box.start("stty -echo size; read line; stty size; echo got $line; exec cat", terminal=(10, 50))
    assert next(process.output()).data.startswith(b"10 50")
    process.resize(30, 100)
    process.send("it\n", close=True)
    assert process.wait(20).check().stdout == "10 50\r\n30 100\r\ngot it\r\n"


def test_several_commands_run_at_once_and_each_gets_its_own_output(box):
    def meet(number):
        return box.exec(f"touch {number}; until [ $(ls | wc -l) = 6 ]; do sleep 0.02; done; echo {number}", timeout=20)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(meet, range(6)))
    assert [result.check().stdout for result in results] == [f"{number}\n" for number in range(6)]
    assert len({result.seq for result in results}) == 6


def test_a_second_client_lists_joins_feeds_and_signals_a_background_command(box):
    script = "trap 'echo hup; exit 7' HUP; read line; echo got $line; while :; do sleep 0.02; done 2>/dev/null"
    mine, other = box.start(script, open_stdin=True), box.start(["cat"], stdin="a", open_stdin=True)
    with ax.Client() as second, second.get_sandbox(box.name) as same:
        assert [(found.id, found.command) for found in same.processes()] == [(mine.id, script), (other.id, ["cat"])]
        joined = same.attach(mine.id)
        joined.send("food\n")
        first = next(joined.output())
        assert (first.stream, first.data) == ("stdout", b"got food\n")
        with pytest.raises(TimeoutError):
            joined.wait(0.1)
        joined.signal(signal.SIGHUP)
        assert [chunk.data for chunk in joined.output(after=first.seq)] == [b"hup\n"]
    assert (mine.wait().exit_code, mine.wait().stdout) == (7, "got food\nhup\n")
    other.send("b")
    other.close_stdin()
    assert (other.wait().stdout, box.processes()) == ("ab", [])
    other.kill()
    with pytest.raises(ax.Conflict):
        other.send("late")


def test_a_session_keeps_its_folder_variables_and_functions_also_in_a_fork_and_after_a_rewind(box):
    before = box.exec("mkdir d; cd d; export A=1; B='2  2'; f() { echo f$A; }", session="s").check()
    look = 'echo "$PWD $A $B"; f'
    assert box.exec(look, session="s").stdout == "/workspace/d 1 2  2\nf1\n"
    assert [box.exec("echo $PWD$A", **options).stdout for options in ({}, {"session": "t"})] == ["/workspace\n"] * 2
    assert box.exec("A=3; exit 4", session="s").exit_code == 4
    assert box.fork().exec("f", session="s").stdout == "f3\n"
    box.rewind(before.seq)
    assert box.exec("f", session="s").stdout == "f1\n"


def test_a_session_takes_cwd_as_any_command_does_and_runs_nothing_once_its_folder_is_gone(box):
    box.exec("mkdir sub; touch precious").check()
    assert [box.exec("pwd", cwd="sub", session="s").stdout for _ in range(2)] == ["/workspace/sub\n"] * 2
    with pytest.raises(ax.NotStarted, match="absent"):
        box.exec("true", cwd="absent", session="s")
    box.remove("sub")
    refused = box.exec("rm -f *", session="s")
    assert refused.exit_code == 126 and "cannot enter /workspace/sub" in refused.stderr
    assert box.exec("ls", session="s").stdout == "precious\n"
    with pytest.raises(TypeError, match="variable A must be a str"):
        box.exec("true", env={"A": 1})


def test_a_timeout_or_a_kill_ends_all_that_the_command_started_and_nothing_else(box):
    bystander = box.start(["sleep", "1001"])
    box.exec("sleep 1002 >/dev/null 2>&1 &").check()
    escapes = "trap '' TERM; (setsid env -i sleep 1003 >/dev/null 2>&1 &); sleep 1004 & echo begun; sleep 1005"
    result = box.exec(escapes, timeout=0.7)
    assert (result.timed_out, result.ok, result.stdout, result.processes_lost) == (True, False, "begun\n", False)
    with pytest.raises(ax.RunFailed, match="timed out"):
        result.check()
    assert sleepers(box) == {"1001", "1002"}
    victim = box.start(escapes)
    until(lambda: len(sleepers(box)) == 5)
    victim.kill()
    assert victim.wait().exit_code == 137
    assert (sleepers(box), [found.id for found in box.processes()]) == ({"1001", "1002"}, [bystander.id])


def test_bad_input_gets_a_clear_error_and_harms_nothing(client, box):
    process, last = box.start(["cat"], open_stdin=True), box.write("f", "kept")
    for error, words, mistake in [
        (ax.NotStarted, "no-such-program", lambda: box.exec(["no-such-program"])),
        (ax.NotStarted, "no-such-program", lambda: box.start(["no-such-program"])),
        (ax.NotStarted, "no-such-folder", lambda: box.exec("true", cwd="no-such-folder")),
        (ax.NotStarted, "denied", lambda: box.exec(["./f"])),
        (ax.Invalid, "empty", lambda: box.exec("")),
        (ax.Invalid, "session", lambda: box.exec(["true"], session="s")),
        (ax.Invalid, "session", lambda: box.exec("true", session="../s")),
        (ax.Invalid, "id", lambda: box.exec("true", id="no spaces")),
        (ax.Invalid, "A=B", lambda: box.exec("true", env={"A=B": "c"})),
        (ax.Invalid, "zero", lambda: box.exec("true", timeout=0)),
        (TypeError, "unknown option 'cdw'", lambda: box.exec("true", cdw="/")),
        (ax.NotFound, "absent", lambda: box.attach("absent")),
        (ax.Invalid, "signal", lambda: process.signal(1000)),
        (ax.Invalid, str(last + 1000), lambda: box.rewind(last + 1000)),
        (ax.Invalid, str(last + 1000), lambda: box.fork(last + 1000, count=2)),
        (ax.Invalid, str(last + 1000), lambda: box.read("f", at=last + 1000)),
        (ax.Invalid, "not a seq", lambda: box.rewind(0)),
        (ax.Invalid, "one fork or more", lambda: box.fork(count=0)),
        (ax.Conflict, "gvisor", lambda: box.fork(live=True)),
        (ax.Conflict, "gvisor", lambda: box.fork(live=True, count=2)),
        (ax.NotFound, "absent", lambda: client.get_sandbox("absent")),
        (ax.NotFound, "absent", lambda: client.sandbox(workspace="absent")),
        (ax.AlreadyExists, box.name, lambda: client.sandbox(name=box.name)),
        (ax.Invalid, "command", lambda: client.sandbox(spec={"command": ["true"]})),
        (ax.Error, "absent", lambda: client.sandbox(copy=["absent"])),
        (TypeError, "copy takes a list", lambda: client.sandbox(copy="a")),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert box.exec("no-such-program").exit_code == 127
    process.send("alive", close=True)
    assert (process.wait().stdout, box.read("f"), len(client.sandboxes())) == ("alive", b"kept", 1)


def test_the_async_client_does_the_same(rig, loop):
    async def work():
        async with ax.AsyncClient() as client:
            async with client.sandbox(dir=".") as box:
                heard = asyncio.Queue()
                waiter = asyncio.create_task(box.exec(f"echo waiting; {UNTIL_GO}", on_stdout=heard.put))
                assert await heard.get() == b"waiting\n"
                async with box.watch() as changes:
                    seq = await box.write("go", "1")
                    assert await anext(changes) == ax.FileChange("created", "go")
                (await waiter).check()
                process = await box.start("cat go -", open_stdin=True)
                await process.send("2", close=True)
                assert b"".join([chunk.data async for chunk in process.output()]) == b"12"
                await box.exec("rm go")
                rig.kill_server()
                await box.upload("ax.yaml", "copy")
                forks = await box.fork(seq, count=2)
                results = await asyncio.gather(*(fork.exec("cat go") for fork in forks))
                assert [result.stdout for result in results] == ["1", "1"]
            other = await asyncio.create_task(client.sandbox(name="other"))
            async with client.get_sandbox("other") as same:
                await same.write("f", b"x")
            assert [piece async for piece in other.read_stream("f")] == [b"x"]
            assert box.name not in [status.name for status in await client.sandboxes()]

    loop(work())


def test_the_variables_of_one_call_are_not_kept_in_its_session_or_in_the_files(box):
    box.exec("export OLD='was  so'", session="s").check()
    env = {"OLD": "s3cret", "NEW": "s3cret"}
    assert box.exec("printenv OLD NEW", env=env, session="s").stdout == "s3cret\ns3cret\n"
    assert b"s3cret" not in box.read("/tmp/.ax-session-s")
    assert box.exec('echo "$OLD ${NEW-unset}"', session="s").stdout == "was  so unset\n"
