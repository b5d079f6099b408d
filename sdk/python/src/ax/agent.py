"""Serves functions as agents that ax calls."""

import asyncio
import contextlib
import inspect
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any

import grpc

from . import _loopback, _proto
from ._access import Access
from ._async.call import AsyncCall
from ._async.connection import AsyncConnection
from ._async.context import AsyncContext
from ._server import Server
from ._sync.call import Call
from ._sync.connection import Connection
from ._sync.context import Context
from .errors import Error, Suspended

Agent = Callable[[Context], object] | Callable[[AsyncContext], Awaitable[object]]

# How long steps get to finish. It is within the 30 seconds that Kubernetes allows.
_DRAIN_SECONDS = 25
_OPTIONS = [
    # Each call brings the whole conversation.
    ("grpc.max_receive_message_length", -1),
    ("grpc.so_reuseport", 0),
]


def serve(
    agent: Agent | Mapping[str, Agent],
    *,
    port: int = 50051,
    host: str = "127.0.0.1",
    server: str | None = None,
    any_user: bool = False,
) -> None:
    """Serves a function, or several by their ids in ax.yaml, until SIGINT or SIGTERM.

    Each call from ax says where to record steps. `server` overrides that, for an agent that reaches ax otherwise.
    On loopback, only this user and root may call, unless `any_user` is set.
    """

    async def until_signalled() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        signals = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
        for number in signals:
            loop.add_signal_handler(number, stop.set)
        async with serving(agent, port=port, host=host, server=server, any_user=any_user) as bound:
            print(f"Serving on {host}:{bound}", file=sys.stderr, flush=True)
            await stop.wait()
            # A second signal does not wait for steps.
            for number in signals:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)

    asyncio.run(until_signalled())


@contextlib.asynccontextmanager
async def serving(
    agent: Agent | Mapping[str, Agent],
    *,
    port: int = 50051,
    host: str = "127.0.0.1",
    server: str | None = None,
    any_user: bool = False,
) -> AsyncIterator[int]:
    """`serve` for the length of a block, on a running event loop. It gives the port, which helps with `port=0`."""
    service, listener = _Service(agent, server), grpc.aio.server(options=_OPTIONS)
    frame = _proto.AgentMessage
    methods: dict[str, Any] = {
        "Connect": grpc.stream_unary_rpc_method_handler(service.connect, frame.FromString, frame.SerializeToString),
        "HealthCheck": grpc.unary_unary_rpc_method_handler(_healthy),
    }
    listener.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("ax.AgentService", methods)])
    try:
        bound = listener.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError:
        raise Error(f"cannot listen on {host}:{port}; is another agent using that port?") from None
    # A sandbox's loopback is its own, and only ax connects to it.
    if _loopback.is_loopback(host) and not any_user and sys.platform == "linux" and "AX_METADATA_URL" not in os.environ:
        service.admits = lambda peer: _loopback.is_own_user(peer, host, bound)
    await listener.start()
    try:
        yield bound
    finally:
        for call in service.calls:
            call.journal.draining = True
        await listener.stop(_DRAIN_SECONDS)
        await service.close()


async def _healthy(*_: object) -> bytes:
    """An encoded HealthCheckResponse{healthy: true}."""
    return b"\x08\x01"


class _Service:
    def __init__(self, agent: Agent | Mapping[str, Agent], server: str | None) -> None:
        for each in agent.values() if isinstance(agent, Mapping) else [agent]:
            if not callable(each):
                raise TypeError(
                    f"an agent is a function of a context, not {type(each).__name__}; see ax.adk and ax.langgraph"
                )
        self.calls: set[AsyncCall | Call] = set()
        self.admits: Callable[[str], bool] = lambda _: True
        self._agent, self._server = agent, server
        self._connections: tuple[AsyncConnection, Connection] | None = None
        self._address = ""

    async def connect(self, frames: AsyncIterator[Any], rpc: grpc.aio.ServicerContext[Any, Any]) -> Any:
        if not self.admits(rpc.peer()):
            why = "this agent serves only the user who started it; pass any_user=True to serve to admit the others"
            await rpc.abort(grpc.StatusCode.PERMISSION_DENIED, why)
        frame = await anext(aiter(frames), _proto.AgentMessage())
        metadata = {key: str(value) for key, value in rpc.invocation_metadata() or ()}
        token, address = metadata.get("ax-token"), self._server or metadata.get("ax-server")
        agent = self._agent.get(frame.start.agent_id) if isinstance(self._agent, Mapping) else self._agent
        if agent is None:
            await rpc.abort(grpc.StatusCode.NOT_FOUND, f"this program serves no agent {frame.start.agent_id!r}")
        if not token or not address:
            why = "the call has no ax-token or no ax-server: call this agent through ax, or pass server= to serve"
            await rpc.abort(grpc.StatusCode.FAILED_PRECONDITION, why)

        if self._connections is None or address != self._address:
            # Whoever calls chooses the address, so it must not be shown this program's own token or certificate.
            server, self._address = Server(address, access=Access(anonymous=True)), address
            self._connections = AsyncConnection(server), Connection(server)
        is_async = inspect.iscoroutinefunction(agent) or inspect.iscoroutinefunction(type(agent).__call__)
        call = AsyncCall(self._connections[0], token, agent) if is_async else Call(self._connections[1], token, agent)
        self.calls.add(call)
        try:
            await (call.run(frame.start) if isinstance(call, AsyncCall) else _on_a_thread(call, frame.start))
        except Suspended as why:
            # Unless it was told to wait, the agent has not finished. UNAVAILABLE has ax call it again.
            if not call.journal.waiting:
                await rpc.abort(grpc.StatusCode.UNAVAILABLE, str(why) or "the agent was interrupted")
        except Error as error:
            await rpc.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        finally:
            self.calls.discard(call)
            call.journal.close()
        return _proto.AgentMessage(conversation_id=frame.conversation_id, exec_id=frame.exec_id, end={})

    async def close(self) -> None:
        if self._connections:
            await self._connections[0].close()
            self._connections[1].close()


def _on_a_thread(call: Call, start: Any) -> Awaitable[None]:
    """A pool would deadlock agents that wait for one another, and would keep the process from exiting."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            call.run(start)
            done.set_result(None)
        except SystemExit as error:
            done.set_exception(Error(f"the agent called sys.exit({error.code!r})"))
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(done)
