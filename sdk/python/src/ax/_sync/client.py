# Written by sdk/python/generate.py from _async/client.py. Do not edit.
"""The client: Sandboxes, Tasks, conversations and durable programs on one server."""

import functools
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Callable, Iterable, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, Self, TypeVar, Unpack

from .. import _proto
from .._access import Access, Token
from .._server import Server
from ..batches import BatchOptions, Cases, batch_flags, cases_file
from ..builds import BuildOptions, BuiltImage, build_flags
from ..errors import Invalid, NotFound, StepFailed
from ..options import (
    Command,
    Path,
    RunOptions,
    SandboxOptions,
    StartTaskOptions,
    TaskOptions,
    check,
    consent_flags,
    spec_json,
)
from ..results import Snapshot, Status, TaskResult
from . import io
from .batch import Batch
from .build import build
from .connection import Connection, described
from .context import Context
from .journal import Journal
from .runs import Conversation, Run, Task
from .sandbox import Sandbox

Key = TypeVar("Key")
SomeRun = TypeVar("SomeRun", bound=Run)

_BATCH_LABEL = "batch"


class Client:
    """Talks to `server` or `AX_SERVER`. With neither, it uses the local server, and starts it if none runs.

    `token` is a token, or a function that is asked for one before each call. It and the files of TLS default to
    `AX_TOKEN`, `AX_CA_FILE`, `AX_CERT_FILE` and `AX_KEY_FILE`.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        config: Path | None = None,
        atespace: str = "default",
        token: Token | None = None,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
    ) -> None:
        self._connection = Connection(
            Server(server, config, atespace, Access(token, ca_file, cert_file, key_file))
        )
        self._atespace = atespace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. Runs go on."""
        self._connection.close()

    @io.enterable
    def sandbox(self, *, name: str = "", key: str = "", **options: Unpack[SandboxOptions]) -> Sandbox:
        """Creates a Sandbox, and returns it once it can run commands. A `with` block deletes it at its end.

        With the `key` of an earlier call, it returns the Sandbox that that one made.
        """
        with self._connection.sent(options, SandboxOptions) as sent:
            request = self._creation(name, key, described(sent))
            if credentials := self._connection.credentials(options.get("model", "")):
                request.credentials.CopyFrom(credentials)
            return Sandbox._of(self._connection, self._connection.call("Create", request))

    @io.enterable
    def get_sandbox(self, name: str) -> Sandbox:
        """The Sandbox of that name, which any client may have created. A `with` block does not delete it."""
        ref = _proto.Ref(atespace=self._atespace, kind=Sandbox.KIND, name=name)
        box = Sandbox._of(self._connection, self._connection.call("Get", ref))
        box._owned = False
        return box

    def start(
        self, command: Command, *, name: str = "", key: str = "", **options: Unpack[StartTaskOptions]
    ) -> Task:
        """Creates a Task. With the `key` of an earlier call, it returns the Task that that one made."""
        with self._connection.sent(options, StartTaskOptions) as sent:
            request = self._creation(name, key, described(sent, command))
            return Task._of(self._connection, self._connection.call("CreateTask", request))

    def run(
        self, command: Command, *, name: str = "", key: str = "", **options: Unpack[TaskOptions]
    ) -> TaskResult:
        """`start`, then `wait`. It takes no `schedule`, because a scheduled Task has no end to wait for."""
        check(options, TaskOptions)
        task = self.start(command, name=name, key=key, **options)
        return task.wait()

    def batch(
        self, command: Command, cases: Cases, *, name: str = "", **options: Unpack[BatchOptions]
    ) -> Batch:
        """Starts a batch, as `ax run --each` does. Under the same `name` again, it does what has no result yet."""
        flags = batch_flags(command, name, options)
        with tempfile.TemporaryDirectory(prefix="ax-") as folder:
            file = io.blocking(cases_file, cases, folder)
            printed = io.blocking(self._connection.server.run, "run", "-d", f"--each={file}", *flags)
        return self.get_batch(printed.decode().strip())

    def get_batch(self, name: str) -> Batch:
        """A handle of a batch, which any client may have started."""
        return Batch(self._connection, name)

    def fan_out(
        self, commands: Mapping[Key, Command], *, batch: str = "", **options: Unpack[TaskOptions]
    ) -> Iterator[tuple[Key, TaskResult]]:
        """Runs a Task for each command, and yields its key and result as soon as it has one.

        The Tasks get the label `batch`. A later call with the same `batch` reuses each Task whose key, command,
        options and files are the same, so a program that was cut off can simply be run again.
        """
        batch = batch or uuid.uuid4().hex[:12]
        options["labels"] = {**options.get("labels", {}), _BATCH_LABEL: batch}
        keys: dict[Task, Key] = {}
        with self._connection.sent(options, TaskOptions) as sent:
            specs = {key: spec_json(sent, command) for key, command in commands.items()}
            for key, command in commands.items():
                identity = hashlib.sha256(repr((batch, key, specs[key], sent["dir"].id)).encode()).hexdigest()
                keys[self.start(command, name="", key=identity, **sent)] = key
        for task in self.as_completed(keys, selector=f"{_BATCH_LABEL}={batch}"):
            yield keys[task], task.wait()

    def as_completed(
        self, runs: Iterable[SomeRun], *, selector: str = "", timeout: float | None = None
    ) -> Iterator[SomeRun]:
        """Yields each run once it has ended or waits for somebody to act, all on one stream.

        A `selector` that matches them all spares the server from listing the rest of the atespace.
        """
        waiting = {run.name: run for run in runs}
        if not waiting:
            return
        kind, *others = {run.KIND for run in waiting.values()}
        if others:
            raise Invalid("as_completed takes runs of one kind")
        request = _proto.ListRequest(atespace=self._atespace, kind=kind, selector=selector)
        unseen = set(waiting)
        with closing(self._connection.stream("Watch", lambda: request, timeout)) as changes:
            for change in changes:
                if change is None:
                    unseen = set(waiting)
                elif change.action == change.ACTION_SYNCED:
                    if unseen:
                        raise NotFound(f"{kind}/{min(unseen)} does not exist, or does not match the selector")
                elif (status := Status._of(change.resource)).name in waiting:
                    unseen.discard(status.name)
                    if change.action == change.ACTION_DELETED:
                        raise NotFound(f"{kind}/{status.name} was deleted")
                    if status.settled:
                        yield waiting.pop(status.name)
                if not waiting:
                    return

    def apply(self, *manifests: Mapping[str, Any] | Path, dry_run: bool = False) -> list[str]:
        """Applies manifests, given as dicts, files or folders: all or none. Returns what `ax apply` says of each."""
        documents = [
            json.dumps(dict(manifest), ensure_ascii=False) for manifest in manifests if isinstance(manifest, Mapping)
        ]
        paths = [os.path.abspath(manifest) for manifest in manifests if not isinstance(manifest, Mapping)]
        arguments = [word for path in paths + ["-"] * bool(documents) for word in ("-f", path)]
        arguments += ["--dry-run"] * dry_run
        run = functools.partial(self._connection.server.run, stdin="\n---\n".join(documents).encode())
        output = io.blocking(run, "apply", *arguments)
        return output.decode().splitlines()

    def build(
        self,
        context: Path,
        *,
        tag: str,
        on_progress: Callable[[str], object] | None = None,
        **options: Unpack[BuildOptions],
    ) -> BuiltImage:
        """Builds the folder's Dockerfile as `ax build` does, or raises BuildFailed. `on_progress` gets each line."""
        return build(self._connection.server, build_flags(context, tag, options), on_progress)

    def task(self, name: str) -> Task:
        return Task(self._connection, name)

    def conversation(self, name: str = "", **sandbox: Unpack[RunOptions]) -> Conversation:
        """The conversation of that name, or a new one. Only one that does not exist yet takes `sandbox`."""
        return Conversation(self._connection, name or str(uuid.uuid4()), sandbox)

    def tasks(self, selector: str = "") -> list[Status]:
        """Oldest first. `selector` is as in `ax get -l`."""
        return [Status._of(found) for found in self._list(Task.KIND, selector)]

    def conversations(self, selector: str = "") -> list[Status]:
        return [Status._of(found) for found in self._list(Conversation.KIND, selector)]

    def sandboxes(self, selector: str = "") -> list[Status]:
        return [Status._of(found) for found in self._list(Sandbox.KIND, selector)]

    def snapshots(self, selector: str = "") -> list[str]:
        """The names of the snapshots that `save` has kept."""
        return [json.loads(found.json)["metadata"]["name"] for found in self._list("snapshot", selector)]

    def delete_snapshot(self, name: str) -> None:
        """Removes a named snapshot, if it exists. Runs that started from it keep their files."""
        with suppress(NotFound):
            self._connection.call("Delete", _proto.Ref(atespace=self._atespace, kind="snapshot", name=name))

    @contextmanager
    def upload(
        self, folder: Path, *, confirm_copy: bool = False, send_withheld: bool = False
    ) -> Iterator[Snapshot]:
        """Sends a folder once, for several runs that are created within the block. The options are `ax run`'s."""
        flags = consent_flags({"confirm_copy": confirm_copy, "send_withheld": send_withheld})
        with self._connection.upload(folder, *flags) as snapshot:
            yield snapshot

    @contextmanager
    def durable(self, name: str, *, key: str = "", **sandbox: Unpack[RunOptions]) -> Iterator[Context]:
        """Makes the block a turn of the conversation `name`, which gets `sandbox` if it is new.

        If the program dies, or leaves by anything but a StepFailed, the turn stays open and the next run replays it.
        Once it has ended the next run starts afresh, unless it has the same `key`.
        """
        with self._connection.sent(sandbox, RunOptions) as sent:
            new = _proto.NewConversation(**described(sent))
            opening = _proto.StepRequest.Open(
                atespace=self._atespace, conversation=name or str(uuid.uuid4()), idempotency_key=key, create=new
            )
            journal = Journal(self._connection, opening)
            opened = journal.open()
        try:
            yield Context(journal, opened.conversation)
        except StepFailed as failure:
            journal.finish(str(failure))
            raise
        else:
            journal.finish()
        finally:
            journal.close()

    def _creation(self, name: str, key: str, fields: Mapping[str, Any]) -> _proto.CreateTaskRequest:
        key = key or str(uuid.uuid4())
        return _proto.CreateTaskRequest(atespace=self._atespace, name=name, idempotency_key=key, **fields)

    def _list(self, kind: str, selector: str) -> list[_proto.Resource]:
        request = _proto.ListRequest(atespace=self._atespace, kind=kind, selector=selector, page_size=1000)
        found: list[_proto.Resource] = []
        while True:
            page = self._connection.call("List", request)
            found += page.items
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token
