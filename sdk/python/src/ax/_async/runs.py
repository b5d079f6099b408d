"""Handles of Tasks and conversations. Making one asks the server nothing."""

import json
import os
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any, ClassVar, Self, Unpack, overload

import grpc

from .. import _proto
from ..errors import Conflict, Error, Invalid, NotFound, Unavailable, translated
from ..messages import Input, Message, to_request
from ..options import Command, ForkOptions, RunOptions, check, words
from ..results import Approval, Delta, Event, Output, Reply, Snapshot, Status, TaskResult
from . import io
from .connection import AsyncConnection, AsyncLink, described

_PIECE = 1 << 20
_Follow, _Item = _proto.FollowRequest, _proto.FileItem


class AsyncRun:
    """What Sandboxes, Tasks and conversations have in common."""

    KIND: ClassVar[str]

    def __init__(self, connection: AsyncConnection, name: str) -> None:
        self.name = name
        self._connection = connection
        self._ref = _proto.Ref(atespace=connection.server.atespace, kind=self.KIND, name=name)

    @classmethod
    def _of(cls, connection: AsyncConnection, resource: _proto.Resource) -> Self:
        """A handle of this very run, and not of a later one with the same name."""
        metadata = json.loads(resource.json)["metadata"]
        run = cls(connection, metadata["name"])
        run._ref.uid = metadata["uid"]
        return run

    def __repr__(self) -> str:
        return f"<{self.KIND}/{self.name}>"

    async def status(self) -> Status:
        return Status._of(await self._connection.call("Get", self._ref))

    async def events(self, after: int = 0, *, follow: bool = False) -> AsyncIterator[Event]:
        """Each event after `after`, once and in order. `follow` goes on until a Task ends."""
        async with aclosing(self._follow(after, _Follow.UNTIL_ENDED if follow else _Follow.UNTIL_NOW)) as updates:
            async for update in updates:
                if isinstance(update, Event):
                    yield update

    async def stream(self, after: int | None = None) -> AsyncIterator[Event | Delta]:
        """Events and live tokens, until the run or its turn has ended or waits for somebody to act.

        It begins with the turn that this handle last started, or else with the log.
        """
        start = self._start() if after is None else after
        async with aclosing(self._follow(start, _Follow.UNTIL_SETTLED, deltas=True)) as updates:
            async for update in updates:
                if not isinstance(update, Status):
                    yield update

    async def cancel(self) -> Status:
        """Returns once the Task or the turn has stopped."""
        return Status._of(await self._connection.call("Cancel", self._ref))

    async def resume(self) -> Status:
        request = _proto.ResumeRequest(run=self._ref, credentials=self._connection.server.credentials())
        return Status._of(await self._connection.call("Resume", request))

    async def delete(self) -> None:
        """Removes the run with its log and files, if it exists."""
        try:
            await self._connection.call("Delete", self._ref)
        except NotFound:
            return

    async def approve(self, approval: Approval | None = None, *, comment: str = "") -> Status:
        """Grants `approval`, or whatever the run waits for now."""
        return await self._decide(approval, True, comment)

    async def deny(self, approval: Approval | None = None, *, comment: str = "") -> Status:
        """Refuses `approval`, or whatever the run waits for now. The agent is told the comment."""
        return await self._decide(approval, False, comment)

    async def read(self, path: str, *, at: int = 0) -> bytes:
        """A file as it is now, or as it was after the event `at`."""
        files = await self.read_tree(path, at=at)
        if "" not in files:
            raise Invalid(f"{path} in {self.KIND}/{self.name} is not a regular file; read a folder with read_tree")
        return files[""]

    async def read_tree(self, path: str = ".", *, at: int = 0) -> dict[str, bytes]:
        """The regular files below a folder, by their paths within it."""
        request = _proto.ReadFilesRequest(run=self._ref, path=os.fsencode(path), at=at)
        files: dict[str, bytearray] = {}
        async for item in self._connection.stream("ReadFiles", lambda: request):
            if item is None:
                files.clear()
            elif item.kind == _Item.KIND_FILE:
                content = files[os.fsdecode(item.path)] = bytearray(item.position)
            elif item.kind == _Item.KIND_DATA:
                content[item.position : item.position + len(item.data)] = item.data
        await self._guard_ignore_rules([path, *files])
        return {name: bytes(content) for name, content in files.items()}

    async def write(self, path: str, content: str | bytes, *, mode: int = 0o644) -> int:
        """Writes a file into a conversation or a running Task, and returns a `seq` with it. Its folder must exist."""
        data, request = content.encode() if isinstance(content, str) else content, _proto.WriteFilesRequest
        items = [_Item(kind=_Item.KIND_FILE, mode=mode, position=len(data), mtime_ns=time.time_ns())]
        for start in range(0, len(data), _PIECE):
            items.append(_Item(kind=_Item.KIND_DATA, position=start, data=data[start : start + _PIECE]))
        target = request(target=request.Target(run=self._ref, path=os.fsencode(path)))
        requests = [target, *(request(item=item) for item in items)]
        written: _proto.WriteFilesResponse = await self._connection.call("WriteFiles", lambda: requests)
        return written.seq

    async def snapshot(self) -> Snapshot | None:
        """Saves /workspace as it is now, so that another run can start from it."""
        saved = await self._connection.call("Snapshot", _proto.SnapshotRequest(run=self._ref))
        return Snapshot(saved.files["/workspace"]) if "/workspace" in saved.files else None

    async def diff(self, to: "AsyncRun | None" = None) -> bytes:
        """What the run changed in its workspace, or the way from its files to those of `to`, for `git apply`."""
        request = _proto.DiffRequest(run=(to or self)._ref)
        if to is not None:
            getattr(request, "from").CopyFrom(self._ref)
        patch, paths = bytearray(), []
        async with aclosing(self._connection.stream("Diff", lambda: request)) as pieces:
            async for piece in pieces:
                if piece is None:
                    patch.clear()
                elif piece.too_large:
                    raise Invalid(f"{os.fsdecode(piece.change.path)} is over 64 MiB, too large for a patch; read it")
                else:
                    patch += piece.patch
                    paths.append(os.fsdecode(piece.change.path))
        await self._guard_ignore_rules(paths)
        return bytes(patch)

    async def trajectories(self) -> list[dict[str, Any]]:
        """What `ax export --format atif` writes: this run's trajectory or, for a batch, that of each attempt."""
        run = f"{self.KIND}/{self.name}"
        lines = await io.blocking(self._connection.server.run, "export", "--format=atif", run)
        return [json.loads(line) for line in lines.splitlines()]

    async def _guard_ignore_rules(self, paths: Iterable[str]) -> None:
        """An agent's ignore file that the program puts into a folder must not widen what that sends."""
        if any(os.path.basename(path).lower() in (".gitignore", ".axignore", "exclude") for path in paths):
            # Without the binary no folder was sent from here.
            with suppress(Unavailable):
                await io.blocking(self._connection.server.run, "guard-rules")

    async def save(self, name: str, *, at: int = 0, labels: Mapping[str, str] | None = None) -> None:
        """Keeps the files and the image under a name, which outlives the run. `snapshot=name` starts a run from it."""
        request = _proto.NameSnapshotRequest(run=self._ref, at=at, name=name, labels=labels)
        await self._connection.call("NameSnapshot", request)

    @overload
    async def fork(self, at: int = 0, *, count: None = None, **options: Unpack[ForkOptions]) -> Self: ...

    @overload
    async def fork(self, at: int = 0, *, count: int, **options: Unpack[ForkOptions]) -> list[Self]: ...

    async def fork(self, at: int = 0, *, count: int | None = None, **options: Unpack[ForkOptions]) -> Self | list[Self]:
        """A new run with this one's events and files up to the event `at`, or up to now. With `count`, a list of them.

        It draws on this run's budget, unless `budget` gives it its own. If one fork cannot be made, none is left.
        """
        check(options, ForkOptions)
        name, live, budget = options.get("name", ""), options.get("live", False), options.get("budget")
        if count is not None and count < 1:
            raise Invalid(f"count is {count}; ask for one fork or more")
        if live and at:
            raise Invalid("a live fork goes on from the processes as they are now; drop at or live")
        forks: list[Self] = []
        async with self._connection.copies(options.get("copy", ())) as copies:
            # Forks that are made together start from the same moment.
            if not at and count is not None and count > 1:
                at = (await self._connection.call("Snapshot", _proto.SnapshotRequest(run=self._ref, memory=live))).seq
            request = _proto.ForkRequest(
                source=self._ref,
                seq=at,
                live=live,
                agent=options.get("agent"),
                model=options.get("model"),
                env=options.get("env"),
                labels=options.get("labels"),
                credentials=await self._connection.credentials(options.get("model", "")),
                budget_json=json.dumps(dict(budget)) if budget else "",
                copies_json=json.dumps(copies) if copies else "",
            )
            try:
                for number in range(1, (count or 1) + 1):
                    request.name = f"{name}-{number}" if name and count else name
                    request.idempotency_key = str(uuid.uuid4())
                    forks.append(self._of(self._connection, await self._connection.call("Fork", request)))
            except Error as error:
                if not isinstance(error, Unavailable):
                    for fork in forks:
                        await fork.delete()
                raise
        return forks if count else forks[0]

    def _start(self) -> int:
        return 0

    async def _decide(self, approval: Approval | None, approved: bool, comment: str) -> Status:
        # With an id, a request that is repeated after a break cannot answer the next question.
        approval = approval or (await self.status()).approval
        if approval is None:
            raise Conflict(f"{self.KIND}/{self.name}: nothing waits for an approval")
        credentials = self._connection.server.credentials()
        request = _proto.DecideRequest(
            run=self._ref,
            id=approval.id,
            approved=approved,
            comment=comment,
            credentials=credentials,
            requested_at=approval._requested_at,
        )
        return Status._of((await self._connection.call("Decide", request)).run)

    async def _follow(
        self, after: int, until: "_proto.FollowRequest.Until", deltas: bool = False, timeout: float | None = None
    ) -> AsyncGenerator[Event | Delta | Status, None]:
        request = _Follow(run=self._ref, after=after, until=until, deltas=deltas)
        if not request.run.uid:
            request.run.uid = (await self.status()).document["metadata"]["uid"]
        async with aclosing(self._connection.stream("Follow", lambda: request, timeout)) as updates:
            async for update in updates:
                match update and update.WhichOneof("update"):
                    case "event":
                        logged, request.after = json.loads(update.event.json), update.event.seq
                        yield Event(update.event.seq, logged["type"], logged)
                    case "delta":
                        kind = _proto.Delta.Kind.Name(update.delta.kind).removeprefix("KIND_").lower()
                        yield Delta(kind, update.delta.data.decode(errors="replace"))
                    case "end":
                        yield Status._of(update.end)

    async def _settled(self, timeout: float | None) -> tuple[list[Event], Status]:
        events, status = [], None
        async for update in self._follow(self._start(), _Follow.UNTIL_SETTLED, timeout=timeout):
            if isinstance(update, Event):
                events.append(update)
            elif isinstance(update, Status):
                status = update
        if status is None:
            raise Error(f"{self.KIND}/{self.name}: the server ended the stream early")
        return events, status


class AsyncTask(AsyncRun):
    """A command in a sandbox."""

    KIND = "task"

    async def wait(self, timeout: float | None = None) -> TaskResult:
        """Returns once the Task has ended or waits for somebody to act. After a TimeoutError it goes on."""
        events, status = await self._settled(timeout)
        output = [event for event in events if event.type == "output"]
        stdout, stderr = (
            b"".join(event.data for event in output if event["stream"] == stream).decode(errors="replace")
            for stream in ("stdout", "stderr")
        )
        truncated = any(event.type == "output_dropped" and event["bytes"] for event in events)
        return TaskResult(status.exit_code, stdout, stderr, truncated, status, _workspace(events))

    async def suspend(self) -> Status:
        """Stops the command and keeps its files, until `resume`."""
        return Status._of(await self._connection.call("Suspend", self._ref))

    async def exec(self, command: Command) -> Output:
        """Runs a command beside that of a Task with `debug=True`, waking it, as `ax ssh` does. It is not logged."""
        request = _proto.ShellRequest(open=_proto.ShellRequest.Open(run=self._ref, command=words(command)))
        # This finds the server. The command itself must not be repeated.
        await self.status()
        stream, stdout, stderr = io.Duplex(await AsyncLink(self._connection).method("Shell")), bytearray(), bytearray()
        try:
            reply = await stream.exchange(request)
            while reply is not None and not reply.HasField("exit_code"):
                stdout += reply.stdout
                stderr += reply.stderr
                reply = await stream.read()
        except grpc.RpcError as error:
            raise translated(error) from None
        finally:
            stream.close()
        if reply is None:
            raise Unavailable(f"task/{self.name}: the command was cut off")
        return Output(reply.exit_code, stdout.decode(errors="replace"), stderr.decode(errors="replace"), False)


class AsyncConversation(AsyncRun):
    """Turns of an agent, and the sandbox in which its tools run. The first turn creates it."""

    KIND = "conversation"

    def __init__(self, connection: AsyncConnection, name: str, sandbox: RunOptions | None = None) -> None:
        super().__init__(connection, name)
        check(sandbox or {}, RunOptions)
        self._sandbox = sandbox
        self._turn = 1

    async def send(
        self,
        input: Input,
        *,
        agent: str = "",
        model: str = "",
        config: str | bytes = b"",
        approve_all: bool = False,
        key: str = "",
    ) -> int:
        """Starts a turn, and returns its first `seq`. With the `key` of an earlier turn it starts none."""
        request = _proto.StartTurnRequest(
            atespace=self._ref.atespace,
            conversation=self.name,
            inputs=to_request(input, "user"),
            agent=agent,
            agent_config=config.encode() if isinstance(config, str) else config,
            model=model,
            approve_all=approve_all,
            credentials=await self._connection.credentials(model),
            idempotency_key=key or str(uuid.uuid4()),
        )
        async with self._connection.sent(self._sandbox or {}, RunOptions) as sent:
            if self._sandbox:
                request.create.CopyFrom(_proto.NewConversation(**described(sent)))
            started: _proto.StartTurnResponse = await self._connection.call("StartTurn", request)
        self._sandbox, self._turn = None, started.seq
        self._ref.uid = json.loads(started.conversation.json)["metadata"]["uid"]
        return self._turn

    async def wait(self, timeout: float | None = None) -> Reply:
        """Returns the latest turn once it has ended or waits for somebody to act. After a TimeoutError it goes on."""
        events, status = await self._settled(timeout)
        messages: list[Message] = []
        for event in events:
            if event.type == "turn_started":
                messages.clear()
            messages += event.messages
        return Reply(messages, status)

    async def ask(
        self, input: Input, *, agent: str = "", model: str = "", config: str | bytes = b"", approve_all: bool = False
    ) -> Reply:
        """`send`, then `wait`."""
        await self.send(input, agent=agent, model=model, config=config, approve_all=approve_all)
        return await self.wait()

    def _start(self) -> int:
        return self._turn - 1


def _workspace(events: list[Event]) -> Snapshot | None:
    """The last /workspace that was saved, unless a later one could not be."""
    saves = [event.type for event in events if event.type == "snapshot_failed" or "files" in event.json]
    if saves[-1:] == ["snapshot_failed"]:
        return None
    ids = [id for event in events if (id := event.json.get("files", {}).get("/workspace"))]
    return Snapshot(ids[-1]) if ids else None
