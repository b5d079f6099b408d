#!/usr/bin/env python3
"""Compares the runtimes as whole commands: a start, Python's start, and gVisor's suspension and waking.

Usage: bench/runtimes.py PATH_TO_AX. Needs runsc and runc.
"""

import statistics
import time

from local import local

ROUNDS = 10
HOLD = "import os, time; heap = os.urandom(100 << 20); print('up', flush=True); time.sleep(1e6)"


def main() -> None:
    with local() as ax:

        def show(name: str, *commands: list[str]) -> None:
            rounds = [[ax.seconds([ax.program, *command]) for command in commands] for _ in range(ROUNDS)]
            print(
                f"{name:<34}"
                + "".join(f"{statistics.median(times) * 1000:>8.0f} ms" for times in zip(*rounds, strict=True))
            )

        print(f"{'':<34}{'true':>11}{'python3':>11}")
        for runtime in ("native", "runc", "gvisor"):
            run = ["run", "--runtime", runtime, "--"]
            show(runtime, [*run, "true"], [*run, "python3", "-c", "import asyncio"])

        ax("run", "-d", "--debug", "--name", "held", "--runtime", "gvisor", "--", "python3", "-c", HOLD)
        while "up" not in ax("logs", "held"):
            time.sleep(0.1)
        print(f"{'':<34}{'suspend':>11}{'wake':>11}")
        show("gvisor, 100 MiB of random memory", ["suspend", "held"], ["ssh", "held", "--", "true"])


if __name__ == "__main__":
    main()
