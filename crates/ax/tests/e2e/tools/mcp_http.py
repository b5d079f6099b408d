"""An MCP server on the official SDK, over streamable HTTP, which wants the token in its first argument, if any."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse, RedirectResponse

TOKEN = sys.argv[1]
server = MCPServer("sums", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"{a + b} for {TOKEN}"


async def guarded(scope, receive, send):
    # /redirect/STATUS?URL answers with that redirect, and /loop with one to itself.
    if scope.get("path", "").startswith("/redirect/"):
        return await RedirectResponse(scope["query_string"].decode(), int(scope["path"][-3:]))(scope, receive, send)
    if scope.get("path") == "/loop":
        return await RedirectResponse("/loop")(scope, receive, send)
    if TOKEN and scope["type"] == "http" and (b"authorization", f"Bearer {TOKEN}".encode()) not in scope["headers"]:
        return await PlainTextResponse("who?", 401)(scope, receive, send)
    await app(scope, receive, send)


# With the default host, it would refuse to be called host.ax.internal.
app = server.streamable_http_app(host="any")
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([listener])
