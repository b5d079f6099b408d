"""An agent on a2a-sdk. It notes its steps in FOLDER/steps, and waits for the file FOLDER/go where it is told to."""

import asyncio
import socket
import sys
from pathlib import Path

import uvicorn
from a2a.compat.v0_3.conversions import to_compat_agent_card
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse
from starlette.routing import Mount

FOLDER = Path(sys.argv[1])
TOKEN = "token-5d1c9e"


def note(step):
    with (FOLDER / "steps").open("a") as steps:
        print(step, file=steps)


async def gate():
    while not (FOLDER / "go").exists():
        await asyncio.sleep(0.02)


class Agent(AgentExecutor):
    async def execute(self, context, queue):
        text = context.get_user_input().rpartition("Prompt:\n")[2]
        task = context.current_task or new_task_from_user_message(context.message)
        updater = TaskUpdater(queue, task.id, task.context_id)
        note(f"heard {text!r} in {task.context_id}")

        def say(words):
            return updater.new_agent_message([Part(text=words)])

        if context.current_task:
            await updater.complete(say(f"Booked {text}."))
            return
        await queue.enqueue_event(task)
        if text == "book":
            await updater.requires_input(say("Which city?"))
        elif text == "fail":
            await updater.failed(say(f"no luck with {TOKEN}"))
        elif text == "work":
            await updater.add_artifact([Part(text="first")], last_chunk=True)
            await updater.start_work(say("halfway"))
            await updater.add_artifact([Part(text="sec")], artifact_id="second")
            await gate()
            await updater.add_artifact([Part(text="ond")], artifact_id="second", append=True, last_chunk=True)
            await updater.add_artifact([Part(raw=b"\x89PNG", media_type="image/png")])
            await updater.complete(say("done"))
        else:
            await updater.complete(say(f"{len(context.message.parts)} parts"))

    async def cancel(self, context, queue):
        note("cancelled")
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


def card_for(name, binding, streaming, version="1.0"):
    card = {
        "name": "Travel",
        "description": "Plans trips.",
        "version": "1",
        "supportedInterfaces": [
            {"url": f"http://127.0.0.1:{PORT}/{name}/rpc", "protocolBinding": binding, "protocolVersion": version}
        ],
        "capabilities": {"streaming": streaming},
        "securitySchemes": {"key": {"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}}},
        "skills": [{"id": "book", "name": "Booking", "description": "Books a flight.", "tags": ["air"]}],
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
    }
    return ParseDict(card, AgentCard())


def mount(name, binding, streaming):
    card = card_for(name, binding, streaming)
    handler = DefaultRequestHandler(Agent(), InMemoryTaskStore(), card)
    rpc = create_jsonrpc_routes(handler, "/rpc") + create_rest_routes(handler, path_prefix="/rpc")
    return Mount(f"/{name}", routes=create_agent_card_routes(card) + rpc)


async def guarded(scope, receive, send):
    if scope["path"].startswith("/old/"):
        card = to_compat_agent_card(card_for("old", "JSONRPC", True, "0.3.0"))
        return await JSONResponse(card.model_dump(mode="json", exclude_none=True))(scope, receive, send)
    if scope["path"].startswith("/moved/"):
        return await RedirectResponse(scope["path"].replace("moved", "stream"), 308)(scope, receive, send)
    values = {(b"authorization", f"Bearer {TOKEN}".encode()), (b"x-key", TOKEN.encode())}
    if scope["path"].startswith("/locked/rpc") and not values & set(scope["headers"]):
        return await PlainTextResponse("who?", 401)(scope, receive, send)

    async def late(message):
        if scope["path"] == "/late/rpc":
            await gate()
        await send(message)

    # The answer is withheld, and the work goes on.
    await app(scope, receive, late if scope["path"] == "/late/rpc" else send)


listener = socket.create_server(("127.0.0.1", 0))
PORT = listener.getsockname()[1]
kinds = [("stream", "JSONRPC", True), ("poll", "HTTP+JSON", False), ("rest", "HTTP+JSON", True)]
kinds += [("locked", "JSONRPC", True), ("late", "JSONRPC", False)]
app = Starlette(routes=[mount(*kind) for kind in kinds])
print(PORT, flush=True)
uvicorn.Server(uvicorn.Config(guarded, log_level="error", lifespan="off")).run([listener])
