"""A local server for one benchmark, in a folder of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ax import Client

PROGRAM = os.path.abspath(sys.argv[1])


def until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 600
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)


@dataclass
class Local:
    program: str
    folder: Path
    env: dict[str, str]

    def __call__(self, *arguments: str, stdin: bytes = b"") -> str:
        """The output of an ax command that must succeed."""
        argv = [self.program, *(["--config=ax.yaml"] if (self.folder / "ax.yaml").exists() else []), *arguments]
        if stdin:
            return subprocess.check_output(argv, env=self.env, cwd=self.folder, input=stdin).decode()
        return subprocess.check_output(argv, env=self.env, cwd=self.folder, stdin=subprocess.DEVNULL).decode()

    def json(self, *arguments: str) -> Any:
        return json.loads(self(*arguments, "-o", "json"))

    def apply(self, kind: str, name: str, **spec: object) -> None:
        self("apply", "-f", "-", stdin=manifest(kind, name, **spec).encode())

    def socket(self) -> str:
        return str(self.json("daemon", "start")["socket"])

    def pid(self) -> int:
        return int(self.json("daemon", "start")["pid"])

    def client(self) -> Client:
        """A client of the Python SDK."""
        os.environ.update(self.env, AX=self.program)
        return Client()

    def load(self, *arguments: object) -> list[str]:
        """A command of the Rust client, which is built beside ax."""
        return [f"{self.program}-load", self.socket(), *map(str, arguments)]

    def median_ms(self, *arguments: str, rounds: int = 31) -> float:
        return 1000 * statistics.median(self.seconds([self.program, *arguments]) for _ in range(rounds))

    def seconds(self, argv: Sequence[str]) -> float:
        """How long any program takes, from its start to its exit."""
        silent = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
        start = time.perf_counter()
        status = os.waitpid(os.posix_spawnp(argv[0], list(argv), self.env, file_actions=silent), 0)[1]
        elapsed = time.perf_counter() - start
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), argv)
        return elapsed


def manifest(kind: str, name: str, **spec: object) -> str:
    return json.dumps({"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})


@contextmanager
def local(config: object = None) -> Iterator[Local]:
    """Uses the binary that the first argument names. Data goes under TMPDIR, which should be a real disk."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if config:
            Path("ax.yaml").write_text(json.dumps(config))
        ax = Local(PROGRAM, Path(folder), os.environ | {"AX_HOME": f"{folder}/home"})
        try:
            yield ax
        finally:
            subprocess.run([ax.program, "daemon", "stop"], env=ax.env, cwd=folder, check=False, capture_output=True)
