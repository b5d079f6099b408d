import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ax
import grpc
import pytest
from waiting import effect, effects, hold, release, until

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


def test_a_task_gets_its_folder_and_variables_and_reports_output_and_files(client, rig):
    (rig.folder / "app").mkdir()
    (rig.folder / "app/in.txt").write_text("héllo")
    script = "cat in.txt; echo $WHO >&2; mkdir out; cp in.txt out/copy; truncate -s 9000 out/hole; exit 3"
    result = client.run(script, name="first", dir="app", env={"WHO": "me"}, labels={"team": "a"}, timeout=90)
    assert (result.stdout, result.stderr, result.exit_code, result.ok) == ("héllo", "me\n", 3, False)
    with pytest.raises(ax.RunFailed, match="first is Failed.*exit code 3\nme"):
        result.check()
    task = client.task("first")
    assert task.read_tree("out") == {"copy": "héllo".encode(), "hole": bytes(9000)}
    assert client.run(["cat", "out/copy"], dir=result.snapshot).check().stdout == "héllo"
    assert [status.name for status in client.tasks("team=a")] == ["first"]
    assert json.loads(rig.ax("get", "task/first", "-o", "json")) == task.status().document
    task.delete()
    assert client.tasks("team=a") == []


def test_mistakes_are_refused_by_name(client, monkeypatch):
    client.run("true", name="taken")
    for error, words, mistake in [
        (ax.NotFound, '"absent" not found', lambda: client.task("absent").wait()),
        (ax.NotFound, "has no file", lambda: client.task("taken").read("absent")),
        (ax.Invalid, "not a regular file", lambda: client.task("taken").read(".")),
        (ax.AlreadyExists, "taken", lambda: client.start("true", name="taken")),
        (ax.Conflict, "nothing waits", lambda: client.task("taken").approve()),
        (ax.Invalid, "absent is not a folder", lambda: client.start("true", dir="absent")),
        (ax.Invalid, "comand", lambda: client.start("true", spec={"comand": "x"})),
        (ax.Invalid, "not a duration", lambda: client.start("true", timeout=-1)),
        (TypeError, "unknown option 'imag'", lambda: client.start("true", imag="x")),
        (TypeError, "allow takes a list", lambda: client.start("true", allow="example.com")),
        (ax.NotFound, "absent", lambda: list(client.as_completed([client.task("absent")]))),
        (ax.Invalid, "HOST:PORT", lambda: ax.Client("localhost")),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    monkeypatch.setenv("AX", "/absent/ax")
    with pytest.raises(ax.Unavailable, match="set AX to its path"):
        ax.Client().tasks()


def test_a_wait_that_times_out_leaves_the_task_running(client):
    task = client.start(f"{UNTIL_GO}; wc -c < big")
    with pytest.raises(TimeoutError):
        task.wait(timeout=0.2)
    until(lambda: task.status().phase == "Running")
    task.write("big", bytes(range(256)) * 20_000)
    task.write("go", "")
    assert task.wait().stdout == "5120000\n"


def test_a_stream_goes_on_across_a_killed_server_with_each_event_once(client, rig):
    task = client.start(f"echo started; {UNTIL_GO}")
    seen = []
    for event in task.events(follow=True):
        seen.append(event)
        if event.type == "output":
            rig.kill_server() if task.status().document["status"]["attempts"] == 1 else task.write("go", "")
    assert seen == list(task.events())
    assert "interrupted" in [event.type for event in seen]
    assert task.status().ok


@pytest.mark.usefixtures("on_sqlite")
def test_a_stopped_local_server_is_not_started_again_behind_the_users_back(client, rig):
    events = client.start(UNTIL_GO).events(follow=True)
    next(events)
    rig.ax("daemon", "stop")
    with pytest.raises(ax.Unavailable, match="stopping"):
        list(events)
    assert client.start("true").cancel().settled


def test_a_fan_out_yields_results_as_they_finish_and_a_second_reuses_them(client):
    commands = {"slow": f"{UNTIL_GO}; echo slow", "quick": "echo quick", "bad": "exit 1"}
    results = client.fan_out(commands, batch="b")
    assert {key: result.ok for key, result in [next(results), next(results)]} == {"quick": True, "bad": False}
    slow = client.task(client.tasks("batch=b")[0].name)
    until(lambda: slow.status().phase == "Running")
    slow.write("go", "")
    assert [(key, result.stdout) for key, result in results] == [("slow", "slow\n")]
    again = dict(client.fan_out(commands | {"bad": "echo mended"}, batch="b"))
    assert (again["slow"].status.name, again["bad"].stdout, len(client.tasks())) == (slow.name, "mended\n", 4)


def plan(request):
    last = request["messages"][-1]
    return {"command": last["content"]} if last["role"] == "user" else f"It said {last['content'].strip()}"


def test_a_conversation_asks_for_approval_and_forks_with_its_files(client, model, rig):
    model.script = plan
    (rig.folder / "app").mkdir()
    (rig.folder / "app/n").write_text("1\n")
    chat = client.conversation("chat", dir="app")
    reply = chat.ask("echo 2 >> n; wc -l < n")
    assert reply.approval.question == 'Can I run "echo 2 >> n; wc -l < n"?'
    chat.approve(reply.approval)
    reply = chat.wait().check()
    assert "2" in reply.text and isinstance(reply.messages[0], ax.ToolCall)
    assert reply.status.usage == ax.Usage(200, 20)

    chat.ask("rm n")
    chat.deny(comment="keep it")
    assert "keep it" in chat.wait().text
    fork = chat.fork(reply.status.last_seq)
    fork.ask("echo 3 >> n", approve_all=True).check()
    assert (chat.read("n"), fork.read("n"), fork.read("n", at=1)) == (b"1\n2\n", b"1\n2\n3\n", b"1\n")
    with pytest.raises(ax.AlreadyExists, match="sandbox cannot change"):
        client.conversation("chat", dir="app").ask("ls")


def test_a_fork_draws_on_its_sources_budget_unless_it_gets_its_own(client, model):
    model.script = lambda request: "hello"
    chat = client.conversation("chat", budget={"modelCalls": 1})
    chat.ask("hi").check()
    assert chat.fork().ask("again").status.reason == "BudgetExceeded"
    assert chat.fork(budget={"modelCalls": 1}).ask("again").check().text == "hello"
    assert len(model.requests) == 2


def test_a_turn_outlasts_a_killed_server_and_streams_its_tokens(client, model, rig):
    model.script = lambda request: effect("thinking")
    hold("thinking")
    chat = client.conversation()
    assert chat.send("hello", key="once") == chat.send("hello", key="once")
    updates = chat.stream()
    assert next(updates).type == "turn_started"
    until(effects)
    rig.kill_server()
    next(update for update in updates if update.type == "interrupted")
    release("thinking")
    assert ax.Delta("text", "thinking") in list(updates)
    assert chat.wait().text == "thinking"


def test_the_async_client_does_the_same(rig, loop, model):
    model.script = plan

    async def work():
        async with ax.AsyncClient() as client:
            results = {key: result.stdout async for key, result in client.fan_out({1: "echo a", 2: "echo b"}, dir=".")}
            assert results == {1: "a\n", 2: "b\n"}
            chat = client.conversation()
            await chat.ask("true", approve_all=True)
            await chat.write("note", "hi")
            rig.kill_server()
            assert await chat.read("note") == b"hi"
            assert [event.type async for event in chat.events()][:2] == ["created", "turn_started"]
            with pytest.raises(ax.NotFound):
                await client.task("absent").status()

    loop(work())


def test_a_client_with_an_address_is_an_ordinary_user_and_sends_no_keys(rig, monkeypatch):
    server = rig.spawn(rig.binary, "serve", "--addr", "127.0.0.1:0", stderr=subprocess.PIPE)
    address = next(found[1] for line in server.stderr if (found := re.search(r"listening on ([\d.:]+)", line)))
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    with ax.Client(f"http://{address}", atespace="team") as client:
        assert client.run("ls", dir=".").stdout == "ax.yaml\n"
        with pytest.raises(ax.Denied, match="owner"):
            client.run("true", mounts=["."])
        with pytest.raises(ax.Conflict, match="no model credentials"):
            client.conversation().ask("hello")
    assert rig.client.tasks() == []


def test_an_address_where_nothing_listens_fails_at_once(rig):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ax.Unavailable, match="is `ax serve` running there"):
            ax.Client(f":{unused.getsockname()[1]}").tasks()


@pytest.mark.usefixtures("on_sqlite")
def test_threads_share_a_client_whose_socket_has_a_long_and_odd_path(rig, monkeypatch):
    monkeypatch.setenv("AX_HOME", str(rig.folder / ("é %41?" + "x" * 120)))
    with ax.Client() as client, ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda n: client.run(f"printf {n}").stdout, range(4))) == ["0", "1", "2", "3"]
    rig.ax("daemon", "stop")


def test_manifests_are_applied_from_dicts_and_files_and_a_model_gets_its_variable(client, rig, model, monkeypatch):
    def manifest(kind, **spec):
        return {"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": "mine"}, "spec": spec}

    (rig.folder / "task.yaml").write_text(json.dumps(manifest("Task", command=["echo", "hi"])))
    spec = {"provider": "openai", "model": "m", "baseUrl": f"{model.url}/v1", "secretKey": {"name": "s", "key": "MINE"}}
    with pytest.raises(ax.Error, match="modle"):
        client.apply("task.yaml", manifest("Model", modle="m"))
    assert client.tasks() == []
    assert client.apply("task.yaml", manifest("Model", **spec)) == [
        "task.ax.io/mine created",
        "model.ax.io/mine created",
    ]
    assert client.task("mine").wait().stdout == "hi\n"
    monkeypatch.setenv("MINE", "key")
    model.script = lambda request: request["model"]
    assert client.conversation().ask("hello", model="mine").check().text == "m"


def test_a_task_can_be_entered_suspended_and_resumed(client):
    task = client.start(f"echo run >> runs; {UNTIL_GO}; cat runs", debug=True)
    until(lambda: task.status().phase == "Running")
    output = task.exec("until [ -s runs ]; do sleep 0.05; done; cat runs; echo oh >&2; exit 2")
    assert output == ax.Output(2, "run\n", "oh\n", False)
    assert task.suspend().phase == "Suspended"
    task.resume()
    until(lambda: task.status().phase == "Running")
    task.write("go", "")
    assert task.wait().stdout == "run\nrun\n"
    with pytest.raises(ax.Conflict):
        task.exec("true")


@pytest.mark.parametrize(
    "use", ["client.durable('job').__enter__()", "list(client._connection.stream('Steps', lambda: iter(())))"]
)
def test_no_failed_stream_is_left_for_the_exit_where_finalizing_it_can_hang(tmp_path, use):
    program = f"""
import gc, ax, grpc
gc.disable()
client = ax.Client("unix:{tmp_path}/none")
try:
    {use}
except ax.Unavailable:
    print(sum(isinstance(thing, grpc.RpcError) for thing in gc.get_objects()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=Path(ax.__file__).parent.parent) == b"0\n"


def test_a_first_call_is_sent_again_if_the_server_says_that_its_run_has_just_moved(rig):
    answers = [
        (grpc.StatusCode.UNAVAILABLE, "another server holds the run; try again"),
        (grpc.StatusCode.INVALID_ARGUMENT, "the second answer"),
    ]
    create = grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(*answers.pop(0)))
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("ax.v1.Sandboxes", {"Create": create})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with ax.Client(f"127.0.0.1:{port}") as client, pytest.raises(ax.Invalid, match="the second answer"):
        client.sandbox()
    server.stop(0)
