"""The Python SDK of ax: a client for Tasks and conversations, and durable agents.

`ax.adk` and `ax.langgraph` serve agents of those frameworks, and are imported on their own.
"""

from ._async.client import AsyncClient
from ._async.context import AsyncChild, AsyncContext
from ._async.runs import AsyncConversation, AsyncTask
from ._sync.client import Client
from ._sync.context import Child, Context
from ._sync.runs import Conversation, Task
from .agent import serve, serving
from .errors import (
    AlreadyExists,
    Conflict,
    Denied,
    Error,
    Invalid,
    NotFound,
    OutcomeUnknown,
    QuotaExceeded,
    RunFailed,
    StepFailed,
    Suspended,
    Unavailable,
)
from .messages import Confirmation, Media, Message, Text, Thought, ToolCall, ToolResult
from .results import Approval, Decision, Delta, Event, Output, Reply, Snapshot, Status, TaskResult, Usage

__all__ = [
    "AlreadyExists",
    "Approval",
    "AsyncChild",
    "AsyncClient",
    "AsyncContext",
    "AsyncConversation",
    "AsyncTask",
    "Child",
    "Client",
    "Confirmation",
    "Conflict",
    "Context",
    "Conversation",
    "Decision",
    "Delta",
    "Denied",
    "Error",
    "Event",
    "Invalid",
    "Media",
    "Message",
    "NotFound",
    "OutcomeUnknown",
    "QuotaExceeded",
    "Output",
    "Reply",
    "RunFailed",
    "Snapshot",
    "Status",
    "StepFailed",
    "Suspended",
    "Task",
    "TaskResult",
    "Text",
    "Thought",
    "ToolCall",
    "ToolResult",
    "Unavailable",
    "Usage",
    "serve",
    "serving",
]
