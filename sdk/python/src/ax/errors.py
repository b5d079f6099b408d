"""What the SDK raises."""

from typing import TYPE_CHECKING

import grpc

if TYPE_CHECKING:
    from .commands import CommandResult


class Error(Exception):
    """The base of the SDK's errors."""


class Invalid(Error, ValueError):
    """The request is wrong, whatever the server's state."""


class NotFound(Error, LookupError):
    """There is no such run, resource, agent or file."""


class AlreadyExists(Error):
    """The name is taken."""


class Conflict(Error):
    """The run's state does not allow this."""


class Denied(Error):
    """The caller may not do this."""


class QuotaExceeded(Error):
    """The atespace's quota has no room for this."""


class Unavailable(Error):
    """The server cannot be reached or started."""


class RunFailed(Error):
    """What `check()` raises for a Task, a turn or a command that did not succeed."""


class CommandError(Error):
    """A Sandbox's command has no outcome to rely on. `result` has its `seq`, and what it printed."""

    result: "CommandResult"


class NotStarted(CommandError):
    """The command could not be started, as when its program or its working folder does not exist."""


class Interrupted(CommandError):
    """The Sandbox crashed, was stopped or was rewound while the command ran. It may have done part of its work."""


class Unsaved(CommandError):
    """The command has ended, but the files that it left could not be saved."""


class ProcessesLost(UserWarning):
    """A Sandbox has lost its running processes to a crash or a suspension. It still has its files."""


class StepFailed(Error):
    """A step failed. That is in the log, so every replay raises it at the same place."""


class OutcomeUnknown(StepFailed):
    """A crash cut off a step that is not idempotent. It may or may not have had its effect."""


class Suspended(BaseException):
    """Unwinds a served agent, which ax calls again when it can go on. Let it pass."""


_BY_CODE: dict[grpc.StatusCode, type[Exception]] = {
    grpc.StatusCode.INVALID_ARGUMENT: Invalid,
    grpc.StatusCode.OUT_OF_RANGE: Invalid,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.FAILED_PRECONDITION: Conflict,
    grpc.StatusCode.ABORTED: Conflict,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.RESOURCE_EXHAUSTED: QuotaExceeded,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError,
}
# How gRPC words a stream that broke without a status from the server.
_CUT = ("Stream removed", "Socket closed", "RST_STREAM")


def translated(error: grpc.RpcError) -> Exception:
    # A failed stream is its own error, and its traceback makes that a cycle. If it lasts until Python exits, its
    # finalizer can wait for ever for a lock that one of gRPC's stopped threads holds.
    error.__traceback__ = None
    details = error.details() or error.code().name
    if error.code() not in _BY_CODE and any(words in details for words in _CUT):
        return Unavailable(details)
    return _BY_CODE.get(error.code(), Error)(details)
