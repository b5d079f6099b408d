"""Tokens, certificates and OIDC; what the server refuses to start with; and the clients."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import PIPE

import ax
import grpc
import jwt
import pytest
from ax._proto import AgentMessage
from conftest import PATIENCE, Authority, manifest, token, until
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from playwright.sync_api import expect, sync_playwright

NO_NETWORK = ["unshare", "--map-root-user", "--net"]


def test_beyond_loopback_it_takes_authentication_and_tls_or_insecure(unstarted):
    server, whole = unstarted, dict(unstarted.config)
    for lacking, keys in [("authentication", ["server"]), ("TLS", ["auth"]), (None, ["server", "auth"])]:
        server.config = {key: whole[key] for key in keys}
        listens = server.start(address="0.0.0.0:0", inside=NO_NETWORK)
        assert listens == (lacking is None), server.said()
        if lacking:
            assert f"without {lacking}" in server.said() and "--insecure" in server.said()
            assert server.start("--insecure", address="0.0.0.0:0", inside=NO_NETWORK), server.said()
            assert f"without {lacking}" in server.said()
        assert server.address.startswith("0.0.0.0:")
        server.stop()


def test_a_configuration_that_cannot_work_is_refused_with_its_cause(unstarted):
    server, whole = unstarted, dict(unstarted.config)
    (server.folder / "short").write_text("abc")
    for keys, cause in [
        ({"auth": {"tokens": [{"name": "x", "file": "short"}]}}, "at least 16 characters"),
        ({"auth": {"tokens": [{"name": "x", "file": "/usr/bin/env"}]}}, "sandboxes can see"),
        ({"auth": {"tokens": [{"name": "x", "sha256": "pasted-token"}]}}, "64 hex digits"),
        ({"auth": {"roles": [{"role": "user", "atespaces": ["a"], "subjects": ["token:x"]}]}}, "not in auth.tokens"),
        ({"auth": {"oidc": {"issuer": "http://0.0.0.0:0", "audience": "ax"}}}, "https://"),
        ({"server": {"tls": {"cert_file": "server.pem", "key_file": "ca.key"}}}, "cannot use"),
        ({"quotas": {"Not Valid": {"runs": 1}}}, "not the name of an atespace"),
    ]:
        server.config = whole | keys
        assert not server.start() and cause in server.said() and "pasted-token" not in server.said(), server.said()
    (server.work / "ax.yaml").write_text(json.dumps({"auth": whole["auth"]}))
    assert "--config" in server.ax("serve", "--addr", "127.0.0.1:0", code=1)


def test_the_log_says_who_did_what(server):
    server.by("user-a", "run", "-d", "--name", "t", "--debug", "--", "sleep", "1000")
    server.by("user-a", "ssh", "t", "--", "true")
    server.by("admin-a", "suspend", "t")
    server.by("user-all", "fork", "t", "--name", "copy")
    server.owner("cancel", "t", "-a", "a")
    server.stop()
    assert 'opened a shell in task/t by="token:user-a"' in server.said()
    assert server.start()
    deeds = [(event["type"], event["by"]) for event in server.log("t") if "by" in event]
    assert deeds[0] == ("created", "token:user-a") and deeds[-1] == ("cancel_requested", "owner")
    assert "token:admin-a" in dict(deeds).values() and "started" not in dict(deeds)
    assert [event["by"] for event in server.log("copy") if event["type"] == "forked"] == ["token:user-all"]
    assert "[token:user-a]" in server.by("viewer-a", "events", "t")

    # An import cannot put words in another's mouth.
    server.by("user-a", "import", "-", "--name", "brought", input=server.by("viewer-a", "export", "t"))
    assert {event["by"] for event in server.log("brought") if "by" in event} == {"token:user-a"}
    server.apply("admin-a", manifest("Secret", "s", {"k": "v"}))
    server.by("user-a", "delete", "t")
    assert (
        'applied secret/s by="token:admin-a"' in server.said() and 'deleted task/t by="token:user-a"' in server.said()
    )
    assert "secret-of" not in server.said()


def test_edits_hold_without_a_restart_and_never_open_the_server(server):
    def is_admitted(**variables):
        return server.remote("get", code=None, **variables).returncode == 0

    (server.folder / "new").write_text("a-token-from-a-file\n")
    server.config["auth"]["tokens"].append({"name": "new", "file": "new"})
    server.grant("token:new", "viewer", "a")
    server.save()
    until(lambda: is_admitted(AX_TOKEN="a-token-from-a-file"))
    (server.folder / "new").write_text("the-token-that-follows")
    until(lambda: not is_admitted(AX_TOKEN="a-token-from-a-file"))

    server.authority = Authority(server.folder, "next")
    server.authority.certify_server()
    until(lambda: is_admitted(AX_TOKEN="the-token-that-follows"))

    (server.folder / "ax.yaml").write_text("auth: [")
    until(lambda: is_admitted(AX_TOKEN=token("viewer-a")) and "the earlier auth stays" in server.said())
    del server.config["auth"]
    server.save()
    until(lambda: not is_admitted(AX_TOKEN=token("viewer-a")))
    assert not is_admitted()


def test_open_streams_end_with_the_role_or_the_token_and_not_with_other_edits(server):
    def reaches(shell):
        """Whether a line that is typed now comes back."""
        os.write(shell.stdin.fileno(), b"ping\n")
        return shell.stdout.readline() == b"ping\n"

    server.by("user-a", "run", "-d", "--debug", "--name", "t", "--", "sleep", "1000")
    with contextlib.ExitStack() as stack:
        shells = {}
        for name in ["user-a", "admin-a", "user-all"]:
            command = [os.environ["AX"], "--server", server.url, "-a", "a", "ssh", "t", "--", "cat"]
            env = server.env | {"AX_TOKEN": token(name), "AX_CA_FILE": str(server.authority.file)}
            shells[name] = stack.enter_context(subprocess.Popen(command, env=env, stdin=PIPE, stdout=PIPE))
            stack.callback(shells[name].kill)
        assert all(map(reaches, shells.values()))

        auth = server.config["auth"]
        auth["roles"] = [entry for entry in auth["roles"] if entry["subjects"] != ["token:user-a"]]
        auth["tokens"] = [entry for entry in auth["tokens"] if entry["name"] != "admin-a"]
        server.grant("token:user-a", "viewer", "a")
        server.grant("token:user-all", "admin", "a")
        server.save()
        assert [shells[name].wait(PATIENCE) for name in ["user-a", "admin-a"]] == [125, 125]
        assert reaches(shells["user-all"])


def test_client_certificates(unstarted):
    server, spiffe = unstarted, "spiffe://site.test/ci"
    server.config["auth"]["client_ca_file"] = "ca.pem"
    for subject, role in [("cert:ann", "user"), (f"cert:{spiffe}", "user"), ("group:audit", "viewer")]:
        server.grant(subject, role, "a")
    assert server.start(), server.said()

    def run(files, name, code=0):
        return server.remote(
            "run", "--name", name, "--", "true", code=code, AX_CERT_FILE=files[0], AX_KEY_FILE=files[1]
        )

    issue = server.authority.issue
    ann = issue("ann", "CN=ann")
    run(ann, "t")
    run(issue("ci", "O=other", x509.UniformResourceIdentifier(spiffe)), "u")
    assert [server.log(name)[0]["by"] for name in "tu"] == ["cert:ann", f"cert:{spiffe}"]
    assert 'cert:bob is viewer in atespace "a"' in run(issue("bob", "CN=bob,O=audit"), "v", code=125)
    for files in [issue("old", "CN=ann", days=-1), Authority(server.folder, "other").issue("false", "CN=ann")]:
        assert "cannot connect" in run(files, "v", code=125)
    assert server.by("viewer-a", "get", "-o", "name").split() == ["task/t", "task/u"]
    with ax.Client(
        server.url, atespace="a", ca_file=server.authority.file, cert_file=ann[0], key_file=ann[1]
    ) as client:
        assert client.run("echo hi", dir=server.work).stdout == "hi\n"


class Issuer(ThreadingHTTPServer):
    """Publishes keys as an OpenID Connect provider does. PyJWT writes them and the tokens."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Documents)
        self.url, self.keys = f"http://127.0.0.1:{self.server_port}", {}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def sign(self, algorithm="ES256", key=None, **claims):
        usual = {"iss": self.url, "aud": ["ax", "other"], "sub": "ann", "exp": time.time() + 3600}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode(claims, self.keys.get(algorithm) if key is None else key, algorithm, {"kid": algorithm})


class Documents(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        keys = [
            jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), True) | {"kid": name}
            for name, key in issuer.keys.items()
        ]
        document = {"keys": keys} if self.path == "/keys" else {"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())


def test_oidc(unstarted):
    server, issuer = unstarted, Issuer()
    issuer.keys = {"ES256": ec.generate_private_key(ec.SECP256R1()), "RS256": rsa.generate_private_key(65537, 2048)}
    server.config["auth"]["oidc"] = {"issuer": issuer.url, "audience": "ax"}
    server.grant("oidc:ann", "user", "a")
    server.grant("group:audit", "viewer", "*")
    assert server.start(), server.said()
    server.remote("run", "--name", "t", "--", "true", AX_TOKEN=issuer.sign("RS256"))
    assert server.log("t")[0]["by"] == "oidc:ann"
    assert server.remote("get", "-o", "name", AX_TOKEN=issuer.sign(sub="bob", groups=["audit"])) == "task/t"
    for signed, cause in [
        (issuer.sign(sub="bob"), "oidc:bob has no role"),
        (issuer.sign(exp=time.time() - 60), "has expired"),
        (issuer.sign(exp=None), "has expired"),
        (issuer.sign(nbf=time.time() + 3600), "not valid yet"),
        (issuer.sign(aud="other"), "audience"),
        (issuer.sign(iss="https://id.site.test"), "is not from"),
        (issuer.sign(key=ec.generate_private_key(ec.SECP256R1())), "not signed by"),
        (issuer.sign("HS256", key="k" * 32), "not signed by"),
        (issuer.sign("none"), "not signed by"),
    ]:
        assert cause in server.remote("get", code=1, AX_TOKEN=signed)

    issuer.keys["EdDSA"] = ed25519.Ed25519PrivateKey.generate()
    until(lambda: server.remote("get", code=None, AX_TOKEN=issuer.sign("EdDSA")).returncode == 0)
    issuer.shutdown()
    issuer.server_close()
    server.remote("get", AX_TOKEN=issuer.sign())


def test_oidc_takes_tokens_as_cognito_writes_them(unstarted):
    server, issuer = unstarted, Issuer()
    issuer.keys = {"ES256": ec.generate_private_key(ec.SECP256R1())}
    server.config["auth"]["oidc"] = {"issuer": issuer.url, "audience": "ax", "user_claim": "email"}
    server.grant("oidc:ann@site.test", "viewer", "a")
    assert server.start(), server.said()
    for claims, cause in [
        ({"email_verified": "true"}, None),
        ({"email_verified": True}, None),
        ({"email_verified": "false"}, "not verified"),
        ({"email_verified": False}, "not verified"),
        ({"aud": None, "client_id": "ax"}, None),
        ({"aud": None, "client_id": "other"}, "audience"),
        ({"aud": "other", "client_id": "ax"}, "audience"),
        ({"aud": None}, "audience"),
    ]:
        said = server.remote("get", code=1 if cause else 0, AX_TOKEN=issuer.sign(email="ann@site.test", **claims))
        assert not cause or cause in said, claims
    issuer.shutdown()


def test_a_runs_token_reaches_its_children_and_nothing_else(server):
    script = 'curl -s "$AX_METADATA_URL/v1/identity/jwt?audience=ax"; echo; sleep 1000'
    server.by("user-a", "run", "-d", "--name", "t", "--", "sh", "-c", script)
    own = until(lambda: server.by("user-a", "logs", "t"))
    assert jwt.decode(own, options={"verify_signature": False})["iss"].startswith("https://")
    assert server.http(None, "GET", "/v1/children", headers={"Authorization": f"Bearer {own}"}) == (
        200,
        '{"items":[]}\n',
    )
    assert "good only for /v1/children" in server.remote("approve", "t", code=1, AX_TOKEN=own)


def test_an_agent_records_steps_with_the_token_of_its_call_alone(server, monkeypatch):
    monkeypatch.setenv("AX_CA_FILE", str(server.authority.file))
    # The server would refuse this, if the agent showed it.
    monkeypatch.setenv("AX_TOKEN", "the-agents-own-token")

    async def agent(context):
        return await context.step("greet", lambda: "hello")

    async def call():
        async with ax.serving(agent, port=0) as port:
            server.config["server"]["url"] = server.url
            server.save(registry={"remote_agents": [{"id": "mine", "address": f"127.0.0.1:{port}"}]})
            return await asyncio.to_thread(server.by, "user-a", "exec", "--agent", "mine", "--input", "hi")

    assert asyncio.run(call()) == "hello"


def test_a_remote_agent_can_tell_tenants_conversations_apart(server):
    def connect(frames, _):
        frame = next(frames)
        heard.append(frame.conversation_id)
        return AgentMessage(conversation_id=frame.conversation_id, exec_id=frame.exec_id, end={})

    heard, agent = [], grpc.server(ThreadPoolExecutor(1))
    handler = grpc.stream_unary_rpc_method_handler(connect, AgentMessage.FromString, AgentMessage.SerializeToString)
    agent.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("ax.AgentService", {"Connect": handler})])
    address = f"127.0.0.1:{agent.add_insecure_port('127.0.0.1:0')}"
    agent.start()
    server.save(registry={"remote_agents": [{"id": "mine", "address": address}]})
    for atespace in ["a", "default"]:
        server.by("user-all", "exec", "--agent", "mine", "--conversation", "c", "--input", "hi", atespace=atespace)
    agent.stop(0)
    assert heard == ["a.c", "default.c"]


def test_contexts_store_servers_and_switch_between_them(server):
    where = ["--server", server.url, "--ca-file", server.authority.file, "-a", "a"]
    server.ax("ctx", "add", "prod", *where, "--token-stdin", input=token("user-a") + "\n")
    server.ax("ctx", "add", "audit", *where, "--token-command", f"echo {token('viewer-a')}")
    server.ax("ctx", "prod")
    server.ax("run", "--name", "t", "--", "true")
    assert server.ax("--context", "audit", "get", "-o", "name") == "task/t"
    assert "needs the role user" in server.ax("delete", "t", code=1, AX_CONTEXT="audit")
    listed = json.loads(server.ax("ctx", "-o", "json"))["items"]
    assert [(item["name"], item["current"]) for item in listed] == [("local", False), ("audit", False), ("prod", True)]
    assert "secret-of" not in server.ax("ctx") + str(listed)
    assert (server.folder / "home/contexts.json").stat().st_mode & 0o077 == 0
    assert "local, audit, prod" in server.ax("ctx", "stage", code=2)
    server.ax("ctx", "remove", "prod")
    assert json.loads(server.ax("ctx", "-o", "json"))["items"][0]["current"]


def test_the_cli_says_what_is_wrong_with_a_connection(server):
    assert "AX_TOKEN" in server.remote("get", code=1)
    assert "does not know this token" in server.by("forged", "get", code=1)
    assert "AX_CA_FILE" in server.by("user-a", "get", code=1, AX_CA_FILE=Authority(server.folder, "other").file)
    assert "https://" in server.ax("--server", server.address, "get", code=1)
    stored = server.ax(
        "ctx",
        "add",
        "x",
        "--server",
        server.address.replace("127.0.0.1", "0.0.0.0"),
        "--token-stdin",
        input="token",
        code=2,
    )
    assert "without TLS" in stored


def test_the_sdk_takes_a_token_a_function_or_the_environment(server, monkeypatch):
    (server.work / "note").write_text("uploaded")
    tokens, trust = [token("user-a")], {"ca_file": server.authority.file, "atespace": "a"}
    with ax.Client(server.url, token=lambda: tokens[-1], **trust) as client:
        assert client.run("cat note", dir=server.work).stdout == "uploaded"
        tokens.append(token("viewer-a"))
        with pytest.raises(ax.Denied, match="needs the role user"):
            client.run("true")
    with pytest.raises(ax.Denied, match="needs a token"):
        ax.Client(server.url, **trust).run("true")
    with pytest.raises(ax.Invalid, match="without TLS"):
        ax.Client(server.address.replace("127.0.0.1", "0.0.0.0"), token="token")

    async def from_environment():
        async with ax.AsyncClient(atespace="a") as client:
            return (await client.run("echo hi")).stdout

    for name, value in {"AX_SERVER": server.url, "AX_TOKEN": tokens[0], "AX_CA_FILE": trust["ca_file"]}.items():
        monkeypatch.setenv(name, str(value))
    assert asyncio.run(from_environment()) == "hi\n"


def test_a_terminal_in_the_pages_is_for_those_who_may_use_ax_ssh_and_ends_with_their_role(server):
    server.by("user-a", "run", "--name", "t", "--", "true")
    server.owner("run", "-a", "a", "--name", "owners", "--mount", server.work, "--", "true")
    opens = """([name, token]) => new Promise((resolve) => {
      const socket = new WebSocket(`wss://${location.host}/ui/terminal`);
      const opening = { token, run: { atespace: 'a', kind: 'task', name }, at: 2, size: { rows: 24, cols: 80 } };
      socket.onopen = () => socket.send(JSON.stringify(opening));
      socket.onmessage = ({ data }) => resolve(typeof data !== 'string', socket.close());
    })"""
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(ignore_https_errors=True)
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(f"{server.url}/#/run/a/task/t?tab=timeline")
        assert not page.evaluate(opens, ["t", None])
        others = ["roleless", "viewer-all", "admin-default"]
        for name, run, may in [
            ("user-a", "t", True),
            ("user-a", "owners", False),
            *((it, "t", False) for it in others),
        ]:
            assert (server.by(name, "ssh", run, "--at", 2, "--", "true", code=None).returncode == 0) == may
            assert page.evaluate(opens, [run, token(name)]) == may, name

        page.get_by_label("Token").fill(token("user-a"))
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Open terminal").click()
        expect(page.get_by_role("dialog")).to_contain_text("This copy has no network")
        assert server.said().count('opened a shell in task/t by="token:user-a"') == 3
        roles = server.config["auth"]["roles"]
        roles[:] = [role for role in roles if role["subjects"] != ["token:user-a"]]
        server.save()
        expect(page.get_by_role("dialog")).to_contain_text("was lost")


def test_a_viewer_signs_in_to_the_pages_and_can_only_look(server):
    server.by("user-a", "run", "-d", "--name", "ours", "--", "sleep", "1000")
    server.by("user-default", "run", "--name", "theirs", "--", "true", atespace="default")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(ignore_https_errors=True)
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(server.url)
        page.get_by_label("Token").fill(token("viewer-a"))
        page.keyboard.press("Enter")
        expect(page.locator("a.name")).to_have_text(["task/ours"])
        page.locator("a.name").click()
        page.get_by_role("treeitem").first.click()
        expect(page.locator(".detail")).to_contain_text("by token:user-a")
        page.get_by_role("button", name="Suspend", exact=True).click()
        expect(page.get_by_text("needs the role user")).to_be_visible()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
