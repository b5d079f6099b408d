import json

from stage import plan, ref, refused, said
from wire import confirmation, until


def test_agents_run_in_parallel_and_their_output_is_streamed(ax, agents):
    # Neither can finish before the other has started.
    heard = ax.exec("c", plan(("with_underscore", "meet a b"), ("with_dash", "meet b a")), agent="")
    assert {"a met b", "b met a"} < set(heard)
    assert heard[-1] == "results: a met b | b met a"
    assert agents.noted("conversation") == ["c", "c"]
    for [briefing] in agents.noted():
        assert briefing.startswith("History Summary:\nuser: [[") and "]]\n\n\nPrompt:\nmeet " in briefing


def test_a_failed_agent_and_an_unknown_one_are_results_for_the_model(ax):
    answer = ax.turn("c", plan(("original", "fail"), ("nobody", "hi"), ("harness", "hi")))
    assert "not today" in answer and 'no tool named "nobody"' in answer and answer.endswith("| HI")


def test_sub_agents_nest_up_to_the_limit_and_describe_draws_the_tree(ax):
    assert ax.exec("c", "nest 3 hi")[-1] == "(((HI)))"
    tree = [line for line in ax.run("describe", "conversation/c").splitlines() if "└─" in line]
    assert [line.index("└─") for line in tree] == [2, 5, 8]
    assert all("original   Completed" in line for line in tree)
    assert ax.exec("d", "nest 9 hi")[-1].startswith("(((sub-agents may nest to a depth of 3")
    ax.delete("c")
    ax.delete("d")
    assert ax.statuses() == {}


def test_a_grandchilds_question_reaches_the_user_and_its_answer_repeats_nothing(ax, agents):
    responses = list(ax.stream("c", plan(("renumbered", "hi"), ("original", "nest 1 ask")), agent=""))
    question = responses[-1].outputs[-1].content.confirmation
    assert question.question == "original: original: May I?"
    until(lambda: ax.log("c", "tool_finished"))
    ax.restart()
    yes = confirmation(id=question.id, approval={"approved": True})
    heard = said(responses) + ax.exec("c", yes, agent="", last_seq=responses[-1].seq)
    assert [heard.count(words) for words in ["HI", "(thinking\ngot approval)"]] == [1, 1]
    assert heard[-1].endswith("(thinking\ngot approval)")
    assert sum(call[0].endswith("\nhi") for call in agents.noted()) == 1
    assert len(ax.statuses()) == 4


def test_the_questions_of_two_children_come_one_after_the_other(ax):
    assert "May I?" in ax.turn("c", plan(("original", "ask"), ("renumbered", "ask")), code=3)
    ax.run("approve", "conversation/c", "-d")
    until(lambda: len(ax.log("c", "approval_requested")) == 2)
    ax.run("deny", "conversation/c")
    results = sorted(event["output"] for event in ax.log("c", "tool_finished"))
    assert results == ["thinking\ngot approval\n", "thinking\ngot decline\n"]
    shown = ax.run("logs", "conversation/c")
    # Either child may ask first.
    assert shown.count("] got approval") == 1 and "\n  got approval" not in shown
    assert ax.turn("d", plan(("original", "nest 1 ask")), "--yes").endswith("got approval)")


def test_a_child_can_be_answered_cancelled_or_deleted_by_itself(ax):
    for verb, result in [("approve", "got approval"), ("cancel", "Cancelled"), ("delete", "was deleted")]:
        ax.turn(verb, plan(("original", "ask")), code=3)
        [child] = ax.log(verb, "child_started")
        ax.run(verb, f"conversation/{child['conversation']}")
        ax.until_status(verb, phase="Completed")
        assert result in ax.log(verb, "tool_finished")[0]["output"]


def test_cancelling_a_parent_cancels_all_below_it(ax, agents):
    stream = ax.stream("c", plan(("original", "nest 1 gate g"), ("renumbered", "gate g")), agent="")
    until(lambda: sum(call[0].endswith("gate g") and "Prompt:\nnest" not in call[0] for call in agents.noted()) == 2)
    ax.v1.Cancel(ref("c"))
    assert [status["reason"] for status in ax.statuses().values()] == ["Cancelled"] * 4
    refused("CANCELLED", "Cancelled", lambda: list(stream))
    until(lambda: len(agents.noted("cancelled")) == 2)
    assert ax.exec("c", "hi") == ["HI"]


def test_after_a_crash_only_the_unfinished_child_is_called_again(ax, agents):
    stream = ax.stream("c", plan(("renumbered", "hi"), ("original", "gate g")), agent="")
    next(stream)
    until(lambda: ax.log("c", "tool_finished") and "before" in json.dumps(ax.log("c", "child_output")))
    stream.cancel()
    ax.crash()
    agents.open("g")
    ax.serve()
    assert ax.exec("c", last_seq=1)[-1] == "results: HI | before\nafter"
    assert sorted(call[1:] for call in agents.noted()) == [[], [], ["secret", "before"]]


def test_a_childs_private_state_comes_back_in_a_later_turn(ax):
    assert ax.turn("c", plan(("original", "remember"))) == "results: I had 0 secrets"
    ax.restart()
    heard = ax.exec("c", plan(("original", "remember"), ("renumbered", "remember")), agent="")
    assert heard[-1].endswith("I had 1 secrets | I had 0 secrets") and "secret" not in heard
