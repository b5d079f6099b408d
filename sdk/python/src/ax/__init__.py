"""The Python SDK of ax: a client for Sandboxes, Tasks and conversations, and durable agents.

`ax.adk` and `ax.langgraph` serve agents of those frameworks, and are imported on their own.
"""

from ._async.batch import AsyncBatch
from ._async.client import AsyncClient
from ._async.context import AsyncChild, AsyncContext
from ._async.process import AsyncProcess
from ._async.runs import AsyncConversation, AsyncTask
from ._async.sandbox import AsyncSandbox
from ._sync.batch import Batch
from ._sync.client import Client
from ._sync.context import Child, Context
from ._sync.process import Process
from ._sync.runs import Conversation, Task
from ._sync.sandbox import Sandbox
from .agent import serve, serving
from .batches import Attempt, Scores, Totals
from .builds import BuildFailed, BuiltImage
from .commands import Chunk, CommandResult
from .errors import (
    AlreadyExists,
    CommandError,
    Conflict,
    Denied,
    Error,
    Interrupted,
    Invalid,
    NotFound,
    NotStarted,
    OutcomeUnknown,
    ProcessesLost,
    QuotaExceeded,
    RunFailed,
    StepFailed,
    Suspended,
    Unavailable,
    Unsaved,
)
from .files import FileChange, FileInfo
from .messages import Confirmation, Media, Message, Text, Thought, ToolCall, ToolResult
from .results import Approval, Decision, Delta, Event, Output, Reply, Snapshot, Status, TaskResult, Usage

__all__ = [
    "AlreadyExists",
    "Approval",
    "AsyncChild",
    "AsyncBatch",
    "AsyncClient",
    "AsyncContext",
    "AsyncConversation",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncTask",
    "Attempt",
    "Batch",
    "BuildFailed",
    "BuiltImage",
    "Child",
    "Chunk",
    "Client",
    "CommandError",
    "CommandResult",
    "Confirmation",
    "Conflict",
    "Context",
    "Conversation",
    "Decision",
    "Delta",
    "Denied",
    "Error",
    "Event",
    "FileChange",
    "FileInfo",
    "Interrupted",
    "Invalid",
    "Media",
    "Message",
    "NotFound",
    "NotStarted",
    "OutcomeUnknown",
    "Output",
    "Process",
    "ProcessesLost",
    "QuotaExceeded",
    "Reply",
    "RunFailed",
    "Sandbox",
    "Scores",
    "Snapshot",
    "Status",
    "StepFailed",
    "Suspended",
    "Task",
    "TaskResult",
    "Totals",
    "Text",
    "Thought",
    "ToolCall",
    "ToolResult",
    "Unavailable",
    "Unsaved",
    "Usage",
    "serve",
    "serving",
]
