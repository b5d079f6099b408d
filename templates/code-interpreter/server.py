"""Answers E2B's code interpreter SDK on port 49999: it runs code in contexts, and streams what that gives."""

import json
import os
import select
import socket
import uuid
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from contexts import Context

PORT = 49999
DEFAULT = "default"
CONTEXTS: dict[str, Context] = {}


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def find(name: str) -> Context:
    if context := CONTEXTS.get(name):
        return context
    raise Refusal(HTTPStatus.NOT_FOUND, f"Context {name} not found")


def describe(name: str, context: Context) -> dict[str, str]:
    return {"id": name, "language": "python", "cwd": context.folder}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_call(self) -> None:
        try:
            request = self.read_request()
            match self.command, self.path.strip("/").split("/"):
                case "POST", ["execute"]:
                    self.execute(request)
                case "GET", ["health"]:
                    self.answer("OK")
                case "GET", ["contexts"]:
                    self.answer([describe(*entry) for entry in list(CONTEXTS.items())])
                case "POST", ["contexts"]:
                    self.create_context(request.get("cwd") or os.getcwd())
                case "POST", ["contexts", name, "restart"]:
                    find(name).restart()
                    self.answer(None)
                case "DELETE", ["contexts", name]:
                    self.remove_context(name)
                case _:
                    raise Refusal(HTTPStatus.NOT_FOUND, f"there is no {self.command} {self.path}")
        except Refusal as refusal:
            self.send_whole(refusal.status, "text/plain", str(refusal).encode())

    do_GET = do_POST = do_DELETE = handle_call

    def read_request(self) -> dict[str, Any]:
        try:
            request = json.loads(self.read_body() or b"{}")
        except ValueError as error:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"the request is not JSON: {error}") from None
        if not isinstance(request, dict):
            raise Refusal(HTTPStatus.BAD_REQUEST, "the request is not a JSON object")
        if (language := request.get("language") or "python").lower() != "python":
            raise Refusal(HTTPStatus.BAD_REQUEST, f"this template runs only Python, not {language}; use commands.run")
        return request

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(body)

    def create_context(self, folder: str) -> None:
        if not os.path.isdir(folder):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"{folder} is not a folder")
        name, context = str(uuid.uuid4()), Context(os.path.abspath(folder))
        CONTEXTS[name] = context
        self.answer(describe(name, context))

    def remove_context(self, name: str) -> None:
        # Code that names no context must always find one.
        if name == DEFAULT:
            find(name).restart()
        else:
            find(name).close()
            CONTEXTS.pop(name, None)
        self.answer(None)

    def execute(self, request: dict[str, Any]) -> None:
        context = find(request.get("context_id") or DEFAULT)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-ndjson")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        context.run(request.get("code", ""), request.get("env_vars") or {}, self.send_line, self.has_left)
        self.send_chunk(b"")

    def send_line(self, message: dict[str, Any]) -> None:
        self.send_chunk(json.dumps(message).encode() + b"\n")

    def send_chunk(self, data: bytes) -> None:
        try:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        except OSError:
            self.close_connection = True

    def has_left(self) -> bool:
        """Whether the client has hung up, which is how the SDK ends code whose timeout has passed."""
        try:
            return bool(select.select([self.connection], [], [], 0)[0]) and not self.connection.recv(1, socket.MSG_PEEK)
        except OSError:
            return True

    def answer(self, value: object) -> None:
        self.send_whole(HTTPStatus.OK, "application/json", json.dumps(value).encode())

    def send_whole(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


if __name__ == "__main__":
    CONTEXTS[DEFAULT] = Context(os.getcwd())
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
