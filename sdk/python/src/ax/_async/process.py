"""The handle of one command of a Sandbox."""

import signal
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any

from .. import _proto
from ..commands import PIECE, Chunk, CommandResult, Losses, encoded, failure_of, new_id
from ..errors import Conflict, Error, NotFound
from . import io
from .connection import AsyncConnection

Listener = Callable[[bytes], io.Returned[object]]
# The sandbox is Linux, and these have other numbers on macOS.
_ON_LINUX = {"SIGBUS": 7, "SIGUSR1": 10, "SIGUSR2": 12, "SIGCHLD": 17, "SIGCONT": 18, "SIGSTOP": 19, "SIGTSTP": 20}
_SIGKILL = 9


class AsyncProcess:
    """A command that was started in a Sandbox, by this client or by another. It runs on if the client goes away."""

    def __init__(self, connection: AsyncConnection, run: _proto.Ref, losses: Losses, id: str) -> None:
        self.id = id
        self.command: str | list[str] = ""
        """Its script, or its program and arguments."""
        self._connection, self._run, self._losses = connection, run, losses

    def __repr__(self) -> str:
        return f"<command {self.id} of sandbox/{self._run.name}>"

    async def output(self, after: int = 0) -> AsyncIterator[Chunk]:
        """Its output as it comes, from the start or after the `seq` of a chunk, until it has ended."""
        async with aclosing(self._join(after)) as updates:
            async for update in updates:
                if update.HasField("stdout"):
                    yield Chunk(update.seq, "stdout", update.stdout)
                elif update.HasField("stderr"):
                    yield Chunk(update.seq, "stderr", update.stderr)
                elif update.HasField("result"):
                    self._result(update)

    async def wait(
        self, timeout: float | None = None, *, on_stdout: Listener | None = None, on_stderr: Listener | None = None
    ) -> CommandResult:
        """Returns its result, with all of its output. After a TimeoutError it goes on."""
        return await self._collect(self._join(0, timeout), on_stdout, on_stderr)

    async def send(self, data: str | bytes, *, close: bool = False) -> None:
        """Feeds a command that has `open_stdin` or a terminal. `close` ends the input after `data`."""
        data = encoded(data)
        for start in range(0, len(data) or 1, PIECE):
            is_last = start + PIECE >= len(data)
            piece = _proto.ControlRequest.Input(data=data[start : start + PIECE], close=close and is_last)
            await self._control(input=piece)

    async def close_stdin(self) -> None:
        await self.send(b"", close=True)

    async def signal(self, number: int) -> None:
        """Signals its process group."""
        await self._control(signal=_ON_LINUX.get(number.name, number) if isinstance(number, signal.Signals) else number)

    async def kill(self) -> None:
        """Kills it and all that it started, unless it has ended."""
        await self.signal(_SIGKILL)

    async def resize(self, rows: int, columns: int) -> None:
        await self._control(resize=_proto.Terminal(rows=rows, cols=columns))

    async def _control(self, **action: Any) -> None:
        request = _proto.ControlRequest(run=self._run, command=self.id, id=new_id(), **action)
        await self._connection.call("Control", request)

    def _describe(self, command: _proto.Command) -> None:
        self.command = command.script or list(command.argv)
        self._losses.note(command.processes_lost_at)

    def _join(self, after: int, timeout: float | None = None) -> AsyncGenerator[_proto.CommandUpdate, None]:
        return self._updates("Join", _proto.JoinRequest(run=self._run, id=self.id, after=after), timeout)

    async def _updates(
        self, method: str, request: _proto.ExecRequest | _proto.JoinRequest, timeout: float | None = None
    ) -> AsyncGenerator[_proto.CommandUpdate, None]:
        """Each update once. After a break the request goes out again, with the same id and the last `seq`."""
        async with aclosing(self._connection.stream(method, lambda: request, timeout)) as updates:
            async for update in updates:
                if update is None:
                    continue
                request.after = update.seq
                if update.HasField("started"):
                    self._describe(update.started)
                yield update
                if update.HasField("result"):
                    return

    async def _launch(
        self, request: _proto.ExecRequest, more_input: bytes, keep_open: bool = False
    ) -> AsyncGenerator[_proto.CommandUpdate, None]:
        """Starts the command, and feeds it the input that did not fit into the request."""
        async with aclosing(self._updates("Exec", request)) as updates:
            async for update in updates:
                if update.HasField("started") and more_input:
                    await self._feed(more_input, close=not keep_open and not request.HasField("terminal"))
                yield update

    async def _feed(self, data: bytes, close: bool) -> None:
        # The ids follow from the command's, so a caller who repeats that id does not feed it twice.
        # A command may end without reading all of its input.
        with suppress(Conflict, NotFound):
            for start in range(0, len(data), PIECE):
                piece = _proto.ControlRequest.Input(data=data[start : start + PIECE])
                piece.close = close and start + PIECE >= len(data)
                id = uuid.uuid5(uuid.NAMESPACE_OID, f"{self.id} {start}").hex
                request = _proto.ControlRequest(run=self._run, command=self.id, id=id, input=piece)
                await self._connection.call("Control", request)

    async def _collect(
        self,
        source: AsyncGenerator[_proto.CommandUpdate, None],
        on_stdout: Listener | None,
        on_stderr: Listener | None,
        most: int | None = None,
    ) -> CommandResult:
        """With `most`, the result has only so many bytes of each stream, the last ones."""
        stdout, stderr, truncated = bytearray(), bytearray(), False
        async with aclosing(source) as updates:
            async for update in updates:
                stdout += update.stdout
                stderr += update.stderr
                truncated |= update.dropped > 0
                if most and max(len(stdout), len(stderr)) > most:
                    del stdout[:-most], stderr[:-most]
                    truncated = True
                if on_stdout and update.stdout:
                    await io.resolve(on_stdout(update.stdout))
                if on_stderr and update.stderr:
                    await io.resolve(on_stderr(update.stderr))
                if update.HasField("result"):
                    return self._result(update, bytes(stdout), bytes(stderr), truncated)
        raise Error(f"sandbox/{self._run.name}: the server ended the stream before the command's result")

    def _result(
        self, update: _proto.CommandUpdate, stdout: bytes = b"", stderr: bytes = b"", truncated: bool = False
    ) -> CommandResult:
        """Raises for a command that was not started, was interrupted, or whose files were not saved."""
        ended = update.result
        self._losses.note(ended.processes_lost_at)
        result = CommandResult(
            exit_code=None if ended.end == ended.END_INTERRUPTED else ended.exit_code,
            stdout=stdout.decode(errors="replace"),
            stderr=stderr.decode(errors="replace"),
            truncated=truncated,
            seq=update.seq,
            timed_out=ended.end == ended.END_TIMED_OUT,
            processes_lost=self._losses.is_unreported,
            stdout_bytes=stdout,
            stderr_bytes=stderr,
        )
        if failure := failure_of(ended, result, self._run.name):
            raise failure
        self._losses.mark_reported()
        return result
