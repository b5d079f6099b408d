"""What users, models and agents say to each other, and its forms in the log and on the wire."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from google.protobuf import json_format

from . import _proto


@dataclass(frozen=True, kw_only=True)
class Message:
    """One piece of content. An empty role means `user` in an input, and `assistant` in an agent's output."""

    TYPE: ClassVar[str]
    role: str = ""
    internal_only: bool = False
    """Private state, which only the agent that said it gets back."""


@dataclass(frozen=True)
class Text(Message):
    TYPE = "text"
    text: str


@dataclass(frozen=True)
class Thought(Message):
    TYPE = "thought"
    summary: Sequence[str]


@dataclass(frozen=True)
class ToolCall(Message):
    TYPE = "tool_call"
    id: str
    name: str
    arguments: Any = field(default_factory=dict)


@dataclass(frozen=True)
class ToolResult(Message):
    TYPE = "tool_result"
    call_id: str
    name: str
    response: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Confirmation(Message):
    """A question or, with `approved`, the answer to the question of the same id."""

    TYPE = "confirmation"
    id: str
    question: str = ""
    approved: bool | None = None


@dataclass(frozen=True)
class Media(Message):
    TYPE = "media"
    kind: str
    """`image`, `audio`, `video` or `document`."""
    mime_type: str = ""
    data: bytes | None = None
    uri: str | None = None


Input = str | Message | Sequence[str | Message]

_TYPES = {kind.TYPE: kind for kind in Message.__subclasses__()}
_KEYS = {"internal_only": "internalOnly", "call_id": "callId", "mime_type": "mimeType"}
_DOCUMENTS = {"pdf": "application/pdf", "json": "application/json", "python": "text/x-python"}


def text_of(messages: Iterable[Message]) -> str:
    return "\n".join(message.text for message in messages if isinstance(message, Text) and not message.internal_only)


def from_log(logged: Mapping[str, Any]) -> Message:
    kind = _TYPES[logged["type"]]
    values = {part.name: logged[key] for part in fields(kind) if (key := _KEYS.get(part.name, part.name)) in logged}
    if "data" in values:
        values["data"] = b64decode(values["data"])
    return kind(**values)


def to_request(said: Input, role: str) -> list[_proto.Message]:
    def convert(message: object) -> _proto.Message:
        if isinstance(message, str):
            return _proto.Message(text=message)
        if not isinstance(message, Message):
            raise TypeError(f"a message is a str or an ax.Message, not {type(message).__name__}")
        logged = {_KEYS.get(name, name): value for name, value in vars(message).items() if value is not None}
        if "data" in logged:
            logged["data"] = b64encode(logged["data"]).decode()
        logged |= {"type": message.TYPE, "role": message.role or role}
        return _proto.Message(json=json.dumps(logged, allow_nan=False))

    return [convert(message) for message in (said if isinstance(said, list | tuple) else [said])]


def from_wire(message: Any) -> Message:
    """Reads an `ax.Message` of the protocol in which agents are called."""
    kind = message.content.WhichOneof("type")
    content = getattr(message.content, kind)
    sender = {"role": message.role, "internal_only": message.internal_only}
    match kind:
        case "text":
            return Text(content.text, **sender)
        case "thought":
            return Thought([part.text.text for part in content.summary], **sender)
        case "tool_call":
            return ToolCall(content.id, content.function_call.name, _plain(content.function_call.arguments), **sender)
        case "tool_result":
            result = content.function_result
            return ToolResult(content.call_id, result.name, _plain(result.response), **sender)
        case "confirmation":
            approved = content.approval.approved if content.WhichOneof("decision") else None
            return Confirmation(content.id, content.question, approved, **sender)
    subtype = content.MimeType.Name(content.mime_type).removeprefix("TYPE_").lower().replace("_", "-")
    mime_type = _DOCUMENTS.get(subtype, f"{kind}/{subtype}") if content.mime_type else ""
    return Media(kind, mime_type, content.data or None, content.uri or None, **sender)


def _plain(struct: Any) -> Any:
    """A Struct has no order, which a replay needs, and only doubles, of which most whole ones were integers."""
    text = json.dumps(json_format.MessageToDict(struct), sort_keys=True)
    return json.loads(text, parse_float=lambda digits: int(number) if (number := float(digits)) % 1 == 0 else number)
