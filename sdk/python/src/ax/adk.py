"""Serves an agent of Google's Agent Development Kit, with its session in the conversation's log."""

import json
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import aclosing
from typing import Any

try:
    from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, SequentialAgent
    from google.adk.apps import App, ResumabilityConfig
    from google.adk.events import Event, EventActions
    from google.adk.models import BaseLlm
    from google.adk.plugins import BasePlugin
    from google.adk.runners import Runner
    from google.adk.sessions import InMemorySessionService, Session
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.tool_context import ToolContext
    from google.adk.workflow import BaseNode
    from google.genai import types
    from pydantic_core import to_jsonable_python
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"ax.adk needs google-adk 2: install ax-sdk[adk] ({error})") from error

from ._async.context import AsyncContext
from ._stateful import Records, StatefulAgent, jsonable
from .messages import Media, Message, Text, Thought, ToolCall, ToolResult

__all__ = ["ADKAgentWrapper"]

_CONFIRMATION = "adk_request_confirmation"
# ADK's own hint speaks to programs, and does not say what would run.
_STOCK_HINT = "Please approve or reject the tool call"
_HARMLESS_TOOLS = ("transfer_to_agent", "exit_loop")
_UNKNOWN = "Outcome unknown: this call was cut off, and may or may not have had its effect."
_USER = "user"
_OTHER = "another_agent"


class ADKAgentWrapper(StatefulAgent):
    """Wraps an ADK agent or App, or builds an LlmAgent from `agent_id`, `model`, `tools` and further `options`.

    A tool call that a crash cut off is made again if its name is in `idempotent_tools`. Otherwise the model is told
    that its outcome is unknown. `services` go to ADK's Runner: `artifact_service`, for instance.
    """

    def __init__(
        self,
        agent: BaseNode | App | None = None,
        *,
        agent_id: str = "",
        model: str | BaseLlm = "",
        tools: Sequence[Any] = (),
        idempotent_tools: Collection[str] = (),
        services: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if agent is None:
            if not agent_id or not model:
                raise TypeError("give an ADK agent, or an agent_id and a model to build one from")
            name = re.sub(r"\W|^(?=\d)", "_", agent_id)
            agent = LlmAgent(name=name, model=model, tools=list(tools), **options)
        elif model or tools or options:
            raise TypeError("model, tools and other options build a new agent; set them on the one that you wrap")
        app = agent if isinstance(agent, App) else App(name="ax", root_agent=agent)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*EXPERIMENTAL.*")
            self._app = app.model_copy(update={"resumability_config": ResumabilityConfig(is_resumable=True)})
        self._idempotent, self._services = {*idempotent_tools, *_HARMLESS_TOOLS}, services or {}

    async def __call__(self, ctx: AsyncContext) -> None:
        records = Records(ctx, "adk")
        sessions = _Sessions(records, self._app.root_agent)
        await sessions.restore(self._app.name, ctx.conversation)
        plugins = [_ToolJournal(records, self._idempotent), *self._app.plugins]
        runner = Runner(
            app=self._app.model_copy(update={"plugins": plugins}), session_service=sessions, **self._services
        )

        async def run(parts: list[types.Part], invocation: str | None = None) -> None:
            message = types.Content(role=_USER, parts=parts) if parts else None
            events = runner.run_async(
                user_id=_USER, session_id=ctx.conversation, new_message=message, invocation_id=invocation
            )
            async with aclosing(events):
                async for event in events:
                    if event.error_code and not event.content:
                        raise RuntimeError(f"{event.author}: {event.error_code}: {event.error_message}")
            await sessions.flush()

        if not sessions.this_turn:
            await run([part for message in ctx.inputs if (part := _part(message))])
        elif not sessions.questions() and not _has_answered(self._app.root_agent, sessions.this_turn):
            await run([], sessions.this_turn[-1].invocation_id)
        while questions := sessions.questions():
            await run([await _confirm(ctx, question) for question in questions])


class _Sessions(InMemorySessionService):
    """One session, each event of which is durable before the agent goes on."""

    def __init__(self, records: Records, root: BaseNode | None) -> None:
        super().__init__()
        self._records, self._root = records, root
        self._unsaved: list[Event] = []
        self.this_turn = [event for event in _events(records.this_turn) if event.invocation_id]

    async def restore(self, app: str, name: str) -> None:
        session = await self.create_session(app_name=app, user_id=_USER, session_id=name)
        if not self.this_turn:
            self._unsaved = [event for message in self._records.unseen if (event := _foreign(message))]
        for event in _events(self._records.earlier + self._records.this_turn) + self._unsaved:
            await super().append_event(session, event)

    async def append_event(self, session: Session, event: Event) -> Event:
        event = await super().append_event(session, event)
        if not event.partial:
            self.this_turn.append(event)
            self._unsaved.append(event)
            if not self._needs_the_next(event):
                await self.flush(event.branch)
        return event

    def _needs_the_next(self, event: Event) -> bool:
        """Whether ADK, resumed right after `event`, would run its author again. The next event follows at once."""
        if event.actions.end_of_agent and isinstance(self._root, BaseAgent):
            author = self._root.find_agent(event.author)
            return author is not None and isinstance(author.parent_agent, SequentialAgent | LoopAgent)
        return bool(event.finish_reason) and event.is_final_response()

    async def flush(self, branch: str | None = None) -> None:
        """Leaves the events of branches that run beside `branch`, which still wait for their own next."""
        events = [event for event in self._unsaved if not _are_parallel(event.branch, branch)]
        self._unsaved = [event for event in self._unsaved if _are_parallel(event.branch, branch)]
        own = [event for event in events if event.author not in (_USER, _OTHER)]
        if events:
            record = {"events": [event.model_dump_json(exclude_none=True, fallback=str) for event in events]}
            await self._records.save(record, [message for event in own for message in _shown(event)])

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        return [await self.append_event(session, event) for event in events]

    def questions(self) -> list[types.FunctionCall]:
        answered = {response.id for event in self.this_turn for response in event.get_function_responses()}
        calls = (call for event in self.this_turn for call in event.get_function_calls())
        return [call for call in calls if call.name == _CONFIRMATION and call.id not in answered]


class _ToolJournal(BasePlugin):
    """Logs each tool call's intent and result. ADK itself keeps results only once all calls of a reply are done."""

    def __init__(self, records: Records, idempotent: Collection[str]) -> None:
        super().__init__("ax")
        self._records, self._idempotent = records, idempotent
        self._logged = {record["tool"]: record for record in records.this_turn if "tool" in record}

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> dict[str, Any] | None:
        logged = self._logged.get(key := _key(tool_context))
        if logged and "result" in logged:
            for name, value in EventActions.model_validate_json(logged["actions"]):
                if name == "state_delta":
                    tool_context.state.update(value)
                else:
                    setattr(tool_context.actions, name, value)
            return logged["result"]  # type: ignore[no-any-return]
        only_asks = not tool_context.tool_confirmation and await tool.check_require_confirmation(
            tool_args, tool_context
        )
        if tool.name in self._idempotent or only_asks:
            return None
        if logged:
            return {"error": _UNKNOWN}
        await self._records.save({"tool": key})
        return None

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> None:
        if "result" not in self._logged.get(key := _key(tool_context), ()):
            if not isinstance(result, dict):
                result = {} if tool.is_long_running and not result else {"result": result}
            result = to_jsonable_python(result, bytes_mode="base64", serialize_unknown=True)
            actions = tool_context.actions.model_dump_json(exclude_none=True)
            await self._records.save({"tool": key, "result": result, "actions": actions})


def _has_answered(root: BaseNode | None, events: list[Event]) -> bool:
    """Whether the agents that chat with the user are done. Resumed, ADK would have the last of them answer again."""
    said = [event for event in events if event.content]
    if not isinstance(root, LlmAgent) or not said or not events[-1].actions.end_of_agent:
        return False
    agent = root.find_agent(said[-1].author)
    while isinstance(agent, LlmAgent) and agent is not root and agent.mode in (None, "chat"):
        agent = agent.parent_agent
    return agent is root and said[-1].is_final_response() and not said[-1].actions.transfer_to_agent


def _are_parallel(first: str | None, second: str | None) -> bool:
    return bool(first and second and any(a != b for a, b in zip(first.split("."), second.split("."), strict=False)))


def _key(context: ToolContext) -> str:
    """A call runs once to ask and once with the answer, and some models number their calls afresh in each reply."""
    id = context.function_call_id
    events = reversed(context.session.events)
    reply = next((event.id for event in events if any(call.id == id for call in event.get_function_calls())), "")
    return f"{reply}/{id}/{'answered' if context.tool_confirmation else 'first'}"


async def _confirm(ctx: AsyncContext, request: types.FunctionCall) -> types.Part:
    call, hint = (request.args or {})["originalFunctionCall"], (request.args or {})["toolConfirmation"].get("hint", "")
    arguments = json.dumps(jsonable(call.get("args", {})), ensure_ascii=False, sort_keys=True)
    question = f"Can I call {call['name']} with {arguments}? {'' if hint.startswith(_STOCK_HINT) else hint}"
    decision = await ctx.approve(question.strip())
    response = {"confirmed": decision.approved, "payload": decision.comment or None}
    return types.Part(function_response=types.FunctionResponse(id=request.id, name=_CONFIRMATION, response=response))


def _events(records: list[dict[str, Any]]) -> list[Event]:
    return [Event.model_validate_json(event) for record in records for event in record.get("events", ())]


def _foreign(message: Message) -> Event | None:
    """ADK shows its model another author's events as context."""
    if not isinstance(message, Text | Media):
        return None
    author, role = (_USER, _USER) if message.role == _USER else (_OTHER, "model")
    return Event(author=author, content=types.Content(role=role, parts=[_part(message) or types.Part()]))


def _part(message: Message) -> types.Part | None:
    match message:
        case Text():
            return types.Part(text=message.text)
        case Media(data=bytes()):
            return types.Part(inline_data=types.Blob(data=message.data, mime_type=message.mime_type))
        case Media():
            return types.Part(file_data=types.FileData(file_uri=message.uri, mime_type=message.mime_type))
        case ToolResult():
            response = types.FunctionResponse(id=message.call_id, name=message.name, response=dict(message.response))
            return types.Part(function_response=response)
    return None


def _shown(event: Event) -> list[Message]:
    shown: list[Message] = []
    for part in (event.content.parts or []) if event.content else []:
        call, result, blob = part.function_call, part.function_response, part.inline_data
        if part.text:
            shown.append(Thought([part.text]) if part.thought else Text(part.text))
        elif call and call.name != _CONFIRMATION:
            shown.append(ToolCall(call.id or "", call.name or "", jsonable(call.args or {})))
        elif result and result.id not in event.actions.requested_tool_confirmations:
            shown.append(ToolResult(result.id or "", result.name or "", jsonable(result.response or {}), role=_USER))
        elif blob:
            kind = (blob.mime_type or "").partition("/")[0]
            kind = kind if kind in ("image", "audio", "video") else "document"
            shown.append(Media(kind, blob.mime_type or "", blob.data))
    return shown
