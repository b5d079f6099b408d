import json
import re
import sys

import ax
import pytest
from adk_agent import look, wrapper
from ax.adk import ADKAgentWrapper
from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.workflow import Workflow
from waiting import effects, hold, release, until

SIGNATURE = "AP_-c2ln"


def call(name, **arguments):
    return {"functionCall": {"name": name, "args": arguments}, "thoughtSignature": SIGNATURE}


def parts(request, key):
    return [part[key] for content in request["contents"] for part in content["parts"] if key in part]


def shop(request):
    results = [result["response"] for result in parts(request, "functionResponse")]
    if not results:
        return [{"text": "Looking."}, call("look", what="stock"), call("look", what="price")]
    if len(results) == 2:
        return [call("pay", amount=5)]
    return [{"text": json.dumps(results)}]


@pytest.fixture
def gemini(model, monkeypatch):
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", model.url)
    monkeypatch.setenv("GEMINI_API_KEY", "scripted")
    model.script = shop
    return model


def results(reply):
    return json.loads(reply.check().messages[-1].text)


def test_an_agent_that_is_killed_between_parallel_tools_repeats_nothing_that_had_finished(rig, client, gemini):
    def start():
        return rig.agent("shop", sys.executable, rig.root / "sdk/python/tests/adk_agent.py", "{port}")

    agent, chat = start(), client.conversation()
    hold("price")
    chat.send("Buy it", agent="shop")
    until(
        lambda: "price" in effects() and any("result" in str(e.json) and "found" in str(e.json) for e in chat.events())
    )
    agent.kill()
    rig.kill_server()
    release("price")
    start()
    assert chat.wait().approval.question == 'Can I call pay with {"amount": 5}?'
    chat.approve()
    reply = chat.wait()
    assert results(reply) == [{"found": "stock"}, {"found": "price"}, {"result": "pay-5"}]
    assert (sorted(effects()), len(gemini.requests)) == (["pay-5", "price", "price", "stock"], 3)
    assert [message.TYPE for message in reply.messages] == (
        ["text", "tool_call", "tool_call", "tool_result", "tool_result", "tool_call", "tool_result", "text"]
    )
    assert "Stock is known." in str(gemini.requests[-1]["systemInstruction"])
    assert parts(gemini.requests[-1], "thoughtSignature") == [SIGNATURE] * 3


def test_a_fork_at_any_event_finishes_without_repeating_what_its_log_holds(client, gemini, serve):
    serve(shop=wrapper())
    chat = client.conversation()
    expected = results(chat.ask("Buy it", agent="shop", approve_all=True))
    events, outcomes = list(chat.events()), set()
    for event in events[1:-1]:
        before, done, calls = events[: event.seq], len(effects()), len(gemini.requests)
        said = [message for event in before for message in event.json.get("messages", ())]
        records = [json.loads(message["text"]) for message in said if message.get("internalOnly")]
        begun = sum("tool" in record and "result" not in record for record in records)
        replies = sum(any(isinstance(m, ax.Text | ax.ToolCall) for m in event.messages) for event in before)

        fork = chat.fork(event.seq)
        fork.resume()
        if (reply := fork.wait()).approval:
            fork.approve()
            reply = fork.wait()
        assert (len(effects()) - done, len(gemini.requests) - calls) == (3 - begun, 3 - replies), event
        for result, first in zip(results(reply), expected, strict=True):
            assert result == first or "Outcome unknown" in result["error"], event
            outcomes.add(result == first)
    assert outcomes == {True, False}


def speaker(name, **options):
    return LlmAgent(name=name, model="gemini-3.5-flash", instruction=f"Say <{name}>.", **options)


TEAMS = {
    "sequence": lambda: SequentialAgent(name="team", sub_agents=[speaker("a"), speaker("b")]),
    "loop": lambda: LoopAgent(name="team", sub_agents=[speaker("a"), speaker("b")], max_iterations=1),
    "parallel": lambda: ParallelAgent(name="team", sub_agents=[speaker("a"), speaker("b")]),
    "workflow": lambda: Workflow(name="team", edges=[("START", speaker("a"), speaker("b"))]),
    "transfer": lambda: speaker("a", sub_agents=[speaker("b")]),
}


@pytest.mark.parametrize("team", TEAMS)
def test_in_a_team_each_agent_speaks_once_wherever_it_is_cut_off(client, gemini, serve, team):
    def script(request):
        name = re.search("Say <(.)>", str(request["systemInstruction"]))[1]
        return [{"text": name}] + [call("transfer_to_agent", agent_name="b")] * ((team, name) == ("transfer", "a"))

    gemini.script = script
    serve(team=ADKAgentWrapper(TEAMS[team]()))
    chat = client.conversation()
    assert sorted(chat.ask("go", agent="team").check().text.split()) == ["a", "b"]
    for event in list(chat.events())[1:-1]:
        fork = chat.fork(event.seq)
        fork.resume()
        assert sorted(fork.wait().check().text.split()) == ["a", "b"], event


def test_a_denied_tool_does_not_run(client, gemini, serve):
    serve(shop=wrapper())
    chat = client.conversation()
    chat.ask("Buy it", agent="shop")
    chat.deny()
    assert "rejected" in results(chat.wait())[2]["error"]
    assert "pay-5" not in effects()


def test_an_existing_agent_keeps_its_session_and_hears_what_other_agents_said(client, gemini, serve):
    gemini.script = lambda request: [{"text": f"reply{len(gemini.requests)}"}]
    first = LlmAgent(name="first", model="gemini-3.5-flash", output_key="draft", tools=[look])
    second = LlmAgent(name="second", model="gemini-3.5-flash", instruction="Edit {draft}.")
    serve(adk=ADKAgentWrapper(SequentialAgent(name="both", sub_agents=[first, second])), other=lambda ctx: "aside")
    chat = client.conversation()
    assert chat.ask("one", agent="adk").check().text == "reply1\nreply2"
    assert "Edit reply1." in str(gemini.requests[-1]["systemInstruction"])
    chat.ask("two", agent="other")
    chat.ask(["three", ax.Media("image", "image/png", b"png")], agent="adk").check()
    chat.ask("four").check()
    heard = " ".join(parts(gemini.requests[-2], "text"))
    assert [heard.count(word) for word in ("one", "reply1", "two", "aside", "three", "four")] == [1] * 6, heard
    assert parts(gemini.requests[-2], "inlineData")[0]["data"] == "cG5n"
