"""What a Sandbox's commands take and report."""

import os
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from . import _proto
from .errors import CommandError, Interrupted, Invalid, NotStarted, ProcessesLost, Unsaved
from .options import Command, Duration, Path, check, milliseconds, words
from .results import Output

PIECE = 1 << 20
"""The most data that one request carries."""
_End = _proto.CommandResult


class CommandOptions(TypedDict, total=False):
    cwd: Path
    user: str
    """Who runs it, as `NAME|UID[:GROUP|GID]`, in place of the Sandbox's user."""
    env: Mapping[str, str]
    stdin: str | bytes
    timeout: Duration | None
    """After this time, the command and all that it started are killed."""
    session: str
    """The name of a shell session, which keeps its folder, variables and functions from one script to the next."""
    terminal: bool | tuple[int, int]
    """Gives the command a terminal, of so many rows and columns or else 24 by 80. All its output is then `stdout`."""
    id: str
    """A command with the id of an earlier one does not run. It gives that one's output and result."""


@dataclass(frozen=True)
class Chunk:
    """A piece of a command's output, which may end in the middle of a line or of a character."""

    seq: int
    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class CommandResult(Output):
    """A command that has ended. `stdout` and `stderr` are its output as UTF-8, with U+FFFD for what is not."""

    seq: int
    """The event that logs its end. A fork or a rewind at this `seq` has the files that it left."""
    timed_out: bool
    processes_lost: bool
    """Whether the Sandbox has lost running processes since the last result that this handle returned."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.timed_out

    def _failure(self) -> str:
        return "the command timed out" if self.timed_out else super()._failure()


class Losses:
    """What one handle has learnt of the processes that its Sandbox lost."""

    def __init__(self, name: str, latest: int = 0) -> None:
        self._name = name
        self.latest = self._reported = latest

    def note(self, seq: int) -> None:
        if seq > self.latest:
            self.latest = seq
            message = f"sandbox/{self._name} lost its running processes before event {seq}; its files are kept"
            warnings.warn(message, ProcessesLost, stacklevel=4)

    @property
    def is_unreported(self) -> bool:
        return self.latest > self._reported

    def mark_reported(self) -> None:
        self._reported = self.latest


def new_id() -> str:
    return uuid.uuid4().hex


def encoded(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(data)


def exec_request(run: _proto.Ref, command: Command, options: CommandOptions) -> tuple[_proto.ExecRequest, bytes]:
    """The request for a command, and the rest of its input where that is too large for one request."""
    check(options, CommandOptions)
    argv, stdin, timeout = words(command), encoded(options.get("stdin", b"")), options.get("timeout")
    for name, value in options.get("env", {}).items():
        if not isinstance(value, str):
            raise TypeError(f"the variable {name} must be a str, not {type(value).__name__}")
    request = _proto.ExecRequest(
        run=run,
        id=options.get("id") or new_id(),
        session=options.get("session"),
        cwd=os.fspath(options.get("cwd", "")),
        user=options.get("user"),
        env=options.get("env"),
        input=stdin[:PIECE],
        open_input=len(stdin) > PIECE,
        timeout_milliseconds=0 if timeout is None else milliseconds(timeout),
    )
    if timeout is not None and not request.timeout_milliseconds:
        raise Invalid("the timeout is zero; for no limit, leave it out")
    if isinstance(command, str):
        request.script = command
    else:
        request.argv.extend(argv)
    if size := options.get("terminal"):
        request.terminal.rows, request.terminal.cols = (24, 80) if size is True else size
    return request, stdin[PIECE:]


def failure_of(ended: _proto.CommandResult, result: CommandResult, name: str) -> CommandError | None:
    """The error for a command whose exit code does not tell what became of it."""
    error: CommandError
    if ended.end == _End.END_NOT_STARTED:
        error = NotStarted(f"sandbox/{name}: {ended.message}")
    elif ended.end == _End.END_INTERRUPTED:
        error = Interrupted(f"sandbox/{name}: the command was interrupted, and may be partly done: {ended.message}")
    elif ended.unsaved:
        error = Unsaved(f"sandbox/{name}: the command's files could not be saved: {ended.unsaved}")
    else:
        return None
    error.result = result
    return error
