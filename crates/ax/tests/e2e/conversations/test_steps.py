from stage import ref, refused
from wire import Steps


def test_after_a_crash_results_come_from_the_log_and_a_cut_off_step_is_unknown(ax):
    steps = Steps(ax.channel, conversation="c", idempotency_key="k")
    assert steps.kind(begin={"name": "one"}) == "run"
    assert steps.kind(record={"name": "one", "result": b"\xff1"}) == "done"
    assert steps.kind(emit={"name": "tell", "messages": [{"text": "so far"}]}) == "done"
    assert steps.kind(begin={"name": "pay"}) == "run"
    ax.restart()
    ax.until_status("c", phase="Suspended", reason="AgentDetached")

    steps = Steps(ax.channel, conversation="c", idempotency_key="k")
    assert steps.opened.recorded == 3
    assert steps.send(begin={"name": "one"}).result == b"\xff1"
    assert steps.kind(emit={"name": "tell", "messages": [{"text": "so far"}]}) == "done"
    assert steps.kind(begin={"name": "pay"}) == "unknown"
    steps.send(record={"name": "pay", "result": b"checked"})
    steps.send(finish={})
    assert ax.run("logs", "conversation/c").strip().endswith("was not connected here]")
    steps.close()
    assert ax.status("c")["phase"] == "Completed"
    assert ax.run("logs", "conversation/c").count("so far") == 1

    last = ax.log("c")[-1]
    steps = Steps(ax.channel, conversation="c", idempotency_key="k")
    assert steps.send(record={"name": "one", "result": b"other"}).result == b"\xff1"
    steps.close()
    assert ax.log("c")[-1] == last


def test_a_sleep_and_an_approval_hold_no_process_and_outlast_the_server(ax):
    def program():
        steps = Steps(ax.channel, conversation="c")
        if steps.kind(sleep={"name": "nap", "milliseconds": 2000}) == "waiting":
            return steps.close()
        reply = steps.send(approve={"name": "ship", "question": "Ship it?"})
        if reply.HasField("decision"):
            steps.send(finish={"error": reply.decision.comment})
        steps.close()

    program()
    ax.restart()
    ax.until_status("c", reason="AgentDetached")
    program()
    ax.restart()
    assert ax.status("c")["pendingApproval"]["action"] == "Ship it?"
    ax.run("deny", "conversation/c", "--comment", "not on a Friday", "-d")
    program()
    assert ax.status("c").items() >= {"reason": "AgentFailed", "message": "not on a Friday"}.items()
    assert [len(ax.log("c", kind)) for kind in ["sleep_started", "approval_requested"]] == [1, 1]


def test_a_blocking_request_is_answered_when_the_wait_is_over(ax):
    steps = Steps(ax.channel, conversation="c")
    assert steps.kind(sleep={"name": "nap", "milliseconds": 100}, block=True) == "done"
    child = steps.send(call={"name": "help", "agent": "original", "inputs": [{"text": "hi"}]}).child
    assert steps.send(join={"call": child.call}, block=True).joined.output == "HI\n"
    steps.close()


def test_an_agent_that_sleeps_is_called_again_and_does_its_work_once(ax, agents):
    assert ax.exec("c", "nap") == ["rested"]
    assert (len(agents.noted()), agents.noted("worked")) == (2, [True])
    refused("PERMISSION_DENIED", "token", lambda: Steps(ax.channel, token="stale"))


def test_a_replay_that_departs_fails_with_both_names(ax):
    steps = Steps(ax.channel, conversation="c")
    steps.send(record={"name": "fetch"})
    steps.close()
    steps = Steps(ax.channel, conversation="c")
    words = 'the log has step "fetch", but the agent asked for step "parse"'
    refused("FAILED_PRECONDITION", words, lambda: steps.send(begin={"name": "parse"}))
    assert ax.status("c")["reason"] == "ReplayDiverged" and words in ax.status("c")["message"]


def test_a_later_stream_and_a_cancel_each_fence_a_stream_off(ax):
    first, second = Steps(ax.channel, conversation="c"), Steps(ax.channel, conversation="c")
    refused("ABORTED", "taken over", lambda: first.send(record={"name": "late"}))
    assert second.kind(record={"name": "one"}) == "done"
    ax.v1.Cancel(ref("c"))
    refused("FAILED_PRECONDITION", "cancelled", lambda: second.send(record={"name": "two"}))
    assert [event["name"] for event in ax.log("c", "step_finished")] == ["one"]
