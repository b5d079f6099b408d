"""The servers that the tests start. No SDK is ever left with its own default address."""

import json
import os
import re
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import stores

T = TypeVar("T")
ROOT = Path(__file__).resolve().parents[2]
BINARY = os.path.abspath(os.environ.get("AX", ROOT / "target/debug/ax"))
IS_OLD_SDK = version("e2b") == "2.31.0"


def until(condition: Callable[[], T], seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Server:
    """A server in `folder`, which commands start on demand. With `address` it is one that runs already."""

    def __init__(self, folder: Path, config: dict[str, Any] | None = None, address: str | None = None) -> None:
        self.folder, self.processes = folder, list[subprocess.Popen[str]]()
        self.env = {"AX_HOME": str(folder / "home"), "PATH": os.environ["PATH"]} | stores.KEYS
        self.flags = ["--server", address] if address else ["--config", str(folder / "ax.yaml")]
        (folder / "ax.yaml").write_text(json.dumps((config or {}) | stores.sections()))

    def run(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        flags = [] if "--server" in arguments else self.flags
        command = [BINARY, *flags, *arguments]
        return subprocess.run(command, env=self.env | variables, capture_output=True, text=True, timeout=120)

    def ax(self, *arguments: str, **variables: str) -> str:
        done = self.run(*arguments, **variables)
        assert done.returncode == 0, done
        return done.stdout

    def get(self, sandbox: Any) -> Any:
        return json.loads(self.ax("get", f"sandbox/{sandbox.sandbox_id}", "-o", "json"))

    def events(self, sandbox: Any, kind: str, *flags: str) -> list[Any]:
        lines = self.ax("events", f"sandbox/{sandbox.sandbox_id}", "-o", "json", *flags).splitlines()
        return [event for event in map(json.loads, lines) if event["type"] == kind]

    def spawn(self, *arguments: str, **options: Any) -> subprocess.Popen[str]:
        self.processes.append(subprocess.Popen([BINARY, *self.flags, *arguments], env=self.env, text=True, **options))
        return self.processes[-1]

    def relay(self) -> dict[str, str]:
        """Starts `ax e2b` alone, and returns the variables that it prints."""
        process, variables = self.spawn("e2b", stdout=subprocess.PIPE), dict[str, str]()
        while "E2B_DEBUG" not in variables:
            assert process.stdout
            word, assignment = shlex.split(process.stdout.readline())
            assert word == "export"
            variables.update([assignment.split("=", 1)])
        return variables

    def serve(self) -> int:
        """Starts `ax serve`, and returns its port."""
        messages = self.folder / "messages"
        with messages.open("w") as file:
            process = self.spawn("serve", "--addr", "127.0.0.1:0", stderr=file)
        until(lambda: "listening on" in messages.read_text() or process.poll() is not None)
        listening = re.search(r"listening on \S+:(\d+),", messages.read_text())
        assert listening, messages.read_text()
        return int(listening[1])

    def crash(self) -> None:
        server = os.pidfd_open(json.loads(self.ax("daemon", "status", "-o", "json"))["pid"])
        signal.pidfd_send_signal(server, signal.SIGKILL)
        assert select.select([server], [], [], 60)[0]
        os.close(server)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            with process:
                process.kill()
        if "--config" in self.flags:
            self.run("daemon", "stop")


def options(variables: dict[str, str]) -> dict[str, str]:
    """What the variables of `ax e2b` say, as the SDK's arguments."""
    return {name: variables[f"E2B_{name.upper()}"] for name in ["api_key", "api_url", "sandbox_url", "domain"]}
