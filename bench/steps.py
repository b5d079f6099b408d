#!/usr/bin/env python3
"""Compares durable steps of 1 KiB with Restate, DBOS, LangGraph and the disk, on SQLite and on PostgreSQL.

Usage: bench/steps.py PATH_TO_AX. Each figure is the median of three, each on new data.
"""

import glob
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from local import local, until
from report import exit_code, figure, target

HERE = Path(__file__).parent.resolve()
RECORD = str(HERE / "peers/record.py")
PEERS_PYTHON = str(HERE.parent / ".cache/peers/python/bin/python")
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@contextmanager
def postgres() -> Iterator[str]:
    """A new cluster, with the settings that it comes with."""
    programs = Path(max(glob.glob("/usr/lib/postgresql/*/bin")))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
            quiet["user"] = "postgres"
        subprocess.run([programs / "initdb", "-Ddata", "-Ubench", "-Atrust", "-EUTF8"], check=True, **quiet)
        with subprocess.Popen(
            [programs / "postgres", "-Ddata", "-h127.0.0.1", "-p", port, "-k", ""], **quiet
        ) as server:
            try:
                until(lambda: subprocess.call([programs / "pg_isready", "-h127.0.0.1", "-p", port], **quiet) == 0)
                yield f"postgresql://bench@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGINT)


def peer(library: str, runs: int, steps: int, *dsn: str) -> float:
    argv, env = [PEERS_PYTHON, RECORD, library, str(runs), str(steps), *dsn], dict(os.environ)
    if library == "restate":
        argv = [*LOOPBACK_ONLY, *argv]
        env |= {"RESTATE_BIND_IP": "127.0.0.1", "RESTATE_ADVERTISED_HOST": "127.0.0.1", "RESTATE_LOGGING": "ERROR"}
        env |= {"RESTATE_LISTEN_MODE": "tcp", "RESTATE_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
    return float(subprocess.check_output(argv, env=env).split()[-1])


def rust(runs: int, steps: int, size: int = 1024, dsn: str = "") -> float:
    with local({"eventlog": {"postgres": {"dsn": dsn}}} if dsn else None) as ax:
        return float(subprocess.check_output(ax.load("steps", runs, steps, size)))


def python(way: str, runs: int, steps: int) -> float:
    with local() as ax:
        env = ax.env | {"AX": ax.program, "PYTHONPATH": str(HERE.parent / "sdk/python/src")}
        return float(subprocess.check_output([sys.executable, RECORD, way, str(runs), str(steps)], env=env))


def on_postgres(measure: Callable[[str], float]) -> float:
    with postgres() as dsn:
        return measure(dsn)


def rate(what: str, measure: Callable[[], float]) -> float:
    return figure(what, statistics.median(measure() for _ in range(3)), "steps/s")


def main() -> int:
    print("One run")
    disk = rate("the disk", lambda: peer("floor", 1, 2000))
    best = max(
        rate("Restate", lambda: peer("restate", 1, 1000)),
        rate("DBOS on SQLite", lambda: peer("dbos", 1, 1000)),
        rate("DBOS on PostgreSQL", lambda: on_postgres(lambda dsn: peer("dbos", 1, 1000, dsn))),
        rate("LangGraph", lambda: peer("langgraph", 1, 1000)),
    )
    usual = rate("ax, Rust", lambda: rust(1, 5000))
    target("against the best peer", usual / best, least=3)
    target("share of the disk's limit", usual / disk, least=0.6)
    target("against the best peer", rate("ax, Python", lambda: python("ax_sync", 1, 3000)) / best, least=1.5)
    longer = rate("ax, Rust, ten times the steps", lambda: rust(1, 50_000))
    larger = rate("ax, Rust, steps of 10 KiB", lambda: rust(1, 5000, 10_240))
    target("cost of ten times the steps", 10 * usual / longer, most=12)
    target("cost of ten times the size", usual / larger, most=10)

    print("64 runs")
    rate("the disk", lambda: peer("floor", 64, 300))
    restate = rate("Restate", lambda: peer("restate", 64, 100))
    target("against Restate", rate("ax, Rust", lambda: rust(64, 1000)) / restate, least=10)
    target("against Restate", rate("ax, Python", lambda: python("ax_async", 64, 200)) / restate, least=1)
    dbos = rate("DBOS on PostgreSQL", lambda: on_postgres(lambda dsn: peer("dbos", 64, 50, dsn)))
    ours = rate("ax on PostgreSQL, Rust", lambda: on_postgres(lambda dsn: rust(64, 500, dsn=dsn)))
    target("against DBOS", ours / dbos, least=10)
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
