"""A checkpointer for one thread, whose storage is the conversation's log."""

import asyncio
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from itertools import takewhile
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Interrupt

from .._stateful import Records
from ..results import Decision
from ._transcript import Transcript

T = TypeVar("T")
Packed = str | list[str]
"""A serialised value, or a list of them."""
Task = tuple[str, str, str]
"""A namespace, a checkpoint and a task's id."""


class LogSaver(BaseCheckpointSaver[int]):
    """Its state is a fold over the records. They name no thread, so a fork of the conversation has them as its own."""

    def __init__(self, records: Records, transcript: Transcript, serde: SerializerProtocol | None) -> None:
        super().__init__(serde=serde)
        self.decisions: dict[str, Decision] = {}
        """By the id of an interrupt, or of the checkpoint at a breakpoint."""
        self._records, self._transcript, self._loop = records, transcript, asyncio.get_running_loop()
        self._checkpoints: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        self._values: dict[tuple[str, str, Any], Packed] = {}
        self._writes: dict[tuple[str, str], dict[tuple[str, str, int], tuple[str, Packed]]] = defaultdict(dict)
        self._lists: dict[str, list[str]] = {}
        self._raised_by: dict[str, Task] = {}
        self._interrupted: dict[Task, list[Interrupt]] = {}
        for record in records.earlier:
            self._apply(record)
        # New input abandons what an earlier turn was asking.
        self._interrupted.clear()
        for record in records.this_turn:
            self._apply(record)

    def interrupts(self) -> list[Interrupt]:
        """Those whose nodes have written nothing since.

        The graph's own state will not do. After a crash it may still list one that a subgraph has got past, and
        LangGraph would give the answer to that one to the node's next.
        """
        return [interrupt for raised in self._interrupted.values() for interrupt in raised]

    async def decided(self, id: str, decision: Decision) -> None:
        record = {"decided": id, "approved": decision.approved, "comment": decision.comment}
        self._apply(record)
        await self._records.save(record)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        namespace, id = _place(config)
        checkpoints = self._checkpoints[namespace]
        record = checkpoints.get(id) if id else next(reversed(checkpoints.values()), None)
        if record is None:
            return None
        checkpoint = self._load(record["checkpoint"])
        checkpoint["channel_values"] = {
            channel: self._load(packed)
            for channel, version in checkpoint["channel_versions"].items()
            if (packed := self._values.get((namespace, channel, version))) is not None
        }
        writes = sorted(self._writes[namespace, record["id"]].items())
        return CheckpointTuple(
            config=_config(config, record["id"]),
            checkpoint=checkpoint,
            metadata=self._load(record["metadata"]),
            parent_config=_config(config, record["parent"]) if record["parent"] else None,
            pending_writes=[(task, channel, self._load(packed)) for (_, task, _), (channel, packed) in writes],
        )

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        (namespace, parent), values = _place(config), checkpoint["channel_values"]
        changed = {name: version for name, version in new_versions.items() if name in values}
        record = {
            "checkpoint": self._dump({**checkpoint, "channel_values": {}}),
            "namespace": namespace,
            "id": checkpoint["id"],
            "parent": parent,
            "metadata": self._dump(get_checkpoint_metadata(config, metadata)),
            "values": [[name, version, self._pack(name, values[name])] for name, version in changed.items()],
        }
        record["shown"], shown = self._transcript.take(None if namespace else values)
        self._apply(record)
        await self._records.save(record, shown)
        return _config(config, checkpoint["id"])

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        namespace, id = _place(config)
        packed = [[channel, self._pack(channel, value)] for channel, value in writes]
        record = {"writes": packed, "namespace": namespace, "id": id, "task": task_id, "path": task_path}
        self._apply(record)
        await self._records.save(record)

    # A node that is a plain function runs on a thread, and its subgraphs call these.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._on_loop(self.aget_tuple(config))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._on_loop(self.aput(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._on_loop(self.aput_writes(config, writes, task_id, task_path))

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            blocks_loop = asyncio.get_running_loop() is self._loop
        except RuntimeError:
            blocks_loop = False
        if blocks_loop:
            work.close()
            raise RuntimeError("an async node must run a subgraph with `await subgraph.ainvoke(...)`")
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _apply(self, record: dict[str, Any]) -> None:
        if "decided" in record:
            self.decisions[record["decided"]] = Decision(record["approved"], record["comment"])
        if "checkpoint" in record:
            self._checkpoints[record["namespace"]][record["id"]] = record
            for channel, version, saved in record["values"]:
                packed = self._values[record["namespace"], channel, version] = self._expand(channel, saved)
                if isinstance(packed, list):
                    self._lists[channel] = packed
        if "writes" in record:
            self._apply_writes((record["namespace"], record["id"], record["task"]), record["path"], record["writes"])

    def _apply_writes(self, task: Task, path: str, saved: list[tuple[str, Any]]) -> None:
        writes = self._writes[task[:2]]
        self._interrupted.pop(task, None)
        for index, (channel, value) in enumerate(saved):
            key, packed = (path, task[2], WRITES_IDX_MAP.get(channel, index)), self._expand(channel, value)
            if channel in WRITES_IDX_MAP or key not in writes:
                writes[key] = (channel, packed)
            for interrupt in self._load(packed) if channel == INTERRUPT else ():
                # Each enclosing graph writes it again, after the node that raised it.
                if self._raised_by.setdefault(interrupt.id, task) == task:
                    self._interrupted.setdefault(task, []).append(interrupt)
                    self.decisions.pop(interrupt.id, None)

    def _pack(self, channel: str, value: Any) -> Any:
        """Of a list, only what differs from the channel's last is saved, so that the log grows with new messages."""
        if type(value) is not list:
            return self._dump(value)
        items = [self._dump(item) for item in value]
        pairs = zip(items, self._lists.get(channel, ()), strict=False)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return {"kept": kept, "added": items[kept:]}

    def _expand(self, channel: str, saved: Any) -> Packed:
        return saved if isinstance(saved, str) else [*self._lists.get(channel, [])[: saved["kept"]], *saved["added"]]

    def _dump(self, value: Any) -> str:
        kind, data = self.serde.dumps_typed(value)
        return f"{kind}:{b64encode(data).decode()}"

    def _load(self, packed: Packed) -> Any:
        if isinstance(packed, list):
            return [self._load(item) for item in packed]
        kind, _, data = packed.rpartition(":")
        return self.serde.loads_typed((kind, b64decode(data)))


def _place(config: RunnableConfig) -> tuple[str, str]:
    return config["configurable"].get("checkpoint_ns", ""), config["configurable"].get("checkpoint_id") or ""


def _config(config: RunnableConfig, id: str) -> RunnableConfig:
    thread = config["configurable"]["thread_id"]
    return {"configurable": {"thread_id": thread, "checkpoint_ns": _place(config)[0], "checkpoint_id": id}}
