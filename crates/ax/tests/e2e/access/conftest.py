"""A server with TLS and authentication for each test. mod.rs names the binary in AX, and serves the model."""

import hashlib
import ipaddress
import json
import os
import re
import ssl
import subprocess
import tempfile
import time
from datetime import UTC, datetime, timedelta
from http.client import HTTPSConnection
from pathlib import Path
from subprocess import DEVNULL

import ax
import pytest
import stores
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
for variable in [name for name in os.environ if name.startswith("AX_") and name != "AX_TEST_PATIENCE"]:
    del os.environ[variable]
PATIENCE = int(os.environ.get("AX_TEST_PATIENCE", 120))
# Each has the token "secret-of-NAME". The second word is the atespace.
CALLERS = [f"{role}-{atespace}" for role in ["viewer", "user", "admin"] for atespace in ["a", "default", "all"]]


def until(probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def token(name):
    return f"secret-of-{name}"


class Authority:
    def __init__(self, folder, name):
        self.folder, self.key, self.name = folder, None, None
        self.file, _ = self.issue(name, f"CN={name}")

    def issue(self, file, subject, *names, days=1):
        """The paths of a certificate and its key. The first is the authority's own."""
        key, subject, now = (
            ec.generate_private_key(ec.SECP256R1()),
            x509.Name.from_rfc4514_string(subject),
            datetime.now(UTC),
        )
        is_own, self.key, self.name = self.key is None, self.key or key, self.name or subject
        start, end = now - timedelta(days=2), now + timedelta(days=days)
        draft = x509.CertificateBuilder(self.name, subject, key.public_key(), x509.random_serial_number(), start, end)
        draft = draft.add_extension(x509.BasicConstraints(ca=is_own, path_length=None), critical=True)
        if names:
            draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
        pem, paths = serialization.Encoding.PEM, (self.folder / f"{file}.pem", self.folder / f"{file}.key")
        paths[0].write_bytes(draft.sign(self.key, hashes.SHA256()).public_bytes(pem))
        paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        return paths

    def certify_server(self):
        self.issue("server", "CN=ax", x509.IPAddress(ipaddress.ip_address("127.0.0.1")))


class Server:
    def __init__(self, folder):
        self.folder, self.process, self.work = folder, None, folder / "work"
        self.work.mkdir()
        self.authority, self.messages = Authority(folder, "ca"), folder / "messages"
        self.authority.certify_server()
        self.env = {"AX_HOME": str(folder / "home"), "PATH": "/usr/bin:/bin"}
        self.env |= {name: os.environ[name] for name in ["OPENAI_BASE_URL", "OPENAI_API_KEY"]} | stores.KEYS
        digests = {name: hashlib.sha256(token(name).encode()).hexdigest() for name in [*CALLERS, "roleless"]}
        self.config = {
            "server": {"tls": {"cert_file": "server.pem", "key_file": "server.key"}},
            "auth": {"tokens": [{"name": name, "sha256": digest} for name, digest in digests.items()], "roles": []},
        } | stores.sections()
        for name in CALLERS:
            self.grant(f"token:{name}", *name.replace("all", "*").split("-"))

    def grant(self, subject, role, atespace):
        self.config["auth"]["roles"].append({"role": role, "atespaces": [atespace], "subjects": [subject]})

    def save(self, **keys):
        self.config |= keys
        (self.folder / "draft").write_text(json.dumps(self.config))
        (self.folder / "draft").replace(self.folder / "ax.yaml")

    def start(self, *flags, address="127.0.0.1:0", inside=()):
        """Returns whether it listens."""
        self.save()
        command = [*inside, os.environ["AX"], "serve", "--config", self.folder / "ax.yaml", "--addr", address, *flags]
        with open(self.messages, "w") as messages:
            self.process = subprocess.Popen(command, env=self.env, stdin=DEVNULL, stdout=messages, stderr=messages)
        until(lambda: "listening on" in self.said() or self.process.poll() is not None)
        if listening := re.search(r"listening on (\S+),", self.said()):
            self.address, self.url = listening[1], f"https://{listening[1]}"
        return bool(listening)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            assert "panicked" not in self.said(), self.said()

    def said(self):
        return self.messages.read_text()

    def ax(self, *arguments, code=0, input="", **variables):
        """The output of a command or, of one that is to fail, the errors. With no `code`, the whole process."""
        command, env = [os.environ["AX"], *map(str, arguments)], self.env | {k: str(v) for k, v in variables.items()}
        done = subprocess.run(
            command, env=env, cwd=self.work, input=input, capture_output=True, text=True, timeout=PATIENCE
        )
        assert code in (None, done.returncode), done
        return done if code is None else (done.stderr if code else done.stdout).strip()

    def owner(self, *arguments, **options):
        return self.ax("--config", self.folder / "ax.yaml", *arguments, **options)

    def remote(self, *arguments, atespace="a", **options):
        return self.ax(
            "--server", self.url, "-a", atespace, *arguments, **{"AX_CA_FILE": self.authority.file} | options
        )

    def by(self, name, *arguments, **options):
        return self.remote(*arguments, AX_TOKEN=token(name), **options)

    def apply(self, name, *manifests, **options):
        return self.by(name, "apply", "-f", "-", input=json.dumps({"items": manifests}), **options)

    def client(self, name, atespace="a"):
        return ax.Client(self.url, atespace=atespace, token=token(name), ca_file=self.authority.file)

    def log(self, run, atespace="a"):
        return [json.loads(line) for line in self.owner("events", run, "-a", atespace, "-o", "json").splitlines()]

    def http(self, name, method, path, body=None, headers=()):
        """The status and the body."""
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(self.authority.file)
        connection = HTTPSConnection(self.address, context=trust, timeout=PATIENCE)
        proof = {"Authorization": f"Bearer {token(name)}"} if name else {}
        connection.request(method, path, body, proof | {"Content-Type": "application/json"} | dict(headers))
        response = connection.getresponse()
        return response.status, response.read().decode()


def manifest(kind, name, spec, atespace="a"):
    key = "stringData" if kind == "Secret" else "spec"
    return {"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name, "atespace": atespace}, key: spec}


@pytest.fixture
def unstarted():
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        yield server
        server.stop()


@pytest.fixture
def server(unstarted):
    assert unstarted.start(), unstarted.said()
    return unstarted
