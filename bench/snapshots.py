#!/usr/bin/env python3
"""Measures snapshots beside many files that a run wrote. The yardstick for the first is git, and for one after an
edit it is the same edit beside a few files.

Usage: bench/snapshots.py PATH_TO_AX [FILES]. Needs git. It also measures ten times FILES, which takes 5 GiB of disk at
the default. The targets are set for the default number.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time

from local import Local, local
from report import exit_code, figure, target

FILES = int(sys.argv[2]) if sys.argv[2:] else 50_000
FEW, PER_FOLDER, ROUNDS = 20, 100, 41
WRITE = """import os, sys
count, each = map(int, sys.argv[1:])
for n in range(count):
    if n % each == 0: os.makedirs(f"installed/{n // each}")
    with open(f"installed/{n // each}/{n}", "wb") as file: file.write(os.urandom(1024).hex().encode())
"""
MEASURE = f"""import http.client, json, time
server = http.client.HTTPConnection(os.environ["AX_METADATA_URL"].removeprefix("http://"))
def snapshot():
    start = time.perf_counter()
    server.request("POST", "/metadata/v1alpha1/ax/snapshot")
    answer = server.getresponse()
    assert answer.status == 200 and answer.read()
    return 1000 * (time.perf_counter() - start)
os.sync()
times = [snapshot()]
for turn in range({ROUNDS}):
    n = turn * 7919 % count
    with open(f"installed/{{n // each}}/{{n}}", "a") as file: file.write("edit")
    time.sleep(0.03)
    times.append(snapshot())
print(json.dumps(times))
"""


def snapshots_ms(files: int, each: int) -> tuple[float, float]:
    """The first snapshot of what a Task wrote into an overlay, and the median of those after an edit."""
    with local() as ax:
        (ax.folder / "project").mkdir()
        (ax.folder / "project/source").write_bytes(bytes(range(256)) * 4096)
        first, *later = json.loads(
            ax("run", "--dir=project", "--", "python3", "-c", WRITE + MEASURE, str(files), str(each))
        )
    return first, statistics.median(later)


def git_ms(ax: Local) -> float:
    subprocess.run([sys.executable, "-c", WRITE, str(FILES), str(PER_FOLDER)], check=True)
    git = ["git", "-C", "installed", "-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0"]
    ax.seconds([*git, "init", "--quiet"])
    ax.seconds(["sync"])
    start = time.perf_counter()
    ax.seconds([*git, "add", "-A"])
    ax.seconds([*git, "commit", "--quiet", "-m", "all"])
    elapsed = time.perf_counter() - start
    shutil.rmtree("installed")
    return 1000 * elapsed


def main() -> int:
    with local() as ax:
        git = figure(f"git add and commit of {FILES:,} files", git_ms(ax), "ms")
    few = figure(f"snapshot after an edit, beside {FEW} files", snapshots_ms(FEW, PER_FOLDER)[1], "ms")
    for files, each in (FILES, PER_FOLDER), (FILES, FILES), (10 * FILES, PER_FOLDER):
        what = f"{files:,} files" + (" in one folder" if each == files else "")
        first, later = snapshots_ms(files, each)
        figure(f"first snapshot of {what}", first, "ms")
        if files == FILES:
            target("  over git", first / git, most=1)
        target("  over that beside few", figure(f"snapshot after an edit, beside {what}", later, "ms") / few, most=2)
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
