"""Builds and reads messages, for the tests and their agents alike."""

import queue
import time

from ax.v1 import ax_pb2 as v1
from ax.v1.ax_pb2_grpc import AxStub
from content_pb2 import Message

PATIENCE = 120


def until(probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def text(words, role="user", **more):
    return Message(role=role, content={"text": {"text": words}}, **more)


def confirmation(role="user", **fields):
    return Message(role=role, content={"confirmation": fields})


def gist(message):
    content = message.content
    match content.WhichOneof("type"):
        case "text":
            return content.text.text
        case "confirmation":
            return content.confirmation.WhichOneof("decision") or f"? {content.confirmation.question}"
        case "tool_call":
            return f"call {content.tool_call.function_call.name}"
        case "tool_result":
            return f"result {content.tool_result.function_result.name}"


class Steps:
    """One stream of durable steps."""

    def __init__(self, channel, **opening):
        self.requests = queue.SimpleQueue()
        self.replies = AxStub(channel).Steps(iter(self.requests.get, None), timeout=PATIENCE)
        self.opened = self.send(open=opening).opened

    def send(self, **request):
        self.requests.put(v1.StepRequest(**request))
        return next(self.replies)

    def kind(self, **request):
        return self.send(**request).WhichOneof("reply")

    def close(self):
        self.requests.put(None)
        assert not list(self.replies)
