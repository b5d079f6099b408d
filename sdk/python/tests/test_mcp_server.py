"""`ax mcp`, driven by the official MCP client."""

import asyncio
import json
import os
import re
import subprocess
import threading
from contextlib import asynccontextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mcp
import pytest
from waiting import until


class Assistant:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, fails=False, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error == fails, result
        return result.content[0].text

    async def run(self, command, **arguments):
        """The output, without the line that ends it."""
        return (await self.call("run", command=command, **arguments)).rpartition("\n")[0]


@asynccontextmanager
async def assistant(rig, *flags, mode="auto"):
    server = mcp.StdioServerParameters(command=rig.binary, args=["mcp", *flags], env=dict(os.environ))
    async with mcp.Client(server, mode=mode) as client:
        yield Assistant(client)


def sandboxes(rig):
    return json.loads(rig.ax("get", "sandboxes", "-o", "json"))["items"]


def main_of(rig):
    return f"sandbox/{sandboxes(rig)[0]['metadata']['name']}"


async def until_begun(rig):
    """Waits for a command that has printed `begun`. It saves the files, so that only an undo can remove them."""
    await asyncio.to_thread(until, lambda: sandboxes(rig) and "begun" in rig.ax("logs", main_of(rig)))
    rig.ax("ssh", main_of(rig), "--", "true")


@pytest.fixture
def app(rig):
    Path("app").mkdir()
    Path("app/a.txt").write_text("one\n")
    return Path("app")


@pytest.fixture
def site(app):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=app)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"host.ax.internal:{server.server_port}"
        server.shutdown()


def test_commands_behave_as_in_a_terminal(rig, loop):
    async def work():
        async with assistant(rig) as it:
            await it.run("sleep 2001 >/dev/null &")
            escapes = "(setsid sleep 1001 &); timeout 60 sleep 1002 | tail"
            assert "timeout" in await it.call("run", True, command=escapes, timeout_seconds=1)
            assert await it.run("cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -x '[12]00.'") == "2001"
            await it.run("chmod 644 .")
            assert await it.run(f"chmod 755 .; wc -c <<END\n{'x' * 1_000_000}\nEND") == "1000001"
            assert "syntax error" in (await it.call("run", True, command="echo (")).lower()

    loop(work())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_an_assistant_runs_reads_diffs_and_forks_while_its_folder_stays_as_it_is(rig, loop, app, mode):
    async def work():
        async with assistant(rig, "--dir", "app", mode=mode) as it:
            tools = (await it.client.list_tools()).tools
            assert [tool.name for tool in tools] == ["run", "read_file", "write_file", "diff", "fork", "rewind"]
            assert sandboxes(rig) == []
            assert await it.call("run", command="echo two >> a.txt; cat a.txt") == "one\ntwo\n[Step 1: exit code 0.]"
            assert await it.call("run", True, command="rm a.txt; echo oh >&2; exit 3") == "oh\n[Step 2: exit code 3.]"
            await it.call("fork", name="undo", step=1)
            await it.call("write_file", sandbox="undo", path="-new/é $x", content="'hi'\n")
            assert await it.call("read_file", sandbox="undo", path="-new/é $x") == "'hi'\n"
            assert await it.call("read_file", sandbox="undo", path=".") == "-new/\na.txt\n"
            assert "deleted file" in await it.call("diff")
            assert "\n+one\n+two\n" in await it.call("diff", sandbox="undo", against="main")
            await it.call("fork", sandbox="undo", name="start", step=0)
            assert await it.call("diff", sandbox="start") == "No file differs."

            (app / "edit.txt").write_text("from the user\n")
            assert await it.run("cat edit.txt") == "from the user"
            assert await it.run("ls", sandbox="start") == "a.txt"
            assert "edit.txt" not in await it.call("diff") and (app / "a.txt").read_text() == "one\n"
            patch = await it.call("diff", sandbox="undo")
            subprocess.run(["git", "apply"], input=patch, text=True, cwd=app, check=True)
            return re.search(r"ax pull (sandbox/[\w-]+)", it.client.instructions)[1]

    main = loop(work())
    assert (app / "a.txt").read_text() == "one\ntwo\n"
    assert "deleted file" in rig.ax("diff", main)


def test_a_rewind_undoes_the_assistants_steps_and_not_the_users_edits(rig, loop, app):
    async def work():
        async with assistant(rig, "--dir", "app") as it:
            await it.run("echo two >> a.txt")
            (app / "edit.txt").write_text("from the user\n")
            await it.run("rm a.txt")
            assert "Step 3" in await it.call("rewind", step=1)
            assert "edit.txt" not in await it.call("diff")
            assert await it.run("cat a.txt edit.txt") == "one\ntwo\nfrom the user"
            await it.call("rewind", step=2)
            assert await it.run("ls") == "edit.txt"
            for name in ("Try_A", "try-a"):
                await it.call("fork", name=name)
            await it.call("rewind", sandbox="Try_A", step=0)
            assert [await it.run("ls", sandbox=name) for name in ("Try_A", "try-a")] == ["a.txt", "edit.txt"]

    loop(work())
    rig.ax("pull", main_of(rig), "--dir", app)
    assert os.listdir(app) == ["edit.txt"]


def test_it_grants_only_the_folders_and_hosts_that_it_was_started_with(rig, client, loop, app, site):
    Path("private").write_text("secret")
    with client.durable("other") as ctx:
        ctx.sandbox("echo secret > file")
    fetch = f"curl -fsS -m 20 http://{site}/a.txt"

    async def work():
        async with assistant(rig) as it:
            assert "no network" in it.client.instructions and await it.run("ls; echo $AX_HOME") == ""
            await it.call("run", True, command=fetch)
            await it.call("run", True, command=f"cat {rig.folder}/private")
            await it.call("read_file", True, path=f"{rig.folder}/private")
            for more in ({"allow": [site]}, {"dir": "."}, {"mount": "."}):
                assert "unknown field" in await it.call("run", True, command="true", **more)
            assert "no sandbox" in await it.call("read_file", True, sandbox="other", path="file")
            assert "no sandbox" in await it.call("diff", True, against="other")
        async with assistant(rig, "--allow", site, "--mount", "app") as it:
            await it.call("fork", name="f")
            assert await it.run(f"{fetch}; cat {rig.folder}/app/a.txt", sandbox="f") == "one\none"
            assert "cannot write" in await it.call("write_file", True, path=f"{rig.folder}/app/a.txt", content="")
            assert (app / "a.txt").read_text() == "one\n"
            assert "403" in await it.call("run", True, command=f"curl -fsS http://{elsewhere}/")

    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as denied:
        elsewhere = f"host.ax.internal:{denied.server_port}"
        loop(work())


def test_mistakes_floods_and_timeouts_are_told_to_the_model_and_cost_nothing(rig, loop):
    async def work():
        async with assistant(rig) as it:
            await it.run("seq 100000 > long; printf 'a\\0' > binary; truncate -s 1G huge")
            for words, tool, arguments in [
                ("missing field `command`", "run", {}),
                ("is empty", "run", {"command": " "}),
                ("hi\n.*timeout of 1s", "run", {"command": "echo hi; sleep 1000", "timeout_seconds": 1}),
                ("has no file", "read_file", {"path": "absent"}),
                ("not text", "read_file", {"path": "binary"}),
                ("over 16 MiB", "read_file", {"path": "huge"}),
                ("no step 99", "fork", {"name": "f", "step": 99}),
                ("no step 99", "rewind", {"step": 99}),
                ("already", "fork", {"name": "main"}),
                ("letters", "fork", {"name": "../x"}),
            ]:
                assert re.search(words, await it.call(tool, True, **arguments))
            with pytest.raises(mcp.MCPError, match="no tool"):
                await it.call("absent")
            flood = await it.run("cat long")
            assert flood.startswith("1\n") and flood.endswith("\n100000") and len(flood) < 40_000
            line = int(re.search(r"first_line (\d+)", await it.call("read_file", path="long"))[1])
            assert (await it.call("read_file", path="long", first_line=line)).startswith(f"{line}\n")
            await asyncio.gather(*(it.run("echo >> count") for _ in range(4)))
            assert await it.run("wc -l < count") == "4"
            rig.ax("delete", main_of(rig))
            assert "not found" in await it.call("run", True, command="true")

    loop(work())


@pytest.mark.parametrize("network", [False, True])
def test_a_call_outlasts_a_killed_server_and_no_finished_step_is_repeated(rig, loop, app, site, network):
    async def work():
        async with assistant(rig, "--mount", "app", *["--allow", site] * network) as it:
            await it.run("echo 1 >> count")
            slow = f"echo 2 >> count; echo begun; until [ -e {rig.folder}/app/go ]; do sleep 0.05; done"
            call = asyncio.create_task(it.call("run", network, command=slow))
            await until_begun(rig)
            rig.kill_server()
            (app / "go").touch()
            assert ("Outcome unknown" in await call) == network
            assert await it.run("cat count") == ("1" if network else "1\n2")

    loop(work())


def test_a_cancelled_call_is_stopped_and_undone(rig, loop):
    async def work():
        async with assistant(rig) as it:
            call = asyncio.create_task(it.run("touch made; echo begun; sleep 1000"))
            await until_begun(rig)
            call.cancel()
            assert await it.run("ls") == ""

    loop(work())


@pytest.mark.parametrize("leave", [lambda server: server.stdin.close(), subprocess.Popen.terminate])
def test_a_client_that_leaves_has_its_command_undone_and_its_sandbox_ended(rig, loop, leave):
    server = rig.spawn(rig.binary, "mcp", stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    call = {"name": "run", "arguments": {"command": "touch made; echo begun; sleep 1000"}}
    for message in [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": call},
    ]:
        print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
    loop(until_begun(rig))
    leave(server)
    assert server.wait(60) == 0
    rig.ax("wait", main_of(rig), "--timeout", "60s")
    assert rig.ax("diff", main_of(rig)) == ""


def test_the_tools_act_as_the_user_of_the_flags(rig):
    async def work():
        async with assistant(rig, "--user", "ada") as tools:
            await tools.call("write_file", path="~/note", content="hers")
            assert await tools.run("whoami; stat -c %U /home/ada/note") == "ada\nada"

    asyncio.run(work())
