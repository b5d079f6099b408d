#!/usr/bin/env python3
"""Measures a million suspended Tasks, a thousand idle sandboxes and ten thousand followers.

Usage: bench/scale.py PATH_TO_AX [suspended|idle|followers]. Needs 3 GiB of disk.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import grpc
from ax import _proto
from ax._server import PLAIN_OPTIONS
from local import Local, local, manifest, until
from report import exit_code, figure, target

SUSPENDED, SANDBOXES, FOLLOWERS = 1_000_000, 1000, 10_000
# The longest time between two measurements of an idle sandbox's disk.
QUIET_SECONDS = 160


def kib(pid: int, key: str = "Pss") -> int:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split(f"\n{key}:")[1].split()[0])


def descendants(pid: int) -> list[int]:
    children = [int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def timings(ax: Local, count: int) -> dict[str, float]:
    def start() -> float:
        ax("daemon", "stop")
        return 1000 * ax.seconds([ax.program, "daemon", "start"])

    def wake(number: int) -> float:
        return 1000 * sum(ax.seconds([ax.program, verb, f"t{number}"]) for verb in ("resume", "wait"))

    started = statistics.median(start() for _ in range(15))
    with grpc.insecure_channel(f"unix:{ax.socket()}", PLAIN_OPTIONS) as channel:
        request, pages = _proto.ListRequest(kind="task", page_size=100), []
        for _ in range(31):
            before = time.perf_counter()
            channel.unary_unary("/ax.v1.Ax/List", _proto.ListRequest.SerializeToString, bytes)(request)
            pages.append(1000 * (time.perf_counter() - before))
    times = {
        "get": ax.median_ms("get", f"t{count // 2}"),
        "first page": statistics.median(pages),
        "resume to its end": statistics.median(map(wake, range(count - 1, count // 2, -count // 62))),
        "server start": started,
    }
    return {what: figure(f"{what}, with {count:,}", value, "ms") for what, value in times.items()}


def suspended() -> None:
    with local() as ax:
        subprocess.check_output(ax.load("fill", 0, 1000))
        few, processes = timings(ax, 1000), len(descendants(ax.pid()))
        figure("applied", float(subprocess.check_output(ax.load("fill", 1000, SUSPENDED))), "a second")
        filled = kib(ax.pid(), "Rss")
        for what, value in timings(ax, SUSPENDED).items():
            target(f"{what}, over that with 1,000", value / few[what], most=2)
        target("the server's memory, MiB", max(filled, kib(ax.pid(), "Rss")) / 1024, most=256)
        target("processes, beyond those with 1,000", len(descendants(ax.pid())) - processes, most=0)
        figure("disk for each", sum(log.stat().st_size for log in ax.folder.glob("home/log.*")) / SUSPENDED, "bytes")


def idle() -> None:
    with local({"sandbox": {"max_tasks": SANDBOXES}}) as ax:
        ax("run", "--", "true")
        server = ax.pid()
        before = kib(server)
        tasks = (manifest("Task", f"t{number}", command=["sleep", "9999"]) for number in range(SANDBOXES))
        ax("apply", "-f", "-", stdin="\n---\n".join(tasks).encode())

        def commands() -> set[int]:
            return {pid for pid in descendants(server) if Path(f"/proc/{pid}/comm").read_text() == "sleep\n"}

        until(lambda: len(commands()) == SANDBOXES)
        time.sleep(15)
        ours = sum(map(kib, {server, *descendants(server)} - commands())) - before
        target("memory of an idle sandbox, MiB", ours / SANDBOXES / 1024, most=2)
        used = cpu_seconds(server)
        time.sleep(QUIET_SECONDS)
        target("the server's CPU, percent of a core", (cpu_seconds(server) - used) / QUIET_SECONDS * 100, most=1)
        ax("delete", "--all")


def followers() -> None:
    with local() as ax:
        subprocess.check_output(ax.load("fill", 0, 100))
        with subprocess.Popen(ax.load("follow", FOLLOWERS, 100), stdout=subprocess.PIPE) as clients:
            assert clients.stdout
            before = kib(ax.pid())
            clients.stdout.readline()
            time.sleep(1)
            target("the server's memory for a follower, KiB", (kib(ax.pid()) - before) / FOLLOWERS, most=64)
            ax("resume", "--all")
            target("followers that missed something", FOLLOWERS - int(clients.stdout.readline()), most=0)


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for part in (suspended, idle, followers):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            os.sync()
            part()
    sys.exit(exit_code())
