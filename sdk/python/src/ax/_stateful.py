"""For frameworks that keep state of their own: they save it as private messages, in place of being replayed.

Private messages belong to the conversation's history, so they outlast a turn and go with a fork.
"""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from . import agent
from ._async.context import AsyncContext
from ._async.journal import Request
from .errors import Conflict
from .messages import Message, Text, to_request


class StatefulAgent(ABC):
    # Each call begins after the latest save.
    _stateful = True

    @abstractmethod
    async def __call__(self, ctx: AsyncContext) -> None: ...

    def serve(
        self, port: int = 50051, *, host: str = "127.0.0.1", server: str | None = None, any_user: bool = False
    ) -> None:
        """As `ax.serve`."""
        agent.serve(self, port=port, host=host, server=server, any_user=any_user)


class Records:
    """What one framework has saved in a conversation."""

    def __init__(self, ctx: AsyncContext, role: str) -> None:
        self._ctx, self._role = ctx, role
        self._saving = asyncio.Lock()
        self._broken: BaseException | None = None
        self.earlier = self._read(ctx.history)
        self.this_turn = self._read(ctx._said)
        latest = max((index for index, message in enumerate(ctx.history) if self._is_record(message)), default=-1)
        self.unseen = [message for message in ctx.history[latest + 1 :] if not message.internal_only]
        """What was said in the turns of other agents since the latest record."""

    async def save(self, record: dict[str, Any], shown: Sequence[Message] = ()) -> None:
        """Logs a record and what the user is to see of it, both or neither. Saves keep the order of their calls."""
        messages = [*shown, Text(json.dumps(record, separators=(",", ":")), role=self._role, internal_only=True)]
        async with self._saving:
            # A record may build on the one before it.
            if self._broken:
                raise self._broken
            try:
                emit = Request.Emit(name=self._role, messages=to_request(messages, "assistant"))
                await self._ctx._journal.ask(Request(emit=emit))
            except asyncio.CancelledError:
                self._broken = Conflict("an earlier save was cancelled")
                raise
            except BaseException as error:
                self._broken = error
                raise

    def _is_record(self, message: Message) -> bool:
        return message.internal_only and message.role == self._role

    def _read(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        return [json.loads(said.text) for said in messages if isinstance(said, Text) and self._is_record(said)]


def jsonable(value: Any) -> Any:
    """`value` for people to read, with a text in place of whatever JSON cannot hold."""

    def fallback(odd: Any) -> Any:
        return odd.model_dump() if hasattr(odd, "model_dump") else str(odd)

    return json.loads(json.dumps(value, default=fallback, skipkeys=True), parse_constant=str)
