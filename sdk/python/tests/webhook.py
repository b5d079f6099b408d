"""A webhook that keeps what it is sent."""

import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import pytest
from waiting import until


class Hook(ThreadingHTTPServer):
    """Each post is kept with its `path` and its `key`, and is answered with the code in `answer`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.answer = f"http://127.0.0.1:{self.server_port}", 204
        self.posts: list[dict[str, Any]] = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def about(self, name: str, count: int = 1) -> list[dict[str, Any]]:
        """Waits for `count` posts about a run, and returns all that there are."""
        return until(lambda: len(own := [p for p in self.posts if p["metadata"]["name"] == name]) >= count and own)


class Handler(BaseHTTPRequestHandler):
    server: Hook

    def do_POST(self) -> None:
        post, answer = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.answer
        self.server.posts.append(post | {"path": self.path, "key": self.headers["Idempotency-Key"], "answer": answer})
        self.send_response(answer)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@pytest.fixture
def hook(rig: object, monkeypatch: pytest.MonkeyPatch) -> Iterator[Hook]:
    """Its path /default is the default webhook of the servers that start from now on."""
    with Hook() as server:
        monkeypatch.setenv("AX_NOTIFY_URL", f"{server.url}/default")
        rig.stop_server()
        yield server
        server.shutdown()
