#!/usr/bin/env python3
"""Times each attempt of a graded batch at a small size and at a large one, and watches the server's memory. Then it
submits a million attempts, and measures what they hold while they wait.

Usage: bench/batches.py PATH_TO_AX [SMALL LARGE [WAITING]]. The sizes are 1000, 100000 and 1000000 by default. With
UNGRADED=1 there is no verifier, which takes half the time.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

from local import Local, local, until
from report import exit_code, figure, target

VERIFY = [] if os.environ.get("UNGRADED") else ["--verify", "exit $ANSWER"]
PARALLEL = str(4 * len(os.sched_getaffinity(0)))


def megabytes(ax: Local) -> float:
    """The server's heap and stacks. Mapped files are left out, since the kernel can drop those."""
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{ax.pid()}/status").read_text())
    assert found
    return int(found[1]) / 1024


def batch(ax: Local, count: int) -> list[str]:
    with (ax.folder / "cases.jsonl").open("w") as file:
        for number in range(count):
            print(json.dumps({"name": f"case {number}", "answer": number % 2}), file=file)
    flags = ["--each", str(ax.folder / "cases.jsonl"), "--id", "name", "--env", "ANSWER={{answer}}"]
    return ["run", "-d", "--name", "b", *flags, "--parallel", PARALLEL, *VERIFY]


def attempts(count: int) -> tuple[float, float]:
    """Returns the milliseconds for each attempt, and the server's megabytes at the end."""
    with local() as ax:
        ax("run", "--", "true")
        command, start = batch(ax, count), time.perf_counter()
        ax(*command, "--", "true")
        ax("wait", "b")
        each = figure(f"each of {count} attempts", (time.perf_counter() - start) * 1000 / count, "ms")
        memory, start = figure("the server's memory", megabytes(ax), "MiB"), time.perf_counter()
        summary = json.loads(ax("results", "b", "-o", "json"))["summary"]
        figure("ax results", time.perf_counter() - start, "s")
        assert not VERIFY or (summary["scored"], summary["mean"]) == (count, (count + 1) // 2 / count), summary
        return each, memory


def waiting(count: int) -> float:
    """Returns the server's megabytes while the first attempts run and all others wait."""
    with local() as ax:
        command, start = batch(ax, count), time.perf_counter()
        ax(*command, "--", "sleep", "3600")
        figure(f"submitting {count} attempts", time.perf_counter() - start, "s")
        # A new server has nothing left of the submission.
        ax("daemon", "stop")
        until(lambda: ax("get", "tasks", "-l", "batch=b").count("Running") == min(count, int(PARALLEL)))
        memory = figure("the server's memory while they wait", megabytes(ax), "MiB")
        ax("cancel", "b")
        return memory


if __name__ == "__main__":
    given = [int(size) for size in sys.argv[2:]]
    small, large, most = [*given, *[1000, 100_000, 1_000_000][len(given) :]]
    (few, few_memory), (many, many_memory) = attempts(small), attempts(large)
    target(f"time for each at {large} over that at {small}", many / few, most=1.25)
    figure("more memory", many_memory - few_memory, "MiB")
    target(f"MiB more for {most} that wait than for {small}", waiting(most) - waiting(small), most=8)
    sys.exit(exit_code())
