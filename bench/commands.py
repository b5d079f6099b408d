#!/usr/bin/env python3
"""Compares a Sandbox's command that edits one file, logged with its snapshot, with `runc exec`, from Python.

Usage: bench/commands.py PATH_TO_AX. runc needs root.
"""

import os
import statistics
import sys
import time

from bundle import make_bundle
from local import local
from report import exit_code, figure, target

ROUNDS = 10
COMMANDS = 30
EDIT = ["sh", "-c", "echo more >> /dev/shm/file"]


def main() -> int:
    ours: list[float] = []
    theirs: list[float] = []
    with local() as ax, ax.client() as client, client.sandbox() as box:
        make_bundle(ax.folder / "bundle", ["sleep", "600"])
        runc, name = ["runc", f"--root={ax.folder}/runc"], f"ax-bench-{os.getpid()}"
        ax.seconds([*runc, "run", "--detach", "--bundle=bundle", name])
        try:
            for _ in range(ROUNDS):
                theirs += [ax.seconds([*runc, "exec", name, *EDIT]) for _ in range(COMMANDS)]
                for _ in range(COMMANDS):
                    start = time.perf_counter()
                    box.exec(["sh", "-c", "echo more >> file"]).check()
                    ours.append(time.perf_counter() - start)
        finally:
            ax.seconds([*runc, "delete", "--force", name])
    runc_ms = figure("runc exec", 1000 * statistics.median(theirs), "ms")
    target("runc over ax", runc_ms / figure("ax", 1000 * statistics.median(ours), "ms"), least=4)
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
