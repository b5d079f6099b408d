"""The ways out of a sandbox, and into its ports. Requests go only to servers that the tests start."""

import os
import socket
import threading
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import e2b
import httpx
import pytest
from servers import Server, until
from websockets.sync.client import connect

# It answers with the request's head or, to a WebSocket, with one message.
ECHO = r"""
import base64, hashlib, re, socket
server = socket.create_server(("127.0.0.1", 8000))
while client := server.accept()[0]:
    head = client.recv(65536)
    if key := re.search(rb"(?i)sec-websocket-key: (\S+)", head):
        proof = base64.b64encode(hashlib.sha1(key[1] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        client.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        client.sendall(b"Sec-WebSocket-Accept: %b\r\n\r\n" % proof)
        client.recv(100)
        client.sendall(b"\x81\x04pong")
    else:
        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(head), head))
    client.close()
"""


@pytest.fixture
def site(folder: Path) -> Iterator[str]:
    """A server on this machine's loopback, by the name that a sandbox has for that."""
    (folder / "index.html").write_text("hello")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        yield f"host.ax.internal:{site.server_port}"
        site.shutdown()


def fetch(box: Any, site: str) -> str:
    return str(box.commands.run(f"curl -fsS http://{site}/ || true").stdout)


def test_the_internet_is_public_addresses_only_and_denials_are_logged(server: Server, site: str) -> None:
    with e2b.Sandbox.create() as box:
        assert server.get(box)["spec"]["allow"] == ["*"] and fetch(box, site) == ""
        assert [event["verdict"] for event in until(lambda: server.events(box, "egress"))] == ["denied"]
    with e2b.Sandbox.create(network={"deny_out": ["192.0.2.0/24"], "allow_out": ["192.0.2.1"]}) as box:
        assert server.get(box)["spec"]["allow"] == ["192.0.2.1", "*", "!192.0.2.0/24"]
        assert box.get_info().network["deny_out"] == ["192.0.2.0/24"]


def test_rules_change_while_the_processes_run_on(Sandbox: Any, server: Server, site: str) -> None:
    box = Sandbox.create(allow_internet_access=False)
    box.commands.run("sleep 600", background=True)
    assert box.get_info().allow_internet_access is False and fetch(box, site) == ""
    box.update_network({"allow_out": [site], "deny_out": [e2b.ALL_TRAFFIC]})
    assert server.get(box)["spec"]["allow"] == [site] and fetch(box, site) == "hello"
    box.update_network({"allow_internet_access": False})
    assert fetch(box, site) == "" and len(box.commands.list()) == 1
    assert "allowed" in [event["verdict"] for event in server.events(box, "egress")]
    box.kill()


def visit(box: Any, port: int = 8000, **headers: str) -> httpx.Response:
    """Not every resolver knows the names below `localhost`, so this connects by address."""
    return httpx.get(f"{os.environ['E2B_API_URL']}/sandboxes?a=b", headers={"Host": box.get_host(port)} | headers)


def serve(box: Any) -> None:
    box.files.write("echo.py", ECHO)
    box.commands.run("python3 echo.py", background=True, timeout=0)


def test_a_port_is_reached_by_its_host_name_with_http_and_websockets(server: Server) -> None:
    port = httpx.URL(os.environ["E2B_API_URL"]).port
    with e2b.Sandbox.create() as box:
        assert box.get_host(8000) == f"8000-{box.sandbox_id}.localhost:{port}"
        serve(box)
        until(lambda: visit(box).is_success)
        head = visit(box, Authorization="Bearer app", **{"X-Api-Key": "the app's"}).text.lower()
        assert head.startswith("get /sandboxes?a=b ") and "bearer app" in head and "the app's" in head
        assert "ax-" not in head
        with connect(f"ws://{box.get_host(8000)}/", sock=socket.create_connection(("127.0.0.1", port))) as websocket:
            websocket.send("ping")
            assert websocket.recv() == "pong"
        closed = visit(box, 8001)
        assert closed.status_code == 502 and "port is not open" in closed.json()["message"]
    assert visit(box).status_code == 502


def test_a_private_port_needs_its_sandboxs_traffic_token_which_opens_nothing_else(server: Server) -> None:
    network: Any = {"allow_public_traffic": False, "mask_request_host": "inner:${PORT}"}
    with e2b.Sandbox.create(network=network) as box, e2b.Sandbox.create(network=network) as other:
        serve(box)
        own, others = [{"E2b-Traffic-Access-Token": each.traffic_access_token} for each in [box, other]]
        until(lambda: visit(box, **own).is_success)
        head = visit(box, **own).text.lower()
        assert "host: inner:8000" in head and box.traffic_access_token not in head
        assert [visit(box).status_code, visit(box, **others).status_code] == [403, 403]
        assert visit(box, 49983, **own, **{"X-Access-Token": box.traffic_access_token}).status_code == 401
