# Written by sdk/python/generate.py from _async/sandbox.py. Do not edit.
"""The handle of a Sandbox: its commands, its files, its history and its life."""

import hashlib
import json
import os
from collections.abc import Generator, Iterator, Iterable
from contextlib import closing, contextmanager, closing, suppress
from typing import Any, Self, Unpack

from .. import _proto
from ..commands import CommandOptions, CommandResult, Losses, exec_request, new_id
from ..errors import Conflict, Error, Invalid, NotFound
from ..files import Content, FileChange, FileInfo, Spool, copy_requests, file_requests
from ..options import Command, Duration, Path, span
from ..results import Status
from . import io
from .connection import Connection
from .process import Process, Listener
from .runs import Run

_Edit = _proto.EditFilesRequest
_DOWNLOAD_TRIES = 3
_RESULT_WAIT = 10


class Sandbox(Run):
    """A run that waits for commands. Each command and each change to its files is an event of its log.

    A path is absolute, or starts with `~` for the home folder, or is relative to where commands start. A method that
    changes files returns the `seq` that has them, once they are durable. `at` reads the files as they were at a `seq`.
    With `user`, a method has that user's rights and home folder, and what it makes is theirs.
    """

    KIND = "sandbox"

    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection, name)
        self._losses, self._owned = Losses(name), True

    @classmethod
    def _of(cls, connection: Connection, resource: _proto.Resource) -> Self:
        box = super()._of(connection, resource)
        box._losses = Losses(box.name, json.loads(resource.json)["status"].get("processesLostAt", 0))
        return box

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owned:
            self.delete()

    @property
    def processes_lost_at(self) -> int:
        """The `seq` of the latest loss of running processes that this handle has learnt of, or zero."""
        return self._losses.latest

    def exec(
        self,
        command: Command,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Runs a script, or a program with its arguments, and returns once it has ended and its files are durable.

        `on_stdout` and `on_stderr` get its output as it comes. A command that fails or times out raises only in
        `check()`. One that has no outcome raises NotStarted, Interrupted or Unsaved.
        """
        request, more_input = exec_request(self._ref, command, options)
        process = self._process(request.id)
        return process._collect(process._launch(request, more_input), on_stdout, on_stderr)

    def start(
        self, command: Command, *, open_stdin: bool = False, **options: Unpack[CommandOptions]
    ) -> Process:
        """Starts a command in the background. `open_stdin` keeps its input open for `send`."""
        request, more_input = exec_request(self._ref, command, options)
        request.background, request.open_input = True, request.open_input or open_stdin
        process = self._process(request.id)
        try:
            for _ in process._launch(request, more_input, open_stdin):
                pass
        except Invalid:
            # A command that could not be started is refused too. Its result in the log raises NotStarted.
            with suppress(Invalid, NotFound, TimeoutError):
                process.wait(_RESULT_WAIT)
            raise
        return process

    def processes(self) -> list[Process]:
        """The commands that are running, oldest first."""
        found = []
        for command in (self._connection.call("ListCommands", self._ref)).commands:
            found.append(self._process(command.id))
            found[-1]._describe(command)
        return found

    def attach(self, id: str) -> Process:
        """The command with this id, whoever started it and whether or not it has ended."""
        process = self._process(id)
        with closing(process._join(0)) as updates:
            next(updates)
        return process

    def read(self, path: Path, *, at: int = 0, user: str = "") -> bytes:
        """A file's contents, following links."""
        request, content = self._path(path, at, user), bytearray()
        with closing(self._connection.stream("ReadFile", lambda: request)) as pieces:
            for piece in pieces:
                if piece is None:
                    content.clear()
                else:
                    content += piece.data
        self._guard_ignore_rules([os.fspath(path)])
        return bytes(content)

    def read_stream(self, path: Path, *, at: int = 0, user: str = "") -> Iterator[bytes]:
        """A file's contents in pieces, for one that should not be in memory all at once."""
        request = self._path(path, at, user)
        self._guard_ignore_rules([os.fspath(path)])
        # After a break the file is read again from its start, and must begin with what the caller already has.
        given, size, again, repeated = hashlib.sha256(), 0, hashlib.sha256(), 0
        with closing(self._connection.stream("ReadFile", lambda: request)) as pieces:
            for piece in pieces:
                if piece is None:
                    again, repeated = hashlib.sha256(), size
                    continue
                old, new = piece.data[:repeated], piece.data[repeated:]
                again.update(old)
                repeated -= len(old)
                if old and not repeated and again.digest() != given.digest():
                    break
                if new:
                    given.update(new)
                    size += len(new)
                    yield new
            else:
                if not repeated:
                    return
        raise Conflict(f"{os.fspath(path)} changed while the connection was broken; read it again")

    def write(self, path: Path, content: Content, *, mode: int = 0, user: str = "") -> int:
        """Replaces a file with a text, bytes or what an open file holds, and makes the folders that are missing.

        Without `mode`, a file that exists keeps its own, and a new one gets 0o644.
        """
        opening = _proto.WriteFileRequest.Open(run=self._ref, id=new_id(), path=os.fsencode(path), mode=mode, user=user)
        return self._done(self._send("WriteFile", file_requests(opening, content)))

    def stat(self, path: Path, *, at: int = 0, user: str = "") -> FileInfo:
        """Describes a path, without following a link at its end."""
        return (self._stat(path, at, user, False))[0]

    def listdir(self, path: Path = ".", *, at: int = 0, user: str = "") -> list[FileInfo]:
        """Describes the entries of a folder, sorted by name."""
        return self._stat(path, at, user, True)

    def mkdir(self, path: Path, *, user: str = "") -> int:
        """Makes a folder and those above it, unless they exist."""
        return self._edit(path, user=user, make_folder=_Edit.MakeFolder())

    def move(self, path: Path, to: Path, *, user: str = "") -> int:
        """Renames a file or a folder, and replaces what is at `to`."""
        return self._edit(path, user=user, move_to=os.fsencode(to))

    def remove(self, path: Path, *, recursive: bool = False, user: str = "") -> int:
        return self._edit(path, user=user, remove=_Edit.Remove(recursive=recursive))

    def upload(self, source: Path, path: Path = ".", *, user: str = "") -> int:
        """Copies all that a local folder holds into the folder `path`, or a local file as `cp` would."""
        name = b"." if os.path.isdir(source) else os.fsencode(os.path.basename(source))
        target = _proto.WriteFilesRequest.Target(
            run=self._ref, id=new_id(), path=os.fsencode(path), name=name, user=user
        )
        written: _proto.WriteFilesResponse = self._send("WriteFiles", copy_requests(target, source))
        return written.seq

    def download(self, path: Path, destination: Path, *, at: int = 0) -> None:
        """Copies all that the folder `path` holds into a local folder, or a file as `cp` would."""
        # The binary writes the files, because it knows how to keep a sandbox's links from leading out of the folder.
        for tries_left in reversed(range(_DOWNLOAD_TRIES)):
            source = f"{self.KIND}/{self.name}:{os.fspath(path)}"
            if (self.stat(path, at=at)).kind == "folder":
                os.makedirs(destination, exist_ok=True)
                source += "/."
            else:
                os.makedirs(os.path.dirname(os.path.abspath(destination)), exist_ok=True)
            flags = [f"--at={at}"] if at else []
            try:
                io.blocking(self._connection.server.run, "cp", source, os.path.abspath(destination), *flags)
                return
            except Error:
                if not tries_left:
                    raise

    @contextmanager
    def watch(
        self, path: Path = ".", *, timeout: float | None = None, user: str = ""
    ) -> Iterator[Iterator[FileChange]]:
        """Gives an iterator of what changes at or below a path, from the start of the `with` block on.

        The iterator raises TimeoutError once `timeout` seconds have passed since that start.
        """
        request = self._path(path, 0, user)
        with closing(self._connection.stream("WatchFiles", lambda: request, timeout)) as batches:
            while next(batches) is None:
                pass
            with closing(_changes(batches)) as changes:
                yield changes

    def rewind(self, to: int) -> int:
        """Ends all processes, and puts back the files of an earlier `seq`. The log keeps what came between."""
        if to < 1:
            raise Invalid(f"{to} is not a seq; the first event is 1")
        return self._done(
            self._connection.call("Rewind", _proto.RewindRequest(run=self._ref, id=new_id(), to=to))
        )

    def extend(self, ttl: Duration) -> Status:
        """Makes the Sandbox end after this time from now."""
        return Status._of(self._connection.call("Extend", _proto.ExtendRequest(run=self._ref, ttl=span(ttl))))

    def suspend(self) -> Status:
        """Gives up its host and keeps its files. The next call wakes it."""
        return Status._of(self._connection.call("Suspend", self._ref))

    def router_headers(self, port: int | str = "") -> dict[str, str]:
        """The headers that lead a request to the server on to a port of this Sandbox, or to its first listener."""
        headers = {"ate-target-actor": f"{self._ref.atespace}/{self.KIND}/{self.name}"}
        return headers | {"ax-target-port": str(port)} if port else headers

    def _process(self, id: str) -> Process:
        return Process(self._connection, self._ref, self._losses, id)

    def _path(self, path: Path, at: int, user: str) -> _proto.PathRequest:
        return _proto.PathRequest(run=self._ref, path=os.fsencode(path), at=at, user=user)

    def _done(self, done: _proto.Done) -> int:
        self._losses.note(done.processes_lost_at)
        return done.seq

    def _stat(self, path: Path, at: int, user: str, entries: bool) -> list[FileInfo]:
        request = _proto.StatRequest(run=self._ref, path=os.fsencode(path), at=at, list=entries, user=user)
        return [FileInfo._of(info) for info in (self._connection.call("Stat", request)).files]

    def _edit(self, path: Path, **edit: Any) -> int:
        request = _Edit(run=self._ref, id=new_id(), path=os.fsencode(path), **edit)
        return self._done(self._connection.call("EditFiles", request))

    def _send(self, method: str, requests: Iterable[Any]) -> Any:
        with closing(io.blocking(Spool, requests)) as spool:
            return self._connection.call(method, spool.requests)


def _changes(batches: Iterator[Any]) -> Generator[FileChange, None]:
    is_broken = False
    for batch in batches:
        if batch is None:
            is_broken = True
            continue
        # This is said once the watch stands again, so that a caller who then looks at the files misses nothing more.
        if is_broken:
            is_broken = False
            yield FileChange("missed", "")
        for change in batch.changes:
            yield FileChange(change.Kind.Name(change.kind).removeprefix("KIND_").lower(), os.fsdecode(change.path))
