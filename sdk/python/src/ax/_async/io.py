"""What differs between the two flavours of the SDK, on asyncio."""

import functools
import inspect
from asyncio import Lock, sleep
from asyncio import to_thread as blocking
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, TypeAlias, TypeVar

from grpc.aio import EOF, Channel, insecure_channel, secure_channel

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
P = ParamSpec("P")
Handle = TypeVar("Handle", bound=AbstractAsyncContextManager[Any, None])
Returned: TypeAlias = Awaitable[T] | T


async def resolve(value: Returned[T]) -> T:
    return await value if inspect.isawaitable(value) else value


class Opening(Coroutine[Any, Any, Handle]):
    """A coroutine that gives a context manager. `async with` takes it without an `await`."""

    def __init__(self, work: Coroutine[Any, Any, Handle]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, Handle]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    async def __aenter__(self) -> Handle:
        self._handle = await self._work
        await self._handle.__aenter__()
        return self._handle

    async def __aexit__(self, *error: Any) -> None:
        await self._handle.__aexit__(*error)


def enterable(function: Callable[P, Coroutine[Any, Any, Handle]]) -> Callable[P, Opening[Handle]]:
    @functools.wraps(function)
    def opening(*arguments: P.args, **options: P.kwargs) -> Opening[Handle]:
        return Opening(function(*arguments, **options))

    return opening


class Duplex:
    """A stream of requests and replies."""

    def __init__(self, method: Any) -> None:
        self._call = method()

    async def exchange(self, request: Any) -> Any:
        """Returns None if the stream ended without an error."""
        try:
            await self._call.write(request)
        except Exception:
            # The read tells why the stream ended.
            if not self._call.done():
                raise
        return await self.read()

    async def read(self) -> Any:
        reply = await self._call.read()
        return None if reply is EOF else reply

    def close(self) -> None:
        self._call.cancel()
