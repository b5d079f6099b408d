"""An agent that does as its latest prompt says. Usage: agent.py original|renumbered|harness PORT FOLDER.

It prints its port, and notes each call in FOLDER/calls.
"""

import importlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from wire import Steps, confirmation, gist, text, until

layout, port, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
types, service = (importlib.import_module(f"{layout}_pb2{end}") for end in ("", "_grpc"))


def note(**fields):
    with open(folder / "calls", "a") as calls:
        calls.write(json.dumps(fields) + "\n")


def say(words, **more):
    return text(words, "agent", **more)


def behave(conversation, config, messages, context):
    heard, metadata = [gist(message) for message in messages], dict(context.invocation_metadata())
    note(conversation=conversation, heard=heard, config=config.decode(), execution=metadata["execution-id"])
    if "traceparent" in metadata:
        note(traceparent=metadata["traceparent"])
    prompts = [n for n, message in enumerate(messages) if message.role == "user" and message.content.HasField("text")]
    if not prompts:
        yield say(f"got {heard}")
        return
    prompt, since = heard[prompts[-1]].split("Prompt:\n")[-1], heard[prompts[-1] + 1 :]

    def wait_for(gate):
        until(lambda: (folder / gate).exists() or not context.is_active())
        if not context.is_active():
            note(conversation=conversation, cancelled=True)

    def steps():
        channel = grpc.insecure_channel(metadata["ax-server"], [("grpc.default_authority", "localhost")])
        return Steps(channel, token=metadata["ax-token"])

    match prompt.split():
        case ["ask"] | ["by", "the", "way"] if not since:
            yield say("thinking")
            yield confirmation("agent", id="q1", question="May I?")
        case ["ask"] | ["by", "the", "way"]:
            yield say(f"got {since[-1]}")
        case ["gate", gate]:
            if not since:
                yield say("secret", internal_only=True)
                yield say("before")
            wait_for(gate)
            yield say("after")
        case ["meet", mine, other]:
            (folder / mine).touch()
            wait_for(other)
            yield say(f"{mine} met {other}")
        case ["count", count, pause, size]:
            for n in range(len(since), int(count)):
                time.sleep(float(pause))
                yield say(str(n).ljust(int(size), "."))
        case ["remember"]:
            yield say("secret", internal_only=True)
            yield say(f"I had {sum(message.internal_only for message in messages)} secrets")
        case ["fail"]:
            yield say("about to fail")
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "not today")
        case ["silence"]:
            pass
        case ["nest", depth, *innermost]:
            inner = f"nest {int(depth) - 1} {' '.join(innermost)}" if int(depth) > 1 else " ".join(innermost)
            stream = steps()
            try:
                child = stream.send(call={"name": "inner", "agent": "original", "inputs": [{"text": inner}]}).child
            except grpc.RpcError as refusal:
                yield say(refusal.details())
                return
            reply = stream.send(join={"call": child.call})
            stream.close()
            if reply.HasField("joined"):
                yield say(f"({reply.joined.output.strip()})")
        case ["planner", *_]:
            stream, inputs = steps(), [{"text": prompt.removeprefix("planner ")}]
            child = stream.send(call={"name": "inner", "agent": "__planner", "inputs": inputs}).child
            stream.send(join={"call": child.call})
            stream.close()
        case ["nap"]:
            stream = steps()
            if stream.kind(begin={"name": "work"}) == "run":
                note(conversation=conversation, worked=True)
                stream.send(record={"name": "work"})
            if stream.kind(sleep={"name": "nap", "milliseconds": 2000}) == "done":
                yield say("rested")
            stream.close()
        case _:
            yield say(prompt.upper())


class Agent:
    def Connect(self, request, context):
        request = request if layout == "renumbered" else next(request)
        frame = types.AgentResponse if layout == "renumbered" else types.AgentMessage
        ids = {"conversation_id": request.conversation_id, "exec_id": request.exec_id}
        for message in behave(request.conversation_id, request.start.agent_config, request.start.messages, context):
            yield frame(**ids, outputs={"messages": [message]})
        yield frame(**ids, end={})


class Harness:
    def Connect(self, requests, context):
        request = next(requests)
        for message in behave(request.conversation_id, request.start.harness_config, request.start.messages, context):
            yield types.HarnessResponse(conversation_id=request.conversation_id, outputs={"messages": [message]})
        yield types.HarnessResponse(conversation_id=request.conversation_id, end={"state": "STATE_COMPLETED"})


server = grpc.server(ThreadPoolExecutor(32))
if layout == "harness":
    service.add_HarnessServiceServicer_to_server(Harness(), server)
else:
    service.add_AgentServiceServicer_to_server(Agent(), server)
bound = server.add_insecure_port(f"127.0.0.1:{port}")
server.start()
print(bound, flush=True)
# It leaves with the test that started it.
sys.stdin.read()
server.stop(0)
