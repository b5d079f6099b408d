"""What differs between the two flavours of the SDK, on asyncio."""

import inspect
from asyncio import Lock, sleep
from asyncio import to_thread as blocking
from collections.abc import Awaitable
from typing import Any, TypeAlias, TypeVar

from grpc.aio import EOF, Channel, insecure_channel, secure_channel

__all__ = [
    "Channel",
    "Duplex",
    "Lock",
    "Returned",
    "blocking",
    "insecure_channel",
    "resolve",
    "secure_channel",
    "sleep",
]

T = TypeVar("T")
Returned: TypeAlias = Awaitable[T] | T


async def resolve(value: Returned[T]) -> T:
    return await value if inspect.isawaitable(value) else value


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
