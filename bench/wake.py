#!/usr/bin/env python3
"""Compares the first byte from a suspended Task with `runsc restore` of the same server, at the 95th percentile.

Usage: bench/wake.py PATH_TO_AX. runsc needs root.
"""

import statistics
import subprocess
import sys
import time

from bundle import make_bundle
from local import Local, local
from report import exit_code, figure, target
from service import build, request

ROUNDS = 40


def slowest(what: str, seconds: list[float]) -> float:
    return figure(what, 1000 * statistics.quantiles(seconds, n=20)[-1], "ms")


def wakes(ax: Local) -> list[float]:
    ax.apply("Workspace", "w", local={"path": str(ax.folder / "files")})
    ax.apply("Gateway", "in", listeners=[{"port": 8080}])
    ax.apply("Task", "t", command=["./service"], workspaces=[{"name": "w"}], gateway={"name": "in"})
    socket, times = ax.socket(), []
    for _ in range(5 * ROUNDS):
        ax("suspend", "t")
        time.sleep(0.05)
        times.append(request(socket, "t"))
    return times


def restores(ax: Local) -> list[float]:
    """Until the command returns, with no request, so this flatters runsc."""
    make_bundle(ax.folder / "bundle", [str(ax.folder / "files/service")], ax.folder / "files")
    runsc = ["runsc", f"--root={ax.folder}/runsc", "--network=none", "--platform=ptrace", "--ignore-cgroups"]
    times = []
    ax.seconds([*runsc, "run", "--detach", "--bundle=bundle", "first"])
    time.sleep(1)
    ax.seconds([*runsc, "checkpoint", "--image-path=image", "first"])
    subprocess.run([*runsc, "delete", "--force", "first"], check=True)
    for _ in range(ROUNDS):
        times.append(ax.seconds([*runsc, "restore", "--detach", "--image-path=image", "--bundle=bundle", "again"]))
        subprocess.run([*runsc, "delete", "--force", "again"], check=True)
    return times


if __name__ == "__main__":
    with local() as server:
        build(server.folder / "files")
        ours = slowest("ax, from suspended to the first byte", wakes(server))
        target("runsc over ax", slowest("runsc restore", restores(server)) / ours, least=10)
    sys.exit(exit_code())
