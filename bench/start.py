#!/usr/bin/env python3
"""Compares `ax run -- true` on a warm server with bubblewrap making a like sandbox, as whole processes.

Usage: bench/start.py PATH_TO_AX. Exits with 1 if ax takes more than three times as long.
"""

import statistics
import sys

from local import local

ROUNDS = 10
STARTS = 50
BUBBLEWRAP = (
    "bwrap --unshare-all --unshare-user --die-with-parent --new-session --clearenv --ro-bind /usr /usr"
    " --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64"
    " --proc /proc --dev /dev --tmpfs /tmp --tmpfs /workspace --chdir /workspace /usr/bin/true"
)


def main() -> int:
    with local() as ax:
        ways = {"bubblewrap": BUBBLEWRAP.split(), "ax run": [ax.program, "run", "--", "true"]}
        times: dict[str, list[float]] = {way: [] for way in ways}
        ax("run", "--", "true")
        for _ in range(ROUNDS):
            for way, argv in ways.items():
                times[way] += [ax.seconds(argv) * 1000 for _ in range(STARTS)]

    floor = statistics.median(times["bubblewrap"])
    print(f"{'WAY':<12}{'MEDIAN':>10}{'95TH':>10}{'RATIO':>8}")
    for way, samples in times.items():
        median, high = statistics.median(samples), statistics.quantiles(samples, n=20)[-1]
        print(f"{way:<12}{median:>7.2f} ms{high:>7.2f} ms{median / floor:>7.1f}x")
    return 0 if statistics.median(times["ax run"]) <= 3 * floor else 1


if __name__ == "__main__":
    sys.exit(main())
