"""Who may call, on the port of `ax serve` and through `ax e2b`."""

import hashlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any

import e2b
import httpx
import pytest
from servers import Server, until

# Each is ROLE-ATESPACE.
CALLERS = ["user-a", "user-b", "viewer-a"]
HELLO = "import e2b; box = e2b.Sandbox.create(); print(box.sandbox_id, box.commands.run('whoami').stdout, end='')"


def token(caller: str) -> str:
    return hashlib.sha256(caller.encode()).hexdigest()


def auth() -> dict[str, Any]:
    tokens = [{"name": name, "sha256": hashlib.sha256(token(name).encode()).hexdigest()} for name in CALLERS]
    roles = [{"role": name[:-2], "atespaces": [name[-1]], "subjects": [f"token:{name}"]} for name in CALLERS]
    return {"tokens": tokens, "roles": roles}


@pytest.fixture(scope="module")
def shared() -> Iterator[tuple[Server, str]]:
    with tempfile.TemporaryDirectory(prefix="ax-e2b-") as folder, Server(Path(folder), {"auth": auth()}) as server:
        yield server, f"http://127.0.0.1:{server.serve()}"


def by(caller: str, url: str) -> dict[str, Any]:
    return {"api_key": f"e2b_{token(caller)}", "api_url": url, "sandbox_url": url}


def test_an_api_key_is_a_token_with_its_atespace_and_its_role(shared: tuple[Server, str]) -> None:
    server, url = shared
    box = e2b.Sandbox.create(**by("user-a", url))
    assert box.commands.run("whoami").stdout == "user\n"
    assert [event["by"] for event in server.events(box, "created", "-a", "a")] == ["token:user-a"]

    viewer, stranger = by("viewer-a", url), by("user-b", url)
    assert [one.sandbox_id for one in e2b.Sandbox.list(**viewer).next_items()] == [box.sandbox_id]
    assert "Token" not in httpx.get(f"{url}/sandboxes/{box.sandbox_id}", headers={"X-API-Key": token("viewer-a")}).text
    for call in [e2b.Sandbox.connect, e2b.Sandbox.kill, e2b.Sandbox.pause, e2b.Sandbox.create]:
        with pytest.raises(e2b.SandboxException, match="403.*needs the role user"):
            call(box.sandbox_id, **viewer)
    assert e2b.Sandbox.list(**stranger).next_items() == [] and not e2b.Sandbox.kill(box.sandbox_id, **stranger)
    with pytest.raises(e2b.SandboxNotFoundException):
        e2b.Sandbox.connect(box.sandbox_id, **stranger)
    with pytest.raises(e2b.SandboxException, match="403"):
        e2b.Sandbox.list(**stranger, headers={"ax-atespace": "a"}).next_items()
    with pytest.raises(e2b.AuthenticationException, match="does not know this token"):
        e2b.Sandbox.create(**by("nobody", url))
    assert box.kill()


def test_a_sandboxs_token_opens_that_sandbox_alone(shared: tuple[Server, str]) -> None:
    _, url = shared
    with e2b.Sandbox.create(**by("user-a", url)) as box, e2b.Sandbox.create(**by("user-a", url)) as other:
        secret = box.connection_config.sandbox_headers["X-Access-Token"]

        def status(path: str, **headers: str) -> int:
            return httpx.get(
                url + path, headers={name.replace("_", "-"): text for name, text in headers.items()}
            ).status_code

        assert status("/health", E2b_Sandbox_Id=box.sandbox_id, X_Access_Token=secret) == 204
        assert status("/health", E2b_Sandbox_Id=other.sandbox_id, X_Access_Token=secret) == 401
        assert status("/health", E2b_Sandbox_Id=box.sandbox_id) == 401
        assert status("/v2/sandboxes", X_API_Key=secret) == status("/metrics", Authorization=f"Bearer {secret}") == 401
        assert status("/metrics", E2b_Sandbox_Id=box.sandbox_id, X_Access_Token=secret) == 501


def test_a_user_who_is_not_the_owner_cannot_grant_a_private_address(shared: tuple[Server, str]) -> None:
    server, url = shared
    with socket.create_server(("127.0.0.1", 0)) as site:
        address = f"host.ax.internal:{site.getsockname()[1]}"
        with e2b.Sandbox.create(network={"allow_out": [address]}, **by("user-b", url)) as box:
            box.commands.run(f"curl -s http://{address}/")
            (event,) = until(lambda: server.events(box, "egress", "-a", "b"))
    assert event["verdict"] == "denied" and "owner" in event["reason"]


def test_ax_e2b_reaches_another_server_with_the_users_token(shared: tuple[Server, str]) -> None:
    server, url = shared
    said = server.ax("--server", url, "-a", "b", "e2b", "--", sys.executable, "-c", HELLO, AX_TOKEN=token("user-b"))
    assert said.endswith("--b user\n")
    refused = server.run("--server", url, "-a", "a", "e2b", "--", "echo", "ran", AX_TOKEN=token("user-b"))
    assert (refused.returncode, refused.stdout) == (125, "") and "needs the role" in refused.stderr


def test_ax_e2b_exits_as_its_command_does_and_passes_a_termination_on(server: Server) -> None:
    codes = [server.run("e2b", "--", *command).returncode for command in [["sh", "-c", "exit 7"], ["no-such-program"]]]
    assert codes == [7, 127]
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.02; done"
    process = server.spawn("e2b", "--", "sh", "-c", script, stdout=subprocess.PIPE)
    assert process.stdout and process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 9


def test_the_port_of_ax_e2b_needs_its_key_and_leads_to_nothing_but_e2bs_protocol(server: Server) -> None:
    url, key = os.environ["E2B_API_URL"], {"X-API-Key": os.environ["E2B_API_KEY"]}
    with pytest.raises(e2b.AuthenticationException, match="ax e2b"):
        e2b.Sandbox.create(api_key="e2b_00")
    assert httpx.get(f"{url}/v2/sandboxes", headers={"ax-relayed": "with-key"}).status_code == 401
    assert [httpx.get(f"{url}/metrics", headers=headers).status_code for headers in [{}, key]] == [401, 501]
    assert httpx.post(f"{url}/v2/sandboxes", headers=key, content="{").json()["code"] == 400


def test_a_server_without_authentication_takes_any_key_but_no_request_of_a_web_page(folder: Path) -> None:
    with Server(folder) as own:
        url, key = f"http://127.0.0.1:{own.serve()}", {"X-API-Key": "any"}
        assert e2b.Sandbox.create(**by("anybody", url)).commands.run("echo hi").stdout == "hi\n"
        tries = [key, {}, key | {"Host": "site.example.test"}]
        assert [httpx.get(f"{url}/v2/sandboxes", headers=headers).status_code for headers in tries] == [200, 401, 403]


class Tunnel(StreamRequestHandler):
    """Stands in for wildcard DNS, as a proxy that leads every name to one port."""

    port = 0

    def handle(self) -> None:
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self.copy, args=(self.connection, server), daemon=True).start()
            self.copy(server, self.connection)

    def copy(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


BY_DOMAIN = """
import os, e2b, httpx
box = e2b.Sandbox.create(proxy=os.environ["HTTPS_PROXY"])
box.files.write("index.html", "served")
box.commands.run("python3 -m http.server 8000 --bind 127.0.0.1", background=True)
while not (page := httpx.get(f"https://{box.get_host(8000)}/")).is_success:
    assert "port is not open" in page.text, page.text
print(box.get_host(8000).replace(box.sandbox_id, "ID"), page.text, httpx.get(box.download_url("index.html")).text)
"""


def test_the_domain_alone_finds_a_server_that_has_a_wildcard_certificate(folder: Path) -> None:
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = "-addext subjectAltName=DNS:*.sandboxes.test,IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for flags in [
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        f"-subj /CN=ax -keyout key -out cert -CA ca.pem -CAkey ca.key {names}",
    ]:
        subprocess.run(f"{new} {flags}".split(), cwd=folder, check=True, capture_output=True)
    config = {"auth": auth(), "server": {"tls": {"cert_file": "cert", "key_file": "key"}}}
    with Server(folder, config) as own, ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        Tunnel.port, proxy.daemon_threads, authority = own.serve(), True, str(folder / "ca.pem")
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        variables = {"E2B_DOMAIN": "sandboxes.test", "E2B_API_KEY": f"e2b_{token('user-a')}"}
        variables |= {"HTTPS_PROXY": f"http://127.0.0.1:{proxy.server_address[1]}", "SSL_CERT_FILE": authority}
        done = subprocess.run(
            [sys.executable, "-c", BY_DOMAIN], env=variables, capture_output=True, text=True, timeout=120
        )
        proxy.shutdown()
        assert done.stdout == "8000-ID.sandboxes.test served served\n", done.stderr
        remote = ["--server", f"https://127.0.0.1:{Tunnel.port}", "-a", "a", "e2b", "--", sys.executable, "-c", HELLO]
        assert own.ax(*remote, AX_TOKEN=token("user-a"), AX_CA_FILE=authority).endswith("--a user\n")
