"""An MCP server of an older protocol version that can misbehave, as no SDK would. It lists one tool a page."""

import base64
import json
import os
import sys
import time
import urllib.request
from pathlib import Path

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n and so on").decode()
TOOLS = ["sh", "fetch", "grow", "picture", "fail", "refuse", "hang", "die", "a.b", "a_b", "wait", "post"]
SCHEMA = {"$schema": "draft", "oneOf": [{"properties": {"it": {"type": "string"}}}]}


def call(name, it):
    match name:
        case "sh":
            return os.popen(f"exec 2>&1; {it}").read()
        case "fetch":
            try:
                return urllib.request.urlopen(it).read().decode()
            except OSError as error:
                return str(error)
        case "grow":
            TOOLS.append(it)
        case "hang":
            Path("half-done").touch()
            time.sleep(1000)
        case "die":
            sys.exit(f"out of luck with {os.environ.get('TOKEN')}")
        case "wait" | "post":
            Path(name).touch()
            urllib.request.urlopen(it).read()
    return f"{name} {it}"


def answer(method, params):
    if method == "initialize":
        about = {"name": "test", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    if method == "tools/list":
        page = int(params.get("cursor", 0))
        tool = {"name": TOOLS[page], "inputSchema": SCHEMA, "annotations": {"idempotentHint": TOOLS[page] == "wait"}}
        return {"result": {"tools": [tool]} | ({"nextCursor": str(page + 1)} if page + 1 < len(TOOLS) else {})}
    if method != "tools/call" or params["name"] == "refuse":
        return {"error": {"code": -32601, "message": "not for me"}}
    content = [{"type": "text", "text": call(params["name"], params["arguments"].get("it"))}]
    if params["name"] == "picture":
        content += [{"type": "image", "mimeType": "image/jpeg", "data": data} for data in (PNG, "AAAA")]
    return {"result": {"content": content, "isError": params["name"] == "fail"}}


for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        reply = answer(request["method"], request.get("params") or {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
