"""Runs Tasks, Sandboxes and batches on a cluster under faults that a seed chooses, and checks the guarantees.

Exits with 1 if one is broken. The seed fixes the faults and their times; what they hit also depends on scheduling.
"""

import argparse
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import ax
from machine import PATIENCE, until
from world import World

from .faults import Storm
from .jobs import Batch, Box, Finding, Job, Task
from .servers import KeyFile, Server
from .stores import S3, Postgres

USERS: list[type[Job]] = [Task, Task, Box, Box, Batch]
AUDIT = Path(__file__).parents[2] / "cluster/audit.sql"
KEY_IN_USE = "SELECT value::jsonb->>'inUse' FROM ax.settings WHERE name = 'keys'"
# Epoch 1 is a run's creation, which needs no lease.
WRONG_WRITERS = """
    SELECT run, seq FROM (
        SELECT *, lag(epoch) OVER own AS last_epoch, lag(writer) OVER own AS last_writer FROM public.audit
        WINDOW own AS (PARTITION BY key ORDER BY seq)
    ) writes WHERE epoch > 1 AND writer IS DISTINCT FROM holder
        OR epoch < last_epoch OR epoch = last_epoch AND writer <> last_writer"""


class Round:
    """Three servers on a new database, and their users."""

    def __init__(self, program: str, folder: Path, postgres: Postgres, seed: int) -> None:
        self.program, self.postgres, self.database, self.world = program, postgres, f"seed{seed}", World()
        folder.mkdir()
        key = KeyFile(folder / "key", lambda: self.query(KEY_IN_USE))
        postgres.query("postgres", f"CREATE DATABASE {self.database}")
        self.servers = [
            Server(program, folder / name, self.database, role, 8495 + index)
            for index, (name, role) in enumerate([("api", "api"), ("one", "both"), ("two", "both")])
        ]
        self.query(AUDIT.read_text())
        self.clients = [ax.Client(f"unix:{server.socket}") for server in self.servers]
        self.storm = Storm(postgres, key, self.servers, random.Random(seed))
        self.jobs: list[Job] = []
        self.is_over = threading.Event()
        self.users = [threading.Thread(target=self.use, args=user, daemon=True) for user in enumerate(USERS)]
        self.users.append(threading.Thread(target=self.keep_collecting, daemon=True))

    def query(self, sql: str) -> list[str]:
        return self.postgres.query(self.database, sql)

    def command(self, *arguments: str) -> bool:
        argv = [self.program, *arguments, "--server", f"unix:{random.choice(self.servers).socket}"]
        with suppress(subprocess.TimeoutExpired):
            return subprocess.run(argv, capture_output=True, timeout=PATIENCE).returncode == 0
        return False

    def use(self, user: int, kind: type[Job]) -> None:
        for number in itertools.takewhile(lambda _: not self.is_over.is_set(), itertools.count()):
            job = kind(f"{kind.__name__.lower()}{user}x{number}", self.clients, self.world)
            self.jobs.append(job)
            try:
                job.work()
            except Exception as error:
                job.error = f"{traceback.extract_tb(error.__traceback__)[1].line} raised {error!r}"
            job.is_done = True

    def keep_collecting(self) -> None:
        while not self.is_over.wait(5):
            self.command("gc")

    def play(self, options: argparse.Namespace, count: int) -> Counter[str]:
        for user in self.users:
            user.start()
        if options.lose_commits:
            self.postgres.keep_copy()
            until("no run ends", lambda: any(job.is_done for job in self.jobs))
            self.is_over.set()
            self.postgres.go_back_to_copy()
            return Counter()
        faults = self.storm.blow(count, options.rate)
        self.is_over.set()
        with suppress(TimeoutError):
            until("", lambda: not any(user.is_alive() for user in self.users))
        return faults

    def check_jobs(self) -> Iterator[Finding]:
        for job in list(self.jobs):
            try:
                yield from ((guarantee, f"{job.name}: {what}") for guarantee, what in job.check())
            except ax.Error as error:
                yield 1, f"{job.name} cannot be read: {error!r}"

    def check_servers(self) -> Iterator[Finding]:
        yield from ((5, error) for error in self.storm.errors)
        if wrong := self.query(WRONG_WRITERS):
            yield 2, f"these events had a writer without the lease, or two in one epoch: {wrong[:5]}"
        for server in self.servers:
            if server.odd_exits or "panicked" in server.log.read_text():
                yield 5, f"{server.name} has panicked, or ended with one of {server.odd_exits}"

    def check_rest(self) -> Iterator[Finding]:
        def is_emptied() -> bool:
            commands = [("delete", "tasks", "--all"), ("delete", "sandboxes", "--all"), ("gc",)]
            left = "SELECT 1 FROM ax.runs UNION ALL SELECT 1 FROM ax.packs"
            return all(self.command(*command) for command in commands) and not self.query(left)

        waits: list[tuple[int, str, Callable[[], bool]]] = [
            (9, "every run has ended, and one is still held", lambda: not self.query("SELECT 1 FROM ax.leases")),
            (5, "deleting every run left events or files", is_emptied),
            (9, "every run is gone, and a sandbox is left", lambda: not any(map(Server.has_sandbox, self.servers))),
        ]
        for guarantee, what, holds in waits:
            try:
                until(what, holds)
            except TimeoutError:
                yield guarantee, what


def play_round(options: argparse.Namespace, folder: Path, postgres: Postgres, seed: int, count: int) -> Counter[str]:
    """Returns the faults by kind. What the workload did and what the checker found is printed."""
    round, start = Round(options.ax, folder, postgres, seed), time.monotonic()
    try:
        faults = round.play(options, count)
        found = [*round.check_jobs(), *round.check_servers()]
        found = found or list(round.check_rest())
    finally:
        for server in round.servers:
            server.retire()
    work = sum((job.counts for job in round.jobs), Counter[str]())
    work["seconds of the slowest drain"] = int(max(server.slowest_stop for server in round.servers))
    print(f"seed {seed}: {faults.total()} faults in {time.monotonic() - start:.0f}s; {listed(work)}", flush=True)
    for guarantee, what in found:
        print(f"seed {seed}: guarantee {guarantee} is broken: {what}", flush=True)
    if found and options.keep:
        kept = options.keep / round.database
        shutil.copytree(folder, kept, ignore=shutil.ignore_patterns("home"), dirs_exist_ok=True)
        events = "SELECT name, seq, to_timestamp(time / 1e6), body FROM ax.events JOIN ax.runs ON run = key"
        (kept / "events").write_text("\n".join(round.query(f"{events} ORDER BY key, seq")))
    postgres.query("postgres", f"DROP DATABASE {round.database} WITH (FORCE)")
    shutil.rmtree(folder, ignore_errors=True)
    options.findings += len(found)
    return faults


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("ax", type=os.path.abspath, help="the binary")
    parser.add_argument("--cluster", action="store_true", required=True)
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    parser.add_argument("--faults", type=int, default=1000, help="rounds go on until this many have hit")
    parser.add_argument("--each", type=int, default=500, help="faults in a round")
    parser.add_argument("--rate", type=float, default=10, help="faults that are tried in a second")
    parser.add_argument("--keep", type=Path, help="a folder for the servers' logs and the events of rounds that fail")
    parser.add_argument("--lose-commits", action="store_true", help="break guarantee 1, to see the checker fail")
    parser.set_defaults(findings=0)
    options, faults = parser.parse_args(), Counter[str]()
    warnings.simplefilter("ignore", ax.ProcessesLost)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        folder.chmod(0o755)
        os.environ.update(AX=options.ax, AX_HOME=str(folder / "client"))
        s3, postgres = S3(folder / "s3"), Postgres(folder / "postgres")
        s3.until_writable()
        for seed in itertools.count(options.seed):
            count = min(options.each, options.faults - faults.total())
            faults += play_round(options, folder / str(seed), postgres, seed, count)
            if faults.total() >= options.faults or options.lose_commits:
                break
        s3.process.kill()
        postgres.stop(cleanly=False)
    print(f"{faults.total()} faults, {options.findings} findings; {listed(faults)}")
    return 1 if options.findings else 0


sys.exit(main())
