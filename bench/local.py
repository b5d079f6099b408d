"""A local server for one benchmark, in a folder of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Local:
    program: str
    folder: Path
    env: dict[str, str]

    def __call__(self, *arguments: str, stdin: bytes = b"") -> str:
        """The output of an ax command that must succeed."""
        argv = [self.program, *arguments]
        if stdin:
            return subprocess.check_output(argv, env=self.env, cwd=self.folder, input=stdin).decode()
        return subprocess.check_output(argv, env=self.env, cwd=self.folder, stdin=subprocess.DEVNULL).decode()

    def json(self, *arguments: str) -> Any:
        return json.loads(self(*arguments, "-o", "json"))

    def seconds(self, argv: Sequence[str]) -> float:
        """How long any program takes, from its start to its exit."""
        silent = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
        start = time.perf_counter()
        status = os.waitpid(os.posix_spawnp(argv[0], list(argv), self.env, file_actions=silent), 0)[1]
        elapsed = time.perf_counter() - start
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), argv)
        return elapsed


@contextmanager
def local() -> Iterator[Local]:
    """Uses the binary that the first argument names. Data goes under TMPDIR, which should be a real disk."""
    with tempfile.TemporaryDirectory() as folder:
        ax = Local(os.path.abspath(sys.argv[1]), Path(folder), os.environ | {"AX_HOME": f"{folder}/home"})
        try:
            yield ax
        finally:
            subprocess.run([ax.program, "daemon", "stop"], env=ax.env, cwd=folder, check=False, capture_output=True)
