"""A model server that answers from a script, in the dialects of OpenAI, Gemini and Anthropic."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Model(ThreadingHTTPServer):
    """`script` takes a request. For Gemini it returns a list of parts, and for Anthropic a text.

    For OpenAI it returns a text, {"command": …} for the tool `bash`, or another tool's name and arguments.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.script = f"http://127.0.0.1:{self.server_port}", [], None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        answer, kind = self.server.script(request), "application/json"
        if "contents" in request:
            candidate = {"content": {"role": "model", "parts": answer}, "finishReason": "STOP"}
            body = json.dumps({"candidates": [candidate], "usageMetadata": {"promptTokenCount": 100}})
        elif self.path.endswith("/v1/messages"):
            reply = {"type": "message", "role": "assistant", "model": request["model"], "stop_reason": "end_turn"}
            usage = {"input_tokens": 100, "output_tokens": 10}
            body = json.dumps(reply | {"content": [{"type": "text", "text": answer}], "usage": usage})
        else:
            message, reason = {"role": "assistant", "content": answer}, "stop"
            if isinstance(answer, dict | tuple):
                name, arguments = answer if isinstance(answer, tuple) else ("bash", answer)
                function = {"name": name, "arguments": json.dumps(arguments)}
                call = {"index": 0, "id": f"call-{len(self.server.requests)}", "type": "function", "function": function}
                message, reason = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
            choice = {"index": 0, "delta" if request.get("stream") else "message": message, "finish_reason": reason}
            usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
            body = json.dumps({"id": "scripted", "model": request.get("model"), "choices": [choice], "usage": usage})
            if request.get("stream"):
                body, kind = f"data: {body}\n\ndata: [DONE]\n\n", "text/event-stream"
        # The caller may have been killed meanwhile.
        with suppress(OSError):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body.encode())))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
