import random
from itertools import islice

import grpc
import pytest
from stage import ref, refused, said
from wire import PATIENCE, until, v1

COUNTED = [str(n) for n in range(60)]


@pytest.mark.parametrize("seed", range(4))
def test_clients_cut_off_at_random_see_every_event_once_and_in_order(ax, agents, seed):
    dice, outputs, seqs, crashes = random.Random(seed), [], [], 0
    stream = ax.stream("c", "count 60 0.005 0")
    outputs.append(next(stream))
    while True:
        stream.cancel()
        if seed % 2 and dice.random() < 0.15:
            ax.restart()
            crashes += 1
        stream = ax.stream("c", last_seq=outputs[-1].seq)
        outputs += islice(stream, dice.randrange(6))
        stream.cancel()
        stream = ax.follow("c", seqs[-1] if seqs else 0, "UNTIL_SETTLED")
        updates = list(islice(stream, dice.randrange(6)))
        seqs += [update.event.seq for update in updates if update.HasField("event")]
        if updates and updates[-1].HasField("end"):
            break
    outputs += ax.stream("c", last_seq=outputs[-1].seq)
    assert said(outputs) == COUNTED
    assert seqs == list(range(1, ax.v1.Get(ref("c")).last_seq + 1))
    assert len(agents.noted()) <= 1 + crashes


def test_a_turn_goes_on_when_its_client_is_killed(ax, agents):
    client = ax.spawn("exec", "--conversation", "c", "--agent", "original", "--input", "gate g")
    assert client.stdout.readline() == "before\n"
    client.kill()
    client.communicate()
    seen = ax.log("c")[-1]["seq"]
    resume = ["exec", "--conversation", "c", "--resume", "--last-seq", seen]
    followers = [ax.spawn(*resume) for _ in range(3)]
    for follower in followers:
        assert follower.stderr.readline() == "Conversation: c\n"
    agents.open("g")
    assert [follower.communicate(timeout=PATIENCE)[0] for follower in followers] == ["after\n"] * 3
    assert ax.run(*resume) == "after"
    assert len(agents.noted()) == 1


def test_the_command_reconnects_when_the_server_is_killed(ax, agents):
    client = ax.spawn("--server", ax.address, "exec", "--agent", "original", "--input", "gate g")
    assert client.stdout.readline() == "before\n"
    ax.restart()
    until(lambda: len(agents.noted()) == 2)
    agents.open("g")
    assert (client.stdout.read(), client.wait()) == ("after\n", 0)
    assert agents.noted()[1] == ["gate g", "secret", "before"]


def test_an_agent_that_is_killed_is_retried_with_its_earlier_outputs(ax, agents):
    stream = ax.stream("c", "gate g")
    assert said([next(stream)]) == ["before"]
    agents.kill("original")
    until(lambda: len(ax.log("c", "call_failed")) >= 2)
    ax.until_status("c", reason="BackOff")
    agents.open("g")
    agents.start("original")
    assert said(stream) == ["after"]
    assert agents.noted() == [["gate g"], ["gate g", "secret", "before"]]
    assert len(set(agents.noted("execution"))) == 1


def test_a_follower_that_reads_nothing_holds_no_turn_back_and_misses_nothing(ax, agents):
    ax.exec("c", "hi", agent="harness")
    after = ax.v1.Get(ref("c")).last_seq
    stalled = ax.follow("c", after - 1, "UNTIL_ENDED")
    next(stalled)
    # Far more events than a feed holds, and more bytes than the connection's windows do.
    ax.v1.StartTurn(v1.StartTurnRequest(conversation="c", inputs=[{"text": "count 400 0 10000"}]))
    ax.until_status("c", phase="Completed")
    last = ax.v1.Get(ref("c")).last_seq
    assert last > after + 400
    assert [update.event.seq for update in islice(stalled, last - after)] == list(range(after + 1, last + 1))


def test_a_live_follower_gets_large_messages_whole(ax):
    assert ax.exec("c", "count 3 0.05 200000") == [str(n).ljust(200000, ".") for n in range(3)]


def test_sigterm_lets_a_turn_finish_and_refuses_new_ones(ax, agents):
    stream = ax.stream("c", "gate g")
    next(stream)
    ax.server.terminate()
    health = ax.channel.unary_unary("/grpc.health.v1.Health/Check")
    until(lambda: health(b"") == b"\x08\x02")  # NOT_SERVING
    refused("UNAVAILABLE", "stopping", lambda: ax.exec("d", "hi"))
    agents.open("g")
    assert said(stream) == ["after"]
    assert (stream.code(), ax.server.wait(PATIENCE)) == (grpc.StatusCode.OK, 0)
