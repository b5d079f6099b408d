"""What differs between the two flavours of the SDK, on threads."""

import inspect
from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock
from time import sleep
from typing import Annotated, Any, TypeAlias, TypeVar

from grpc import Channel, RpcContext, insecure_channel, secure_channel

__all__ = [
    "Channel",
    "Duplex",
    "Lock",
    "Returned",
    "blocking",
    "enterable",
    "insecure_channel",
    "resolve",
    "secure_channel",
    "sleep",
]

T = TypeVar("T")
Returned: TypeAlias = Annotated[T, "not awaitable"]


def resolve(value: T) -> T:
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("the step is a coroutine; make the agent an `async def`, or use AsyncClient")
    return value


def blocking(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def enterable(function: T) -> T:
    """Without coroutines, `with` takes what the function returns as it is."""
    return function


class Duplex:
    """A stream of requests and replies."""

    def __init__(self, method: Any) -> None:
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._call = method(iter(self._requests.get, None))

    def exchange(self, request: Any) -> Any:
        """Returns None if the stream ended without an error."""
        self._requests.put(request)
        return self.read()

    def read(self) -> Any:
        return next(self._call, None)

    def close(self) -> None:
        call, self._call = self._call, iter(())
        if isinstance(call, RpcContext):
            call.cancel()
        self._requests.put(None)
