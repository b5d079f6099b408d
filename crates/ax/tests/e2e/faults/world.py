"""What lies outside ax: a model and a site with side effects, which count what reaches them."""

import json
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-campaign-4f1c9a7be2d0"
STEPS = 8
COMMANDS = 16


class World:
    def __init__(self):
        self.effects, self.model_requests = Counter(), Counter()
        self.mischief = []
        self.lock = threading.Lock()
        self.port, self.closed_port = self._listen(), self._listen()

    def _listen(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.world, server.handle_error = self, lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server.server_port

    def command(self, name, step):
        """Even steps only change files, and so can be repeated. Odd ones cannot."""
        effect = f"curl -fsS http://host.ax.internal:{self.port}/{name}/{step}"
        return f"sleep 0.03; {effect if step % 2 else f'echo {step} >> f'} && sleep 0.03"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body, kind="text/event-stream"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        with self.server.world.lock:
            self.server.world.effects[self.path] += 1
        self.answer(200, b"done\n", "text/plain")

    def do_POST(self):
        world, request = self.server.world, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name = next(message["content"] for message in request["messages"] if message["role"] == "user").split()[0]
        step = sum(message["role"] == "tool" for message in request["messages"])
        with world.lock:
            world.model_requests[name] += 1
            mischief = world.mischief.pop() if world.mischief else None
        delta = {"content": "finished"}
        if request.get("tools") and step < STEPS:
            function = {"name": "bash", "arguments": json.dumps({"command": world.command(name, step)})}
            delta = {"tool_calls": [{"index": 0, "id": f"call-{step}", "type": "function", "function": function}]}
        last = {"index": 0, "delta": {}, "finish_reason": "stop" if "content" in delta else "tool_calls"}
        chunks = [{"choices": [{"index": 0, "delta": delta}]}, {"choices": [last]}]
        body = "".join(f"data: {line}\n\n" for line in [*map(json.dumps, chunks), "[DONE]"]).encode()
        match mischief:
            case None:
                time.sleep(0.02)
                self.answer(200, body)
            case "stall":
                self.answer(200, body[:40])
                time.sleep(2)
            case "rubbish":
                self.answer(200, b"data: " + random.Random(step).randbytes(300) + b"\n\n")
            case "echo":
                error = {"error": {"message": self.headers["Authorization"]}}
                self.answer(500, json.dumps(error).encode(), "application/json")
