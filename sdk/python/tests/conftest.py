"""Each test gets a server of its own, from the binary in AX."""

import asyncio
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import AsyncExitStack
from pathlib import Path

import ax
import pytest
import stores
from harnesses import harness, installed_sdk  # noqa: F401
from scripted import Model
from waiting import until
from webhook import hook  # noqa: F401

ROOT = Path(__file__).resolve().parents[3]
BINARY = os.path.abspath(os.environ.get("AX", ROOT / "target/debug/ax"))
# A shell starts a background job with SIGINT ignored, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Rig:
    def __init__(self, folder):
        self.folder, self.root, self.binary = folder, ROOT, BINARY
        self.config = folder / "ax.yaml"
        self.stores = stores.sections()
        self.config.write_text(json.dumps(self.stores))
        self._start_on_stores()
        self.client = ax.Client()
        self.ports, self._processes = {}, []

    def _start_on_stores(self):
        """An ax.yaml that is only found cannot name a database. Clients that find it then share this server."""
        if self.stores:
            self.ax("--config", self.config, "daemon", "start")

    def ax(self, *arguments, check=True):
        return subprocess.run([BINARY, *arguments], capture_output=True, text=True, check=check).stdout

    def socket(self):
        return json.loads(self.ax("daemon", "start", "-o", "json"))["socket"]

    def kill_server(self):
        pid = json.loads(self.ax("daemon", "status", "-o", "json"))["pid"]
        gone = os.pidfd_open(pid)
        signal.pidfd_send_signal(gone, signal.SIGKILL)
        assert select.select([gone], [], [], 60)[0]
        os.close(gone)
        self._start_on_stores()

    def stop_server(self):
        self.ax("daemon", "stop")
        self._start_on_stores()

    def register(self, port, *ids):
        self.ports |= dict.fromkeys(ids, port)
        agents = [{"id": id, "address": f"127.0.0.1:{port}"} for id, port in self.ports.items()]
        self.config.write_text(json.dumps({"registry": {"remote_agents": agents}} | self.stores))

    def spawn(self, *command, **options):
        process = subprocess.Popen([str(word) for word in command], text=True, **options)
        self._processes.append(process)
        return process

    def python(self, *arguments, **options):
        return self.spawn(sys.executable, *arguments, **options)

    def agent(self, id, *command):
        """Starts a program that serves an agent. `{port}` is where it ran before, if it did."""
        log = self.folder / f"{id}.log"
        with log.open("w") as stderr:
            port = self.ports.get(id, 0)
            process = self.spawn(*(str(word).format(port=port) for word in command), stderr=stderr)
        until(lambda: "Serving on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        self.register(re.search(r"Serving on \S+:(\d+)", log.read_text())[1], id)
        return process

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
        self.client.close()
        self.ax("daemon", "stop", check=False)


@pytest.fixture
def on_sqlite(monkeypatch):
    """For a test whose client starts the server, since an ax.yaml that is only found cannot name a database."""
    monkeypatch.setattr(stores, "sections", dict)


@pytest.fixture
def rig(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="ax-python-") as name:
        for variable in list(os.environ):
            if re.match("AX_|OPENAI_|ANTHROPIC_|GEMINI_|GOOGLE_|LANGSMITH_|LANGCHAIN_", variable):
                monkeypatch.delenv(variable)
        folder = Path(name, "work")
        folder.mkdir()
        monkeypatch.setenv("AX", BINARY)
        monkeypatch.setenv("AX_HOME", f"{name}/home")
        monkeypatch.setenv("PYTHONPATH", f"{ROOT}/sdk/python/src:{ROOT}/sdk/python/tests")
        monkeypatch.chdir(folder)
        rig = Rig(folder)
        yield rig
        rig.close()


@pytest.fixture
def client(rig):
    return rig.client


@pytest.fixture
def box(client):
    return client.sandbox()


@pytest.fixture
def model(rig, monkeypatch):
    with Model() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "scripted")
        yield model


@pytest.fixture(scope="session")
def loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(120)


@pytest.fixture
def serve(rig, loop):
    """Serves agents from this process, by their ids."""
    stack = AsyncExitStack()
    yield lambda **agents: rig.register(loop(stack.enter_async_context(ax.serving(agents, port=0))), *agents)
    loop(stack.aclose())
