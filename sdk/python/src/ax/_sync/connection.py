# Written by sdk/python/generate.py from _async/connection.py. Do not edit.
"""Calls of `ax.v1` that outlast a broken connection."""

import functools
import json
import subprocess
import time
from collections.abc import Generator, Iterator, Callable, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import grpc

from .. import _proto
from .._proxy import proxy_options
from .._server import CHANNEL_OPTIONS, PLAIN_OPTIONS, Server
from ..errors import NotFound, Unavailable, translated
from ..options import Command, Copies, Path, bindings, check, consent_flags, copy_flags, spec_json
from ..results import Snapshot
from . import io

_STOPPING = "the server is stopping"
_MOVED = "another server holds the run"
_LONGEST_OUTAGE = 60
_LONGEST_PAUSE = 2
# A connection that lasted this many seconds ended the outage before it.
_STEADY = 5


class Connection:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.reached = False
        self._channel: io.Channel | None = None
        self._connecting = io.Lock()

    def channel(self) -> io.Channel:
        with self._connecting:
            if self._channel is None:
                target = io.blocking(self.server.target)
                if target.startswith("https://"):
                    address, tls = target.removeprefix("https://"), self.server.access.tls()
                    self._channel = io.secure_channel(address, tls, [*CHANNEL_OPTIONS, *proxy_options(address)])
                else:
                    self._channel = io.insecure_channel(target, PLAIN_OPTIONS)
            return self._channel

    def give_up(self, channel: io.Channel | None) -> None:
        """Calls that fail together reconnect once. The channel closes when the last of them lets go of it."""
        if self._channel is channel:
            self._channel = None

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def call(self, name: str, request: Any) -> Any:
        """Makes a request that is safe to repeat. For a stream, `request` is a function that gives its messages."""
        link = Link(self)
        while True:
            try:
                reply = (link.method(name))(iter(request()) if callable(request) else request)
            except grpc.RpcError as error:
                link.recover(translated(error))
            else:
                self.reached = True
                return reply

    def stream(
        self, name: str, request: Callable[[], Any], timeout: float | None = None
    ) -> Generator[Any, None]:
        """Yields replies. After a break it yields None, and starts again with a new `request()`."""
        link = Link(self, timeout)
        while True:
            call = (link.method(name))(request(), timeout=link.time_left())
            try:
                for reply in call:
                    self.reached = True
                    yield reply
                return
            except grpc.RpcError as error:
                # ABORTED is for a reader that fell behind.
                failure, fell_behind = translated(error), error.code() == grpc.StatusCode.ABORTED
            finally:
                call.cancel()
                del call  # An error's traceback must not keep it: see `translated`.
            if not fell_behind:
                link.recover(failure)
            yield None

    def credentials(self, model: str) -> _proto.Credentials | None:
        """The server's credentials, with the variable that `model` names if it is a Model."""
        if model and "/" not in model and not self.server.address:
            with suppress(NotFound):
                found = self.call("Get", _proto.Ref(atespace=self.server.atespace, kind="model", name=model))
                self.server.lent |= {json.loads(found.json)["spec"].get("secretKey", {}).get("key", "")}
        return self.server.credentials()

    @contextmanager
    def upload(self, folder: Path | Snapshot | None, *flags: str) -> Iterator[Snapshot]:
        """Gives a snapshot, whose id is empty if there is no folder."""
        if folder is None or isinstance(folder, Snapshot):
            yield folder or Snapshot("")
            return
        snapshot, keeper = io.blocking(self.server.upload, folder, *flags)
        try:
            yield snapshot
        finally:
            _dismiss(keeper)

    @contextmanager
    def copies(self, copy: Copies, *flags: str) -> Iterator[list[Any]]:
        """Gives the `spec.copies` for the option `copy`."""
        if not copy:
            yield []
            return
        copies, keeper = io.blocking(self.server.upload_copies, *copy_flags(copy), *flags)
        try:
            yield copies
        finally:
            _dismiss(keeper)

    @contextmanager
    def sent(self, options: Mapping[str, Any], kind: type) -> Iterator[dict[str, Any]]:
        """Checks a new run's options against the TypedDict `kind`, and uploads the files that they name.

        It gives the same options with a Snapshot as `dir`, and with `copy` moved into `spec`. The server keeps those
        files until the block ends.
        """
        check(options, kind)
        # The run would wait for a Workspace that does not exist, but here the name is more likely a typo.
        for binding in bindings(options):
            self.call("Get", _proto.Ref(atespace=self.server.atespace, kind="workspace", name=binding["name"]))
        flags = consent_flags(options)
        with (
            self.upload(options.get("dir"), *flags) as snapshot,
            self.copies(options.get("copy", ()), *flags) as copies,
        ):
            spec = {**options.get("spec", {}), **({"copies": copies} if copies else {})}
            yield {**options, "dir": snapshot, "copy": (), "spec": spec}


def _dismiss(keeper: subprocess.Popen[bytes]) -> None:
    keeper.kill()
    io.blocking(keeper.communicate)


def described(options: Mapping[str, Any], command: Command | None = None) -> dict[str, Any]:
    """The fields that all requests for a new run have, from the options that `sent` gave."""
    snapshot, spec = options["dir"], spec_json(options, command)
    return {"labels": options.get("labels"), "spec_json": spec, "snapshot": snapshot.id, "folder": snapshot._folder}


class Link:
    """One request's or stream's use of the connection, through whatever breaks it."""

    def __init__(self, connection: Connection, timeout: float | None = None) -> None:
        self._connection = connection
        self._channel: io.Channel | None = None
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._since = self._last_try = float("-inf")
        self._pause = 0.0

    def time_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0.001)

    def method(self, name: str) -> Any:
        self._channel, method = self._connection.channel(), _proto.METHODS[name]
        shape = "_".join("stream" if many else "unary" for many in (method.client_streaming, method.server_streaming))
        request, reply = getattr(_proto, method.input_type.name), getattr(_proto, method.output_type.name)
        path = f"/{method.containing_service.full_name}/{name}"
        call = getattr(self._channel, shape)(path, request.SerializeToString, reply.FromString)
        access = self._connection.server.access
        token = io.blocking(access.current_token) if callable(access.token) else access.current_token()
        return functools.partial(call, metadata=(("authorization", f"Bearer {token}"),)) if token else call

    def recover(self, error: Exception) -> None:
        """Returns if what failed should be tried again on a new `method`, and otherwise raises."""
        if isinstance(error, TimeoutError) or self.time_left() == 0.001:
            raise TimeoutError("the timeout passed; the run goes on") from None
        if not isinstance(error, Unavailable):
            raise error from None
        self._connection.give_up(self._channel)
        address, now = self._connection.server.address, time.monotonic()
        if not address and str(error).startswith(_STOPPING):
            raise Unavailable(f"{_STOPPING}; unfinished runs go on when the next call starts it") from None
        self._connection.reached |= str(error).startswith(_MOVED)
        # A server that was never reached is more likely misspelt than restarting.
        if address and not self._connection.reached:
            raise Unavailable(f"cannot connect to {address}; is `ax serve` running there? {error}") from None
        if now - self._last_try > _STEADY:
            self._since, self._pause = now, 0.02
        if now - self._since > _LONGEST_OUTAGE:
            raise Unavailable(f"gave up on the server after a minute: {error}") from None
        io.sleep(min(self._pause, self.time_left() or self._pause))
        self._last_try, self._pause = time.monotonic(), min(self._pause * 2, _LONGEST_PAUSE)
