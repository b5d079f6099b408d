#!/usr/bin/env python3
"""Compares `ax run -- true` on a warm server with bubblewrap and runc making a like sandbox, as whole processes; and
5,000 Tasks, from `ax apply` to their ends, with as many starts of bubblewrap on all cores.

Usage: bench/start.py PATH_TO_AX. runc needs root.
"""

import os
import statistics
import subprocess
import sys
import time

from bundle import make_bundle
from local import local, manifest
from report import exit_code, figure, target

ROUNDS = 10
STARTS = 30
TASKS = 5000
BUBBLEWRAP = (
    "bwrap --unshare-all --unshare-user --die-with-parent --new-session --clearenv --ro-bind /usr /usr"
    " --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64"
    " --proc /proc --dev /dev --tmpfs /tmp --tmpfs /workspace --chdir /workspace /usr/bin/true"
)


def one_start() -> None:
    with local() as ax:
        make_bundle(ax.folder / "bundle", ["true"])
        runc = ["runc", f"--root={ax.folder}/runc", "run", "--bundle=bundle", f"ax-bench-{os.getpid()}"]
        ways = {"bubblewrap": BUBBLEWRAP.split(), "runc": runc, "ax run -- true": [ax.program, "run", "--", "true"]}
        times: dict[str, list[float]] = {way: [] for way in ways}
        ax("run", "--", "true")
        for _ in range(ROUNDS):
            for way, argv in ways.items():
                times[way] += [ax.seconds(argv) * 1000 for _ in range(STARTS)]
    bubblewrap, runc_ms, ours = (figure(way, statistics.median(samples), "ms") for way, samples in times.items())
    target("ax over bubblewrap", ours / bubblewrap, most=1.4)
    figure("runc over ax", runc_ms / ours)


def task_rate(count: int) -> float:
    with local() as ax:
        tasks = "\n---\n".join(manifest("Task", f"t{number}", command=["true"]) for number in range(count))
        ax("run", "--", "true")
        start = time.perf_counter()
        ax("apply", "-f", "-", "--wait", stdin=tasks.encode())
        return figure(f"{count} Tasks", count / (time.perf_counter() - start), "a second")


def many_starts() -> None:
    start = time.perf_counter()
    xargs = ["xargs", "-n1", f"-P{4 * len(os.sched_getaffinity(0))}", *BUBBLEWRAP.split()]
    subprocess.run(xargs, input=b"x\n" * TASKS, check=True)
    bubblewrap = figure("bubblewrap in parallel", TASKS / (time.perf_counter() - start), "a second")
    few, many = task_rate(TASKS // 10), task_rate(TASKS)
    target("ax over bubblewrap", many / bubblewrap, least=1)
    target("cost of ten times the Tasks", 10 * few / many, most=12)


if __name__ == "__main__":
    one_start()
    many_starts()
    sys.exit(exit_code())
