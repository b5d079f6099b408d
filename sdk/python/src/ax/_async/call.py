"""One call of a served agent: an attempt at a turn."""

import json
import logging
from collections.abc import Callable
from typing import Any

from ..messages import Message, from_wire
from .connection import AsyncConnection
from .context import AsyncContext
from .journal import AsyncJournal, Request

_log = logging.getLogger("ax")


class AsyncCall:
    def __init__(self, connection: AsyncConnection, token: str, agent: Callable[..., Any]) -> None:
        self._agent, stateful = agent, getattr(agent, "_stateful", False)
        self.journal = AsyncJournal(connection, Request.Open(token=token, skip_emitted=stateful))

    async def run(self, start: Any) -> None:
        opened = await self.journal.open()
        messages = [from_wire(message) for message in start.messages]
        # What earlier attempts said is kept apart, so that a replay sees what the first attempt saw.
        end = len(messages) - opened.said
        history, inputs = messages[: end - opened.inputs], messages[end - opened.inputs : end]
        context = AsyncContext(self.journal, opened.conversation, history, inputs, start.agent_config)
        context._said = messages[end:]
        try:
            reply = await self._agent(context)
            if reply is not None:
                await context.say(reply if _is_said(reply) else json.dumps(reply, ensure_ascii=False))
        except Exception as error:
            _log.exception("the agent failed in conversation %r", opened.conversation)
            await self.journal.finish(f"{type(error).__name__}: {error}")
        else:
            await self.journal.finish()


def _is_said(reply: object) -> bool:
    is_list = isinstance(reply, list | tuple) and any(isinstance(item, Message) for item in reply)
    return is_list or isinstance(reply, str | Message)
