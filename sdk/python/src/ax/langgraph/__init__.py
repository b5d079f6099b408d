"""Serves a LangGraph graph, with its checkpoints in the conversation's log and its interrupts as approvals."""

import json
from collections.abc import Callable
from typing import Any

try:
    from langchain_core.runnables import RunnableConfig
    from langgraph.checkpoint.base import BaseCheckpointSaver
    from langgraph.graph import StateGraph
    from langgraph.pregel import Pregel
    from langgraph.types import Command, StateSnapshot
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"ax.langgraph needs langgraph: install ax-sdk[langgraph] ({error})") from error

from .._async.context import AsyncContext
from .._stateful import Records, StatefulAgent, jsonable
from ..messages import Text
from ..results import Decision
from ._saver import LogSaver
from ._transcript import MESSAGES, Transcript, to_langchain

__all__ = ["GraphAgent", "serve"]

Graph = Pregel[Any, Any, Any, Any]


class GraphAgent(StatefulAgent):
    """A graph as an agent. Its checkpointer, if it has one, is replaced; its serializer and its store are kept.

    input:   makes the graph's input. By default a graph with `messages` gets the new messages, and any other gets
             the turn's text read as JSON.
    output:  makes the reply from the final state. By default a graph with `messages` shows them as they come, and
             any other replies with its state as JSON.
    resume:  makes what `interrupt(value)` returns, from `value` and the decision. By default it is True or False.
    config, context:  passed to each run of the graph. `thread_id` is the conversation's name.
    """

    def __init__(
        self,
        graph: Graph | StateGraph[Any, Any, Any, Any],
        *,
        input: Callable[[AsyncContext], Any] | None = None,
        output: Callable[[Any], str] | None = None,
        resume: Callable[[Any, Decision], Any] = lambda _, decision: decision.approved,
        config: RunnableConfig | None = None,
        context: Any = None,
    ) -> None:
        self._graph: Graph = graph.compile() if isinstance(graph, StateGraph) else graph
        for name, subgraph in self._graph.get_subgraphs(recurse=True):
            if getattr(subgraph, "interrupt_before_nodes", ()) or getattr(subgraph, "interrupt_after_nodes", ()):
                raise ValueError(f"subgraph {name!r} has interrupt_before or interrupt_after; call interrupt() there")
        self._input, self._output, self._resume = input, output, resume
        self._config: RunnableConfig = config or {}
        self._context, self._chats = context, MESSAGES in self._graph.channels

    async def __call__(self, ctx: AsyncContext) -> None:
        records, own = Records(ctx, "langgraph"), self._graph.checkpointer
        if any("done" in record for record in records.this_turn):
            return
        transcript = Transcript(records, enabled=self._output is None)
        saver = LogSaver(records, transcript, own.serde if isinstance(own, BaseCheckpointSaver) else None)
        graph = self._graph.copy({"checkpointer": saver})
        configurable = {**self._config.get("configurable", {}), "thread_id": ctx.conversation}
        config: RunnableConfig = {**self._config, "configurable": configurable}

        async def run(input: Any) -> None:
            await graph.ainvoke(input, config, context=self._context, durability="sync")

        if not any("checkpoint" in record for record in records.this_turn):
            await run(self._first_input(ctx, records))
        while True:
            state = await graph.aget_state(config)
            await transcript.catch_up(state.values)
            if asked := saver.interrupts():
                for interrupt in asked:
                    if interrupt.id not in saver.decisions:
                        await saver.decided(interrupt.id, await ctx.approve(_question(interrupt.value)))
                await run(Command(resume={it.id: self._resume(it.value, saver.decisions[it.id]) for it in asked}))
            elif state.tasks and await self._may_go_on(ctx, graph, saver, state):
                await run(None)
            else:
                break
        if self._output or not self._chats:
            values = state.values if state.values is not None else {}
            reply = self._output(values) if self._output else json.dumps(jsonable(values), ensure_ascii=False)
            await records.save({"done": True}, [] if state.tasks else [Text(reply)])

    def _first_input(self, ctx: AsyncContext, records: Records) -> Any:
        if self._input:
            return self._input(ctx)
        if self._chats:
            return {MESSAGES: to_langchain([*records.unseen, *ctx.inputs])}
        try:
            return json.loads(ctx.input)
        except ValueError:
            raise ValueError("the graph has no `messages`, so its input must be JSON; or pass input=") from None

    async def _may_go_on(self, ctx: AsyncContext, graph: Graph, saver: LogSaver, state: StateSnapshot) -> bool:
        """Asks at `interrupt_before` and `interrupt_after`, which a run that is resumed would pass without a word."""

        def stops(nodes: Any, at: StateSnapshot) -> bool:
            return any(task.name in nodes or nodes == "*" for task in at.tasks if not task.name.startswith("__"))

        stopped = stops(graph.interrupt_before_nodes, state)
        if graph.interrupt_after_nodes and state.parent_config and (state.metadata or {}).get("source") == "loop":
            stopped |= stops(graph.interrupt_after_nodes, await graph.aget_state(state.parent_config))
        if not stopped:
            return True
        if (id := state.config["configurable"]["checkpoint_id"]) not in saver.decisions:
            names = ", ".join(task.name for task in state.tasks)
            await saver.decided(id, await ctx.approve(f"Can I go on with {names}?"))
        return saver.decisions[id].approved


def serve(
    graph: Graph | StateGraph[Any, Any, Any, Any],
    *,
    port: int = 50051,
    host: str = "127.0.0.1",
    server: str | None = None,
    any_user: bool = False,
    **options: Any,
) -> None:
    """Serves `GraphAgent(graph, **options)` until SIGINT or SIGTERM."""
    GraphAgent(graph, **options).serve(port, host=host, server=server, any_user=any_user)


def _question(value: Any) -> str:
    return (
        value if isinstance(value, str) and value else json.dumps(jsonable(value), ensure_ascii=False, sort_keys=True)
    )
