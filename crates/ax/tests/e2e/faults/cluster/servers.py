"""A server of the cluster, under a supervisor that starts it again whenever it ends."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from machine import has_sandbox, until

from .links import Link
from .stores import BUCKET, BUCKET_KEYS, S3, Postgres

LEASE = 2
# It exits with 1 if it cannot start, or has lost its lease for good. SIGTERM ends it before it has a handler.
EXPECTED_EXITS = (0, 1, -signal.SIGKILL, -signal.SIGTERM)


class KeyFile:
    """The cluster's key, in one file that all servers read."""

    def __init__(self, path: Path, name_in_use: Callable[[], list[str]]) -> None:
        self.path, self.name_in_use = path, name_in_use
        self.keys = [os.urandom(32).hex()]
        self.old_name: list[str] = []
        self._write()

    def _write(self) -> None:
        self.path.with_suffix(".new").write_text("\n".join(self.keys))
        self.path.with_suffix(".new").rename(self.path)

    def rotate(self) -> bool:
        """Takes the next step of a rotation, if it is due: adds a new key, or removes the old one."""
        try:
            in_use = self.name_in_use()
        except AssertionError:
            return False
        if len(self.keys) == 1:
            self.keys, self.old_name = [os.urandom(32).hex(), *self.keys], in_use
        elif in_use != self.old_name:
            self.keys.pop()
        else:
            return False
        self._write()
        return True


class Server:
    def __init__(self, program: str, folder: Path, database: str, role: str, port: int) -> None:
        self.name, self.folder, self.log = folder.name, folder, folder / "log"
        self.to_database, self.to_bucket, self.from_peers = Link(Postgres.PORT), Link(S3.PORT), Link(port)
        dsn = f"postgres://ax@127.0.0.1:{self.to_database.port}/{database}?application_name={self.name}"
        config = {
            "eventlog": {"postgres": {"dsn": dsn}},
            "snapshots": {"s3": {"bucket": BUCKET, "endpoint": f"http://127.0.0.1:{self.to_bucket.port}"}},
            "cluster": {"key_file": "../key", "address": f"127.0.0.1:{port}", "lease": f"{LEASE}s", "role": role},
        }
        folder.mkdir()
        (folder / "ax.yaml").write_text(json.dumps(config))
        flags = f"--config ax.yaml --addr 127.0.0.1:0 --name {self.name} --advertise 127.0.0.1:{self.from_peers.port}"
        self.argv = [program, "serve", *flags.split()]
        self.odd_exits: list[int] = []
        self.slowest_stop = 0.0
        self.may_run, self.is_retired = threading.Event(), False
        self.may_run.set()
        self._launch()
        self.supervisor = threading.Thread(target=self._supervise, daemon=True)
        self.supervisor.start()
        self.socket: Path = until(f"{self.name} does not start", lambda: next(folder.glob("home/*/*/ax.sock"), None))

    def _launch(self) -> None:
        env = {"PATH": os.environ["PATH"], "AX_HOME": str(self.folder / "home")} | BUCKET_KEYS
        with open(self.log, "a") as log:
            self.process = subprocess.Popen(self.argv, cwd=self.folder, env=env, stdout=log, stderr=log)

    def _supervise(self) -> None:
        while True:
            if (code := self.process.wait()) not in EXPECTED_EXITS:
                self.odd_exits.append(code)
            time.sleep(0.1 if code > 0 else 0)
            self.may_run.wait()
            if self.is_retired:
                return
            self._launch()

    def is_up(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(str(self.socket)) == 0

    def has_sandbox(self) -> bool:
        return has_sandbox(self.process.pid)

    def end(self, how: signal.Signals, downtime: float = 0) -> bool:
        if not self.is_up():
            return False
        process = self.process
        self.may_run.clear()
        process.send_signal(how)
        start = time.monotonic()
        try:
            until(f"{self.name} does not stop", lambda: process.poll() is not None)
            self.slowest_stop = max(self.slowest_stop, time.monotonic() - start)
            time.sleep(downtime)
        finally:
            self.may_run.set()
        return True

    def pause(self, seconds: float) -> bool:
        if not self.is_up():
            return False
        process = self.process
        process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        process.send_signal(signal.SIGCONT)
        return True

    def retire(self) -> None:
        self.is_retired = True
        while self.supervisor.is_alive():
            self.process.kill()
            self.supervisor.join(0.1)
        for link in (self.to_database, self.to_bucket, self.from_peers):
            link.close()
