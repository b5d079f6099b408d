"""What runs report: their status, their events and their results."""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from . import _proto
from .errors import RunFailed
from .messages import Message, from_log, text_of


@dataclass(frozen=True)
class Snapshot:
    """A file tree that the server has. Pass it as `dir`."""

    id: str
    # The key of the folder that it was uploaded from.
    _folder: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Approval:
    """What a run waits to be allowed."""

    id: str
    question: str
    _requested_at: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Decision:
    """The answer to `ctx.approve`, which is true if it was granted."""

    approved: bool
    comment: str = ""

    def __bool__(self) -> bool:
        return self.approved


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Status:
    """A run at one moment. For a conversation, the phase and the reason are those of its latest turn."""

    name: str
    phase: str
    reason: str
    message: str
    exit_code: int | None
    approval: Approval | None
    usage: Usage
    last_seq: int
    document: Mapping[str, Any] = field(repr=False)
    """All that `ax get -o json` prints."""

    @classmethod
    def _of(cls, resource: _proto.Resource) -> Self:
        document = json.loads(resource.json)
        status = document["status"]
        pending, usage = status.get("pendingApproval"), status["usage"]
        return cls(
            name=document["metadata"]["name"],
            phase=status["phase"],
            reason=status["reason"],
            message=status.get("message", ""),
            exit_code=status.get("exitCode"),
            approval=Approval(pending["id"], pending["action"], pending["requestedAt"]) if pending else None,
            usage=Usage(usage["promptTokens"], usage["completionTokens"]),
            last_seq=resource.last_seq,
            document=document,
        )

    @property
    def ok(self) -> bool:
        return self.phase == "Completed"

    @property
    def settled(self) -> bool:
        """Whether nothing more happens until somebody acts."""
        wakes_by_itself = self.reason in ("Sleeping", "Scheduled")
        return self.phase in ("Completed", "Failed") or (self.phase == "Suspended" and not wakes_by_itself)

    @property
    def next_occurrence(self) -> datetime | None:
        """When a scheduled Task is next due."""
        time = self.document["status"].get("schedule", {}).get("nextAt")
        return datetime.fromisoformat(time) if time else None

    @property
    def expires_at(self) -> datetime | None:
        """When a Sandbox's `ttl` ends it."""
        time = self.document["status"].get("expiresAt")
        return datetime.fromisoformat(time) if time else None

    def __str__(self) -> str:
        code = f"exit code {self.exit_code}" if self.exit_code else ""
        return ": ".join(filter(None, [f"{self.name} is {self.phase}", self.reason, code, self.message]))


@dataclass(frozen=True)
class Event:
    """An entry of a run's log. `event["key"]` reads the JSON that `ax events -o json` prints."""

    seq: int
    type: str
    json: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.json[key]

    @property
    def data(self) -> bytes:
        """What an `output` event holds."""
        return b64decode(self.json["base64"]) if "base64" in self.json else self.json.get("text", "").encode()

    @property
    def messages(self) -> list[Message]:
        """What a model or an agent said to the user in this event."""
        said = self.json["messages"] if self.type in ("model_replied", "agent_output") else []
        return [from_log(message) for message in said if not message.get("internalOnly")]


@dataclass(frozen=True)
class Delta:
    """Something live that is not in the log, such as tokens. Some are missed while a stream reconnects."""

    kind: str
    """`text`, `thought` or `progress`."""
    text: str


@dataclass(frozen=True)
class Output:
    """How a command ended. `truncated` says that it printed more than was kept."""

    exit_code: int | None
    stdout: str
    stderr: str
    truncated: bool

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def check(self) -> Self:
        if not self.ok:
            raise RunFailed(f"{self._failure()}\n{self.stderr[-2000:]}".rstrip())
        return self

    def _failure(self) -> str:
        return f"the command exited with code {self.exit_code}"


@dataclass(frozen=True)
class TaskResult(Output):
    """A Task that has ended, or that waits for somebody to act."""

    status: Status
    snapshot: Snapshot | None
    """Its /workspace, for as long as the Task exists."""

    @property
    def ok(self) -> bool:
        return self.status.ok

    def _failure(self) -> str:
        return f"task {self.status}"


@dataclass(frozen=True)
class Reply:
    """A turn that has ended, or that waits for somebody to act."""

    messages: Sequence[Message]
    status: Status

    @property
    def text(self) -> str:
        return text_of(self.messages)

    @property
    def approval(self) -> Approval | None:
        return self.status.approval

    @property
    def ok(self) -> bool:
        return self.status.ok

    def check(self) -> Self:
        if not self.ok:
            raise RunFailed(f"conversation {self.status}")
        return self
