#!/usr/bin/env python3
"""Compares a live fork of a Sandbox, 8 ways, with runsc's own checkpoint and 8 restores that run a command.

Usage: bench/live_forks.py PATH_TO_AX. runsc needs root.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bundle import make_bundle
from local import Local, local
from report import exit_code, figure, target

WAYS = 8
ROUNDS = 3
HOLD = ["python3", "-c", "import os, time; heap = os.urandom(16 << 20); open('/dev/shm/up', 'w'); time.sleep(1e6)"]
UNTIL_UP = ["sh", "-c", "until [ -e /dev/shm/up ]; do sleep 0.05; done"]


def with_ax(ax: Local) -> float:
    with ax.client() as client, client.sandbox(runtime="gvisor") as box, ThreadPoolExecutor(WAYS) as pool:
        box.start(HOLD)
        box.exec(UNTIL_UP).check()
        start = time.perf_counter()
        forks = box.fork(count=WAYS, live=True)
        list(pool.map(lambda fork: fork.exec(["true"]).check(), forks))
        elapsed = time.perf_counter() - start
        for fork in forks:
            fork.delete()
        return elapsed


def with_runsc(ax: Local, image: str) -> float:
    """runsc's checkpoint ends its sandbox, so the source is restored too, as it is in ax. Nothing is synced.

    Both use gVisor's default platform. runsc compresses its checkpoint, and ax leaves that to its snapshot store.
    """
    runsc = ["runsc", f"--root={ax.folder}/runsc", "--network=none", "--ignore-cgroups"]
    names = [f"fork-{number}" for number in range(WAYS + 1)]

    def restore(name: str) -> None:
        ax.seconds([*runsc, "restore", "--detach", f"--image-path={image}", "--bundle=bundle", name])
        ax.seconds([*runsc, "exec", name, "true"])

    ax.seconds([*runsc, "run", "--detach", "--bundle=bundle", "source"])
    try:
        ax.seconds([*runsc, "exec", "source", *UNTIL_UP])
        start = time.perf_counter()
        ax.seconds([*runsc, "checkpoint", f"--image-path={image}", "source"])
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(restore, names))
        return time.perf_counter() - start
    finally:
        for name in ["source", *names]:
            ax.seconds([*runsc, "delete", "--force", name])


def main() -> int:
    with local() as ax:
        make_bundle(ax.folder / "bundle", HOLD)
        rounds = [(with_runsc(ax, f"image-{number}"), with_ax(ax)) for number in range(ROUNDS)]
    theirs, ours = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    runsc_ms = figure("runsc", theirs, "ms")
    target("ax over runsc", figure("ax", ours, "ms") / runsc_ms, most=1.3)
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
