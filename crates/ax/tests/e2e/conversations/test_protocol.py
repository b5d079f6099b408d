import json
import subprocess
from pathlib import Path

import pytest
from controller_pb2_grpc import ExecutionServiceStub
from stage import LAYOUTS, plan, refused, said
from wire import confirmation, text, v1

YES = confirmation(id="q1", approval={"approved": True})


@pytest.mark.parametrize("agent", LAYOUTS)
def test_a_turn_a_confirmation_a_reconnect_a_fork_and_a_delete(ax, agents, agent):
    [first] = ax.stream("c", "hello", agent=agent, agent_config=b"as is")
    assert said([first]) == ["HELLO"]
    assert agents.noted("config") == ["as is"]

    assert ax.exec("c", "ask", agent=agent) == ["thinking", "? May I?"]
    answer = "got ['approval']" if agent == "harness" else "got approval"
    assert ax.exec("c", YES, agent=agent) == [answer]
    whole = ["hello", "HELLO", "ask", "thinking", "? May I?", "approval"]
    assert agents.noted()[-1] == (["approval"] if agent == "harness" else whole)
    one, two, three = agents.noted("execution")
    assert one != two == three

    assert ax.exec("c", last_seq=first.seq) == ["ask", "thinking", "? May I?", answer]
    assert ax.exec("c") == []
    assert len(agents.noted()) == 3

    assert ax.fork("c", first.seq, "d") == "d"
    ax.delete("c")
    assert ax.exec("d", "other", agent=agent) == ["OTHER"]
    assert agents.noted()[-1] == (["other"] if agent == "harness" else ["hello", "HELLO", "other"])
    ax.delete("d")
    ax.delete("never there")
    assert ax.statuses() == {}


def test_execution_service_keeps_the_conversations_agent(ax):
    assert ax.exec("c", "one", agent="harness", stub=ExecutionServiceStub) == ["ONE"]
    assert ax.exec("c", "two", agent="", stub=ExecutionServiceStub) == ["TWO"]
    assert ax.exec("c", "three", agent="") == ["first heard: one | two | three"]


def test_an_approval_that_says_false_declines(ax):
    ax.exec("c", "ask")
    assert ax.exec("c", confirmation(id="q1", approval={"approved": False})) == ["got decline"]


def test_a_question_is_put_again_under_a_new_seq_until_it_is_answered(ax, agents):
    *_, asked = ax.stream("c", "ask")
    [again] = ax.stream("c", "by the way")
    assert said([again]) == ["? May I?"] and again.seq > asked.seq
    refused("FAILED_PRECONDITION", "q1", lambda: ax.exec("c", confirmation(id="other", decline={})))
    assert len(agents.noted()) == 1
    assert ax.exec("c", YES) == ["got approval"]


def test_the_planner_sends_whole_messages_and_runs_an_approved_command_once(ax):
    responses = list(ax.stream("c", plan(("bash", "echo x >> f; wc -l < f")), agent=""))
    assert said(responses) == ["call bash", '? Can I run "echo x >> f; wc -l < f"?']
    call = responses[0].outputs[0].content.tool_call.id
    assert responses[1].outputs[0].content.confirmation.id == call
    assert ax.exec("c", "is it safe?", agent="") == said(responses)[1:]
    yes = confirmation(id=call, approval={"approved": True})
    assert ax.exec("c", yes, agent="")[0] == "result bash"
    assert [event["output"].strip() for event in ax.log("c", "tool_finished")] == ["1"]
    assert ax.status("c")["phase"] == "Completed"
    assert ax.exec("c", yes, agent="") == []


def test_each_refusal_has_its_code_and_leaves_the_conversation_usable(ax):
    refused("INVALID_ARGUMENT", "conversation_id is required", lambda: ax.exec("", "hi"))
    refused("INVALID_ARGUMENT", "no inputs", lambda: ax.exec("c"))
    refused("NOT_FOUND", "no agent found", lambda: ax.exec("c", "hi", agent="nobody"))
    refused("OUT_OF_RANGE", "last_seq 7 not found", lambda: ax.exec("c", "hi", last_seq=7))
    refused("NOT_FOUND", '"c"', lambda: ax.fork("c", 0, "d"))
    assert ax.statuses() == {}
    refused("PERMISSION_DENIED", "not today", lambda: ax.exec("c", "fail"))
    assert ax.exec("c", "silence") == []
    assert ax.exec("c", "hi", agent="renumbered") == ["HI"]
    refused("OUT_OF_RANGE", "seq 99 not found", lambda: ax.fork("c", 99, "d"))
    refused("ALREADY_EXISTS", "c", lambda: ax.fork("c", 0, "c"))


def test_a_client_that_comes_back_learns_that_the_turn_failed(ax):
    stream = ax.stream("c", "fail")
    seen = next(stream).seq
    stream.cancel()
    ax.until_status("c", phase="Failed")
    refused("PERMISSION_DENIED", "not today", lambda: ax.exec("c", last_seq=seen))


def test_a_busy_conversation_refuses_a_turn_and_a_retry_starts_nothing(ax, agents):
    request = v1.StartTurnRequest(inputs=[{"text": "gate g"}], agent="original", idempotency_key="k")
    started = ax.v1.StartTurn(request)
    name = json.loads(started.conversation.json)["metadata"]["name"]
    refused("FAILED_PRECONDITION", "is already in flight", lambda: ax.exec(name, "hi"))
    assert "already in flight" in ax.turn(name, "hi", code=1)
    assert ax.v1.StartTurn(request).seq == started.seq
    agents.open("g")
    ax.until_status(name, phase="Completed")
    ax.restart()
    assert ax.v1.StartTurn(request).seq == started.seq
    fork = v1.ForkRequest(source={"kind": "conversation", "name": name}, idempotency_key="f")
    assert ax.v1.Fork(fork).json == ax.v1.Fork(fork).json
    assert (len(agents.noted()), len(ax.statuses())) == (1, 2)


def test_private_state_reaches_its_agent_alone_across_turns_and_crashes(ax, agents):
    assert ax.exec("c", "remember") == ["I had 0 secrets"]
    ax.restart()
    assert ax.exec("c", "remember", agent="renumbered") == ["I had 0 secrets"]
    assert ax.exec("c", "remember") == ["I had 1 secrets"]
    assert ax.exec("c", text("secret", internal_only=True), "hi", agent="with-dash") == ["HI"]
    assert "secret" not in ax.exec("c", last_seq=1)
    assert "secret" not in ax.run("logs", "conversation/c").split()


def test_the_gemini_agent_takes_its_config_and_keeps_it(ax):
    config = b'{"model": "small", "system_prompt": "a poet", "timeout": 60000000000}'
    assert ax.exec("c", "hi", agent="gemini", agent_config=config) == ['small as "a poet" heard: hi']
    assert ax.turn("c", "more") == 'small as "a poet" heard: hi | more'
    refused("INVALID_ARGUMENT", "config", lambda: ax.exec("c", "hi", agent="gemini", agent_config=b"{"))
    tools = b'{"tools": ["teleport"]}'
    refused("UNKNOWN", "teleport", lambda: ax.exec("c", "hi", agent="gemini", agent_config=tools))


def test_a_remote_agent_needs_no_model_key(ax):
    ax.env = {name: ax.env[name] for name in ax.env if not name.startswith(("OPENAI_", "GOOGLE_"))}
    ax.restart()
    assert ax.turn("c", "hi", "--agent", "original") == "HI"
    refused("FAILED_PRECONDITION", "no Gemini credentials configured", lambda: ax.exec("c", "hi", agent="gemini"))


def test_a_message_over_the_limit_is_refused_by_name(ax):
    refused("INVALID_ARGUMENT", "16 MiB", lambda: ax.exec("c", "x" * (16 * 2**20 + 1)))
    assert ax.statuses() == {}


def test_a_wrong_key_and_a_key_that_only_googles_ax_has_are_named_with_their_lines(ax):
    (ax.folder / "wrong.yaml").write_text("planner:\n  gemini:\n    modle: x\nate:\n  endpoint: somewhere\n")
    errors = ax.run("get", "conversations", config="wrong.yaml", code=1)
    assert 'wrong.yaml:3:5: unknown key "modle" in planner.gemini; did you mean "model"?' in errors
    assert "wrong.yaml:4:1: " in errors and "Google's AX" in errors


def test_grpcurl_finds_its_way_by_reflection_on_a_port_that_is_loopback_only(ax):
    def grpcurl(*words, data=None):
        program = Path(__file__).parents[5] / ".cache/conda-forge/grpcurl/bin/grpcurl"
        body = ["-d", json.dumps(data)] if data else []
        return subprocess.check_output([program, "-plaintext", *body, ax.address, *words], text=True)

    assert ax.address.startswith("127.0.0.1:") and "loopback only" in ax.messages.read_text()
    assert {"ax.ControllerService", "ax.ExecutionService", "ax.v1.Ax"} < set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check", data={"service": "AX"})) == {"status": "SERVING"}
    inputs = [{"role": "user", "content": {"text": {"text": "hi"}}}]
    reply = grpcurl(
        "ax.ControllerService/Exec", data={"conversation_id": "c", "agent_id": "original", "inputs": inputs}
    )
    assert json.loads(reply)["outputs"][0]["content"]["text"]["text"] == "HI"
