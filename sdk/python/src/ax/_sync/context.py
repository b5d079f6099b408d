# Written by sdk/python/generate.py from _async/context.py. Do not edit.
"""What an agent or a program does durably: each call is logged, and answered from the log in a replay."""

import hashlib
import json
import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from .. import _proto
from ..errors import Conflict, OutcomeUnknown, StepFailed, Suspended
from ..messages import Input, Message, text_of, to_request
from ..options import Command, Duration, milliseconds, words
from ..results import Decision, Output
from . import io
from .journal import Journal, Request

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_LARGEST_RESULT = 16 << 20
# A served agent stays for a sleep this short, since a replay would cost more.
_SHORT_SLEEP_MS = 1000
_UNKNOWN = b'{"unknown":true}'
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Context:
    """The code around these calls runs again in each replay, and must make the same calls in the same order."""

    def __init__(
        self,
        journal: Journal,
        conversation: str,
        history: Sequence[Message] = (),
        inputs: Sequence[Message] = (),
        config: bytes = b"",
    ) -> None:
        self.conversation = conversation
        """The conversation's name."""
        self.history = history
        """What was said before this turn."""
        self.inputs = inputs
        """What started this turn."""
        self.input = text_of(inputs)
        """The text of `inputs`."""
        self.config = config
        """What `--agent-config` gave."""
        self._journal = journal
        self._said: Sequence[Message] = ()
        self._busy = False

    def step(
        self,
        name: str,
        function: Callable[[*Arguments], io.Returned[T]],
        *arguments: *Arguments,
        idempotent: bool = False,
        retries: int = 0,
    ) -> T:
        """Calls `function`, logs its result as JSON, and returns that as read back. A replay does not call it.

        If it raises, after `retries` more tries, that is logged and raised as StepFailed. If a crash cuts it off, it
        is called again where it is `idempotent`, and otherwise this raises OutcomeUnknown.
        """
        journal, cause = self._enter(), None
        try:
            replaying, kind = journal.replaying, "run"
            if replaying or not idempotent:
                reply = journal.ask(Request(begin=Request.Begin(name=name, idempotent=idempotent)))
                kind = reply.WhichOneof("reply") or ""
                if kind == "result":
                    return _value(name, reply.result)  # type: ignore[no-any-return]
            # Past the replay, `unknown` only means that the reply to this very intent was lost.
            if kind == "unknown" and replaying and not idempotent:
                result = _UNKNOWN
            else:
                result, cause = _attempt(function, arguments, retries)
            reply = journal.ask(Request(record=Request.Record(name=name, result=result)))
            return _value(name, reply.result or result, cause)  # type: ignore[no-any-return]
        finally:
            self._busy = False

    def sandbox(
        self, command: Command, *, stdin: str | bytes = b"", timeout: Duration = 0, idempotent: bool = False
    ) -> Output:
        """Runs a command in the conversation's sandbox, and logs its output together with its changes to files.

        If a crash cuts it off, the files are rolled back and it runs again. In a sandbox with a network or a
        background process that needs `idempotent`, and otherwise this raises OutcomeUnknown.
        """
        argv = words(command)
        name = (command if isinstance(command, str) else shlex.join(argv))[:200]
        request = Request.Command(name=name, argv=argv, timeout_milliseconds=milliseconds(timeout))
        request.stdin, request.idempotent = stdin.encode() if isinstance(stdin, str) else stdin, idempotent
        reply = self._ask(Request(command=request))
        if reply.HasField("unknown"):
            self._journal.ask(Request(record=Request.Record(name=name, result=_UNKNOWN)))
        value = _value(name, reply.result or _UNKNOWN)
        return Output(value["exitCode"], value["stdout"], value["stderr"], value["truncated"])

    def sleep(self, duration: Duration) -> None:
        """Waits on a timer that the server keeps."""
        length = milliseconds(duration)
        block = not self._journal.served or length <= _SHORT_SLEEP_MS
        self._ask(Request(sleep=Request.Sleep(name="sleep", milliseconds=length), block=block))

    def approve(self, question: str) -> Decision:
        """Waits for `ax approve` or `ax deny`, for any length of time."""
        # A replay that asks something else must not be given this answer.
        name = f"approve {hashlib.sha256(question.encode()).hexdigest()[:16]}"
        request = Request(approve=Request.Approve(name=name, question=question), block=not self._journal.served)
        decision = (self._ask(request)).decision
        return Decision(decision.approved, decision.comment)

    def start(self, agent: str, input: Input, *, config: bytes = b"") -> "Child":
        """Starts an agent from ax.yaml, or `__planner`, as a sub-agent with a copy of /workspace."""
        call = Request.Call(name=agent, agent=agent, inputs=to_request(input, "user"), agent_config=config)
        child = (self._ask(Request(call=call))).child
        return Child(self, agent, child.call, child.conversation)

    def call(self, agent: str, input: Input, *, config: bytes = b"") -> str:
        """`start`, then `result`."""
        child = self.start(agent, input, config=config)
        return child.result()

    def say(self, output: Input) -> None:
        """Adds messages to the conversation, once."""
        self._ask(Request(emit=Request.Emit(name="say", messages=to_request(output, "assistant"))))

    def _enter(self) -> Journal:
        if self._busy:
            raise Conflict(
                "steps run one at a time and do not nest; do concurrent work within one step, or with ctx.start"
            )
        if self._journal.draining:
            self._journal.close()
            raise Suspended("the agent is stopping")
        self._busy = True
        return self._journal

    def _ask(self, request: Request) -> _proto.StepReply:
        journal = self._enter()
        try:
            return journal.ask(request)
        finally:
            self._busy = False


class Child:
    """A sub-agent. One that still runs when its parent's turn ends is cancelled."""

    def __init__(self, context: Context, agent: str, call: str, conversation: str) -> None:
        self.conversation = conversation
        self._context, self._agent, self._call = context, agent, call

    def result(self) -> str:
        """Waits for the sub-agent's text. Raises StepFailed if it failed."""
        request = Request(join=Request.Join(call=self._call), block=not self._context._journal.served)
        joined = (self._context._ask(request)).joined
        if not joined.succeeded:
            raise StepFailed(f"agent {self._agent!r}: {joined.output}")
        return joined.output.removesuffix("\n")


def _attempt(
    function: Callable[..., Any], arguments: tuple[Any, ...], retries: int
) -> tuple[bytes, Exception | None]:
    """What to record, and the exception behind it."""
    failures = 0
    try:
        while True:
            try:
                value = io.resolve(function(*arguments))
                break
            except Exception:
                if failures >= retries:
                    raise
            io.sleep(min(0.25 * 2**failures, 30))
            failures += 1
        result = _encode({"value": value}).encode(errors="backslashreplace")
        if len(result) > _LARGEST_RESULT:
            raise ValueError(f"a result of {len(result)} bytes is over the limit of 16 MiB for one message")
        return result, None
    except Exception as error:
        return json.dumps({"error": f"{type(error).__name__}: {error}"[:8192]}).encode(), error


def _value(name: str, result: bytes, cause: Exception | None = None) -> Any:
    recorded = json.loads(result)
    if "value" in recorded:
        return recorded["value"]
    if "error" in recorded:
        raise StepFailed(f"step {name!r} failed: {recorded['error']}") from cause
    raise OutcomeUnknown(
        f"step {name!r} was cut off, and may or may not have had its effect; "
        "catch OutcomeUnknown and look, or start over (under a new key) with idempotent=True if it is safe to repeat"
    )
