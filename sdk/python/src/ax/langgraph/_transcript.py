"""A graph's `messages`, to and from the conversation's."""

import uuid
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from .._stateful import Records, jsonable
from ..messages import Media, Message, Text, ToolCall, ToolResult

MESSAGES = "messages"
# Marks the ids of messages that came from the conversation, and so are not shown in it again.
_FROM_AX = "ax-"


class Transcript:
    """Shows each message of a graph once."""

    def __init__(self, records: Records, enabled: bool) -> None:
        self._records, self._enabled = records, enabled
        self._shown = {id for record in records.earlier + records.this_turn for id in record.get("shown", ())}

    def take(self, values: Any) -> tuple[list[str], list[Message]]:
        """The ids to save under `shown`, and the messages to show with them."""
        messages = values.get(MESSAGES) if self._enabled and isinstance(values, Mapping) else None
        new = {
            id: message
            for index, message in enumerate(messages if isinstance(messages, list) else ())
            if isinstance(message, AIMessage | ToolMessage)
            and (id := message.id or f"#{index}") not in self._shown
            and not id.startswith(_FROM_AX)
        }
        self._shown.update(new)
        return list(new), [shown for message in new.values() for shown in _from_langchain(message)]

    async def catch_up(self, values: Any) -> None:
        """For channels that keep their value out of checkpoints."""
        ids, shown = self.take(values)
        if ids:
            await self._records.save({"shown": ids}, shown)


def to_langchain(messages: Sequence[Message]) -> list[BaseMessage]:
    converted: list[BaseMessage] = []
    for message in messages:
        kind, id = HumanMessage if message.role == "user" else AIMessage, f"{_FROM_AX}{uuid.uuid4()}"
        if isinstance(message, Text):
            converted.append(kind(message.text, id=id))
        elif isinstance(message, Media):
            source = {"base64": b64encode(message.data).decode()} if message.data else {"url": message.uri}
            block = {"type": "file" if message.kind == "document" else message.kind, "mime_type": message.mime_type}
            converted.append(kind([block | source], id=id))
    return converted


def _from_langchain(message: AIMessage | ToolMessage) -> Iterator[Message]:
    if isinstance(message, ToolMessage):
        response = {"error" if message.status == "error" else "result": str(message.text)}
        yield ToolResult(message.tool_call_id, message.name or "", response, role="user")
        return
    if message.text:
        yield Text(str(message.text))
    for call in message.tool_calls:
        yield ToolCall(call["id"] or "", call["name"], jsonable(call["args"]))
