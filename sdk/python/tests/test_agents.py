import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import ax
import pytest
from waiting import effect, effects, hold, logged, release, until

STEPS = """
    done = [{wait}ctx.step("a", effect, "a"), {wait} ctx.step("b", effect, "b", idempotent=True)]
    {wait}ctx.say("halfway")
    try:
        done.append({wait}ctx.step("c", effect, "c"))
    except ax.OutcomeUnknown:
        done.append("unknown")
    {wait}ctx.step("d", effect, "d")
    return " ".join([ctx.input, *done])
"""
SERVED = (
    "import sys, ax\nfrom waiting import effect\n{kind} agent(ctx):" + STEPS + "ax.serve(agent, port=int(sys.argv[1]))"
)
PLAIN = (
    "import ax\nfrom waiting import effect\ndef agent(ctx):"
    + STEPS
    + ("with ax.Client().durable('job', key='today') as ctx:\n    print(agent(ctx).strip())")
)


def served(rig, kind="def"):
    (rig.folder / "agent.py").write_text(SERVED.format(kind=kind, wait="await " if "async" in kind else ""))
    return lambda: rig.agent("steps", sys.executable, "agent.py", "{port}")


@pytest.mark.parametrize(
    ("kind", "at", "reply", "done"),
    [("def", "b", "go a b c", "a b b c d"), ("async def", "c", "go a b unknown", "a b c d")],
)
def test_a_killed_agent_repeats_only_an_unfinished_step_that_is_idempotent(rig, client, kind, at, reply, done):
    start, chat = served(rig, kind), client.conversation()
    agent = start()
    hold(at)
    chat.send("go", agent="steps")
    until(lambda: at in effects())
    agent.kill()
    agent.wait()
    release(at)
    start()
    assert chat.wait().check().text == f"halfway\n{reply}"
    assert effects() == done.split()


def test_an_agent_that_is_told_to_stop_finishes_its_step_first(rig, client):
    start, chat = served(rig), client.conversation()
    agent = start()
    hold("c")
    chat.send("go", agent="steps")
    until(lambda: "c" in effects())
    agent.send_signal(signal.SIGTERM)
    until(lambda: refuses(rig.ports["steps"]))
    release("c")
    assert (agent.wait(), effects()) == (0, ["a", "b", "c"])
    start()
    assert chat.wait().check().text == "halfway\ngo a b c"


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) != 0


def test_an_agent_goes_on_after_the_server_is_killed(rig, client):
    served(rig)()
    hold("b")
    chat = client.conversation()
    chat.send("go", agent="steps")
    until(lambda: "b" in effects())
    rig.kill_server()
    release("b")
    assert chat.wait().check().text == "halfway\ngo a b c"
    assert sorted(effects()) == ["a", "b", "b", "c", "d"]


def test_a_plain_program_outlasts_its_own_death_and_the_servers(rig, client):
    def start():
        return rig.python("-c", PLAIN.format(wait=""), stdout=subprocess.PIPE)

    hold("b"), hold("c")
    program = start()
    until(lambda: "b" in effects())
    program.kill()
    assert client.conversation("job").wait().status.reason == "AgentDetached"
    release("b")
    program = start()
    until(lambda: "c" in effects())
    rig.kill_server()
    release("c")
    assert program.communicate()[0] == "a b c\n"
    assert start().communicate()[0] == "a b c\n"
    assert effects() == ["a", "b", "b", "c", "d"]
    assert client.conversation("job").wait().check().text == "halfway"


@pytest.mark.parametrize("within", ["a", "between"])
def test_a_program_that_was_taken_over_stays_so_after_the_server_is_killed(rig, client, within):
    def program(first):
        with client.durable("job") as ctx:
            with contextlib.suppress(ax.OutcomeUnknown):
                ctx.step("a", effect, "a")
            if first:
                effect("between")
            return ctx.step("b", effect, "b")

    hold(within)
    hold("b")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(program, True)
        until(lambda: within in effects())
        second = pool.submit(program, False)
        until(lambda: "b" in effects())
        rig.kill_server()
        release(within)
        refusal = first.exception()
        release("b")
        assert isinstance(refusal, ax.Conflict) and "taken over" in str(refusal)
        assert second.result() == "b"
    assert effects().count("b") == 1


def test_a_bug_leaves_a_plain_programs_turn_open_and_a_failed_step_ends_it(client):
    with pytest.raises(ZeroDivisionError), client.durable("job") as ctx:
        ctx.say(str(len(ctx.step("a", effect, "a")) / 0))
    with pytest.raises(ax.StepFailed, match="'b' failed: KeyError") as failure, client.durable("job") as ctx:
        ctx.step("a", effect, "a")
        ctx.step("b", lambda: {}[effect("b")], retries=1)
    assert isinstance(failure.value.__cause__, KeyError)
    assert (effects(), client.conversation("job").status().reason) == (["a", "b", "b"], "AgentFailed")
    with client.durable("job") as ctx:
        ctx.step("a", effect, "a")
    assert effects()[3:] == ["a"]


def test_a_result_is_the_same_the_first_time_as_in_a_replay(client):
    for _ in range(2):
        with client.durable("job", key="k") as ctx:
            assert ctx.step("json", lambda: {1: ("é\0", "\udc80", 2**70)}) == {"1": ["é\0", "\udc80", 2**70]}
            for words, wrong in [
                ("not JSON serializable", object),
                ("limit of 16 MiB", lambda: "x" * (17 << 20)),
                ("do not nest", lambda: ctx.step("inner", int)),
                ("is a coroutine", lambda: asyncio.sleep(0)),
            ]:
                with pytest.raises(ax.StepFailed, match=words):
                    ctx.step(words, wrong)


def test_an_idempotent_step_logs_one_event_and_another_logs_its_intent_too(client):
    with client.durable("job") as ctx:
        ctx.step("a", int, idempotent=True)
        ctx.step("b", int)
    steps = [(event.type, event["name"]) for event in client.conversation("job").events() if "name" in event.json]
    assert steps == [("step_finished", "a"), ("step_started", "b"), ("step_finished", "b")]


def test_an_agent_is_not_running_while_it_waits_and_sees_the_same_each_time(client, serve, rig):
    seen = []

    def agent(ctx):
        seen.append((ctx.input, [message.text for message in ctx.history], ctx.config))
        ctx.say("asking")
        decision = ctx.approve(f"May I {ctx.input}?")
        if decision:
            ctx.sleep(timedelta(seconds=1.1))
        return f"{decision.approved} {decision.comment}"

    serve(agent=agent)
    chat = client.conversation()
    assert chat.ask("rest", agent="agent", config="c").approval.question == "May I rest?"
    logged(chat, "agent_returned")
    rig.kill_server()
    chat.approve(comment="do")
    assert chat.wait().check().text == "asking\nTrue do"
    assert seen == [("rest", [], b"c")] * 3
    chat.ask("leave")
    chat.deny(comment="stay")
    assert chat.wait().text == "asking\nFalse stay"
    assert seen[-1] == ("leave", ["rest", "asking", "True do"], b"c")


def test_an_approval_is_not_given_to_a_replay_that_asks_something_else(client, serve):
    amounts = iter([1, 1000])
    serve(agent=lambda ctx: ctx.approve(f"Pay {next(amounts)}?") and effect("paid"))
    chat = client.conversation()
    chat.ask("go", agent="agent")
    chat.approve()
    assert (chat.wait().status.reason, effects()) == ("ReplayDiverged", [])


def test_sub_agents_run_at_once_and_their_questions_and_failures_reach_the_parent(client, serve):
    async def parent(ctx):
        children = [await ctx.start("child", word) for word in ("one", "two")]
        results = [await child.result() for child in children]
        for agent in ("broken", "absent"):
            try:
                await ctx.call(agent, "x")
            except (ax.StepFailed, ax.NotFound) as error:
                results.append(str(error))
        return results

    def child(ctx):
        ctx.step("meet", lambda: effect(ctx.input) and until(lambda: len(effects()) == 2))
        return ctx.input.upper() if ctx.input == "one" or ctx.approve("Shout?") else ""

    serve(parent=parent, child=child, broken=lambda ctx: 1 / 0)
    chat = client.conversation()
    assert chat.ask("go", agent="parent").approval.question == "child: Shout?"
    chat.approve()
    one, two, broken, absent = json.loads(chat.wait().check().text)
    assert (one, two, sorted(effects())) == ("ONE", "TWO", ["one", "two"])
    assert "ZeroDivisionError" in broken and "no agent found" in absent


def test_every_kind_of_message_reaches_an_agent_and_comes_back(client, serve):
    said = [
        ax.Text("é", role="user"),
        ax.Thought(["hm"], role="user"),
        ax.ToolCall("1", "f", {"n": 3, "x": [0.5, None]}, role="user"),
        ax.ToolResult("1", "f", {"ok": True}, role="user"),
        ax.Confirmation("2", approved=False, role="user"),
        ax.Media("image", "image/png", b"\0\xff", role="user"),
        ax.Media("document", "application/pdf", uri="file:a.pdf", role="user"),
    ]
    serve(echo=lambda ctx: [*ctx.inputs, ax.Text("secret", internal_only=True)])
    assert repr(client.conversation().ask(said, agent="echo").check().messages) == repr(said)


def test_commands_share_the_conversations_files_and_a_fork_has_them(client, serve, rig):
    def agent(ctx):
        ctx.sandbox("cat >> ax.yaml", stdin=ctx.input).check()
        return ctx.sandbox(["cat", "ax.yaml"]).stdout

    chat = client.conversation(dir=".")
    serve(agent=agent)
    first = rig.config.read_text()
    assert chat.ask("1", agent="agent").check().text == first + "1"
    fork = chat.fork()
    assert (fork.ask("3").text, chat.ask("2").text) == (first + "13", first + "12")


def test_a_sub_agent_gets_a_copy_of_a_bound_workspace_as_it_is_now(client, serve):
    def parent(ctx):
        ctx.sandbox("echo parent >> log")
        return ctx.call("child", "go") + ctx.sandbox("tail -1 log").stdout

    spec = {"setup": {"commands": ["echo setup > log; echo home > ~/log"]}}
    client.apply({"apiVersion": "ax.io/v1alpha1", "kind": "Workspace", "metadata": {"name": "w"}, "spec": spec})
    serve(parent=parent, child=lambda ctx: ctx.sandbox("cat log ~/log; echo child >> log; printf $PWD:").stdout)
    bound = {"workspaces": [{"name": "w"}]}
    reply = client.conversation(spec=bound).ask("go", agent="parent")
    assert reply.check().text == "setup\nparent\nhome\n/workspace/w:parent\n"
    with pytest.raises(ax.Invalid, match="spec.workspaces"), client.durable("job", spec=bound):
        pass


def test_a_commands_failures_and_floods_are_reported(client):
    with client.durable("job") as ctx:
        assert ctx.sandbox("echo a; echo b >&2; exit 4", stdin=bytes(1 << 20)) == ax.Output(4, "a\n", "b\n", False)
        flood = ctx.sandbox("head -c 6000000 /dev/zero; echo end")
        assert flood.truncated and flood.stdout.endswith("\0end\n")
        with pytest.raises(ax.StepFailed, match="timeout"):
            ctx.sandbox("sleep 1000", timeout=0.1)
        with pytest.raises(ax.StepFailed, match="did not start"):
            ctx.sandbox(["absent"])


def has(run, path):
    try:
        return path in run.read_tree()
    except ax.NotFound:
        return False


@pytest.mark.parametrize("network", [False, True])
def test_a_command_that_a_crash_cut_off_is_rolled_back_and_runs_again_only_without_a_network(client, rig, network):
    (flags := rig.folder / "flags").mkdir()

    def program():
        with client.durable("job", mounts=[flags], allow=["site.test"] * network) as ctx:
            ctx.sandbox("echo 1 >> count")
            with contextlib.suppress(ax.OutcomeUnknown):
                ctx.sandbox(f"echo 2 >> count; touch begun; until [ -e {flags}/go ]; do sleep 0.05; done")
            return ctx.sandbox("cat count").stdout

    with ThreadPoolExecutor() as pool:
        counted = pool.submit(program)
        try:
            until(lambda: has(client.conversation("job"), "begun"))
            rig.kill_server()
        finally:
            (flags / "go").touch()
        assert counted.result() == ("1\n" if network else "1\n2\n")


@pytest.mark.parametrize("reason", ["Cancelled", "DeadlineExceeded"])
def test_a_turn_that_is_stopped_stops_its_command_and_undoes_it(client, reason):
    def program():
        with client.durable("job", timeout=1 if reason == "DeadlineExceeded" else 1000) as ctx:
            ctx.sandbox("touch begun; sleep 1000")

    job = client.conversation("job")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(program)
        if reason == "Cancelled":
            until(lambda: has(job, "begun"))
            job.cancel()
        assert isinstance(running.exception(), ax.Conflict)
    assert (job.wait().status.reason, has(job, "begun")) == (reason, False)


def test_cancelling_a_turn_cancels_an_async_agent(client, serve):
    async def agent(ctx):
        try:
            await ctx.step("long", lambda: effect("begun") and asyncio.sleep(1000))
        finally:
            effect("cancelled")

    serve(agent=agent)
    chat = client.conversation()
    chat.send("go", agent="agent")
    until(effects)
    assert chat.cancel().reason == "Cancelled"
    until(lambda: "cancelled" in effects())


def test_an_async_program_waits_in_place_for_its_approval_across_a_crash(client, rig, loop):
    async def program():
        async with ax.AsyncClient() as client, client.durable("job") as ctx:
            await ctx.sleep(0.01)
            return await ctx.approve("Sure?")

    with ThreadPoolExecutor() as pool:
        decision = pool.submit(loop, program())
        until(lambda: [status for status in client.conversations() if status.approval])
        rig.kill_server()
        rig.ax("deny", "conversation/job", "--comment", "no", "-d")
        assert decision.result() == ax.Decision(False, "no")
