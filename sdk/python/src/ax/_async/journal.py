"""The stream of a turn's durable steps, and the place that has been reached in them."""

import grpc

from .. import _proto
from ..errors import Conflict, Suspended, Unavailable, translated
from . import io
from .connection import AsyncConnection, AsyncLink

Request = _proto.StepRequest

_TAKE_A_PLACE = frozenset({"result", "done", "decision", "child"})


class AsyncJournal:
    def __init__(self, connection: AsyncConnection, opening: _proto.StepRequest.Open) -> None:
        self.served = bool(opening.token)
        """Whether ax called this agent, and so calls it again after a wait or a crash."""
        self.draining = False
        """No further step may begin."""
        self.waiting = False
        """The server has said that it calls the agent again."""
        self._connection, self._opening = connection, opening
        self._link = AsyncLink(connection)
        self._stream: io.Duplex | None = None
        self._cursor = self._recorded = 0
        self._closed = False

    @property
    def replaying(self) -> bool:
        """Whether an earlier attempt has logged the next step."""
        return self._cursor < self._recorded

    async def open(self) -> _proto.StepReply.Opened:
        opened = (await self.ask(Request(open=self._opening))).opened
        self._cursor, self._recorded = opened.skipped, opened.recorded
        self._opening = Request.Open(token=self._opening.token, atespace=self._opening.atespace)
        if not self.served:
            self._opening.conversation, self._opening.turn = opened.conversation, opened.turn
            self._opening.attempt = opened.attempt
        self._connection.reached = True
        return opened

    async def ask(self, request: _proto.StepRequest) -> _proto.StepReply:
        """A request whose reply was lost is sent again on a new stream, and answered as in a replay."""
        while True:
            if self._closed:
                raise Suspended if self.served else Conflict("the context is used after the end of its block")
            try:
                reply = await self._exchange(request)
                break
            except grpc.RpcError as error:
                failure = translated(error)
            except Unavailable as error:
                if self._stream is None:
                    raise
                failure = error
            except BaseException:
                self._hang_up()
                raise
            self._hang_up()
            if self.served and (self._closed or isinstance(failure, Unavailable)):
                self.close()
                raise Suspended(f"cannot reach ax at {self._connection.server.address}: {failure}")
            await self._link.recover(failure)
        kind = reply.WhichOneof("reply")
        self._cursor += kind in _TAKE_A_PLACE
        if kind == "waiting":
            self.waiting = True
            self.close()
            raise Suspended
        return reply

    async def finish(self, error: str = "") -> None:
        await self.ask(
            Request(finish=Request.Finish(error=error.encode(errors="replace")[:8192].decode(errors="ignore")))
        )

    def close(self) -> None:
        self._closed = True
        self._hang_up()

    def _hang_up(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    async def _exchange(self, request: _proto.StepRequest) -> _proto.StepReply:
        stream = self._stream
        if stream is None:
            stream = self._stream = io.Duplex(await self._link.method("Steps"))
            if not request.HasField("open"):
                self._opening.skip = self._cursor
                await stream.exchange(Request(open=self._opening))
        reply: _proto.StepReply | None = await stream.exchange(request)
        if reply is None:
            raise Unavailable("the server closed the stream of steps")
        return reply
