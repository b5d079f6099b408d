import json
import operator
import sys
from typing import Annotated, TypedDict

import ax
import pytest
from ax.langgraph import GraphAgent
from graph_agent import graph, node
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt
from waiting import effect, effects, hold, release, until

NODES = ["plan", "left", "right", "draft"]


def finished(events):
    """How many nodes have their writes in these events."""
    said = [message for event in events for message in event.json.get("messages", ()) if message.get("internalOnly")]
    records = [json.loads(message["text"]) for message in said]
    wrote = [record for record in records if "messages" in dict(record.get("writes", ()))]
    return sum(record["path"].split(", ")[-1] in [*NODES, "ask"] for record in wrote)


def chain(state=MessagesState, **nodes):
    return StateGraph(state).add_sequence(list(nodes.items())).set_entry_point(next(iter(nodes)))


def test_a_graph_that_is_killed_between_parallel_nodes_repeats_none_that_had_finished(rig, client):
    def start():
        return rig.agent("graph", sys.executable, rig.root / "sdk/python/tests/graph_agent.py", "{port}")

    agent, chat = start(), client.conversation()
    hold("right")
    chat.send("go", agent="graph")
    until(lambda: "right" in effects() and finished(chat.events()) == 2)
    agent.kill()
    rig.kill_server()
    release("right")
    start()
    assert chat.wait().approval.question == "Publish?"
    chat.approve()
    assert chat.wait().approval.question == '{"really": true}'
    chat.deny()
    assert chat.wait().check().text.split() == [*NODES, "True-False"]
    assert sorted(effects()) == sorted([*NODES, "right", "True-False"])


def test_a_fork_at_any_event_runs_and_asks_only_what_its_log_lacks(client, serve):
    serve(graph=GraphAgent(graph))
    chat = client.conversation()
    chat.ask("go", agent="graph", approve_all=True).check()
    events = list(chat.events())
    for event in events[1:-1]:
        done, fork = len(effects()), chat.fork(event.seq)
        fork.resume()
        if fork.wait().approval:
            fork.approve()
        # Of parallel nodes, one that had finished before the fork is shown first.
        first, one, other, *rest = fork.wait().check().text.split()
        assert [first, *sorted([one, other]), *rest] == [*NODES, "True-True"], event
        assert len(effects()) - done == 5 - finished(events[: event.seq]), event
        assert sum(event.type == "approval_decided" for event in fork.events()) == 2, event


def test_state_lasts_from_turn_to_turn_and_forks_and_the_log_grows_only_by_what_is_new(client, serve, rig):
    def count(state, config):
        heard = "".join(message.text[0] for message in state["messages"] if message.type == "human")
        return {"messages": [AIMessage(f"{config['configurable']['thread_id']} {heard}")]}

    serve(graph=GraphAgent(chain(count=count)), other=lambda ctx: "aside")
    chat, sizes = client.conversation("chat"), []
    for letter in "abcdef":
        reply = chat.ask(letter * 10_000, agent="graph")
        sizes.append(len(rig.ax("export", "conversation/chat")))
    assert reply.text == "chat abcdef"
    assert sizes[5] - sizes[4] < 1.1 * sizes[0]
    fork = chat.fork(name="fork")
    fork.ask("w", agent="other")
    assert (fork.ask("x", agent="graph").text, chat.ask("y").text) == ("fork abcdefwx", "chat abcdefy")


def test_tool_calls_are_shown_and_a_tool_can_ask_with_an_answer_of_its_own_shape(client, serve):
    def pay(amount: int):
        """Pays."""
        return f"{amount} {interrupt('Pay?')['note']}"

    call = AIMessage("", tool_calls=[{"id": "1", "name": "pay", "args": {"amount": 5}}])
    builder = chain(model=lambda state: {"messages": [call]}, tools=ToolNode([pay]))
    serve(graph=GraphAgent(builder, resume=lambda value, decision: {"note": decision.comment}))
    chat = client.conversation()
    chat.ask("go", agent="graph")
    chat.approve(comment="euros")
    assert chat.wait().check().messages == [
        ax.ToolCall("1", "pay", {"amount": 5}, role="assistant"),
        ax.ToolResult("1", "pay", {"result": "5 euros"}, role="user"),
    ]


@pytest.mark.parametrize("breakpoint", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
def test_a_breakpoint_is_an_approval_that_no_fork_slips_past(client, serve, breakpoint):
    serve(graph=GraphAgent(chain(a=node("a"), b=node("b")).compile(**breakpoint)))
    chat = client.conversation()
    asked = chat.ask("go", agent="graph")
    assert asked.approval.question == "Can I go on with b?"
    for seq in range(2, asked.status.last_seq):
        fork = chat.fork(seq)
        fork.resume()
        fork.deny(fork.wait().approval)
        assert fork.wait().check().text == "a"
    assert "b" not in effects()
    chat.approve()
    assert chat.wait().check().text == "a\nb"


def test_a_graph_without_messages_takes_and_gives_json(client, serve):
    class State(TypedDict):
        n: int
        seen: Annotated[list, operator.add]

    inner = chain(State, note=lambda state: {"seen": [effect(str(state["n"]))]}).compile()
    serve(graph=GraphAgent(chain(State, double=lambda s: {"n": 2 * s["n"]}, call=lambda s: inner.invoke(s))))
    assert json.loads(client.conversation().ask('{"n": 2}', agent="graph").check().text) == {"n": 4, "seen": ["4"]}
    assert "its input must be JSON" in client.conversation().ask("two", agent="graph").status.message
