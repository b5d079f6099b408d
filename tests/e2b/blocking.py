"""Lets one test drive both `Sandbox` and `AsyncSandbox`, by waiting for each call of the latter."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable
from typing import Any

LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def wait(work: Awaitable[Any]) -> Any:
    async def waiting() -> Any:
        return await work

    return asyncio.run_coroutine_threadsafe(waiting(), LOOP).result(120)


def blocking(value: Any) -> Any:
    if isinstance(value, list):
        return [blocking(item) for item in value]
    return Blocking(value) if type(value).__module__.startswith("e2b.sandbox_async") else value


class Blocking:
    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.inner, name)

        async def call(*arguments: Any, **keywords: Any) -> Any:
            result = member(*arguments, **keywords)
            return blocking(await result if inspect.isawaitable(result) else result)

        return (
            (lambda *arguments, **keywords: wait(call(*arguments, **keywords)))
            if callable(member)
            else blocking(member)
        )
