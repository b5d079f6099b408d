#!/usr/bin/env python3
"""Measures snapshots, forks, wakes and thaws on a workspace of 50,000 files and 1 GiB.

Usage: bench/time_travel.py PATH_TO_AX [FILES]. Needs git, gcc and 5 GiB of disk. Exits with 1 if it misses a target,
all of which are set for the default number of files.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from local import Local, local
from report import exit_code, figure, target
from service import build, request

FILES_EACH, FILE_BYTES = 100, 21_475
FOLDERS = (int(sys.argv[2]) if sys.argv[2:] else 50_000) // FILES_EACH
ROUNDS = 15
SNAPSHOTS = f"""for _ in $(seq {ROUNDS}); do echo edit >> 0/0; sleep 0.05
curl -fsS -o /dev/null -w '%{{time_total}}\\n' -X POST $AX_METADATA_URL/metadata/v1alpha1/ax/snapshot; done"""


def median_ms(measure: Callable[[], float], rounds: int = ROUNDS) -> float:
    return 1000 * statistics.median(measure() for _ in range(rounds))


def bytes_in(folder: Path) -> int:
    time.sleep(2)  # A sandbox's scratch folder is removed after its Task has ended.
    return int(subprocess.check_output(["du", "-sB1", folder]).split()[0])


def fill(tree: Path) -> None:
    source = random.Random(0)
    for folder in range(FOLDERS):
        (tree / str(folder)).mkdir(parents=True)
        for name in range(FILES_EACH):
            (tree / str(folder) / str(name)).write_bytes(source.randbytes(FILE_BYTES))
    build(tree)
    os.sync()


def git_commit_ms(ax: Local, tree: Path) -> float:
    git = f"git --git-dir={ax.folder}/git --work-tree={tree} -c user.name=a -c user.email=a@b.test -c gc.auto=0"
    commit = ["sh", "-c", f"{git} add -A && {git} commit -qm edit"]
    subprocess.run(f"{git} init -q && {git} -c core.compression=0 add -A && sync", shell=True, check=True)

    def edit_and_commit() -> float:
        with (tree / "0/0").open("a") as file:
            file.write("edit\n")
        return ax.seconds(commit)

    return median_ms(edit_and_commit)


def measure(ax: Local, tree: Path) -> list[tuple[str, float, str, float, float]]:
    """Each row is what ax does and its figure, the same for the yardstick, and the highest ratio that is allowed."""
    ax.apply("Workspace", "big", local={"path": str(tree)})
    ax.apply("Gateway", "in", listeners=[{"port": 8080}])
    bound = [{"name": "big", "path": "/workspace"}]
    ax.apply("Task", "edits", command=["sh", "-c", SNAPSHOTS], workspaces=bound)
    ax("wait", "edits")
    snapshot = 1000 * statistics.median(map(float, ax("logs", "edits").split()))

    before = bytes_in(ax.folder / "home")
    ax("fork", "edits", "--count", "100", "--", "true")
    ax("wait", "--all")
    growth = bytes_in(ax.folder / "home") - before
    fork = median_ms(lambda: ax.seconds(["sh", "-c", '"$0" wait $("$0" fork edits -- true) 2>&1', ax.program]))
    cold = median_ms(lambda: ax.seconds([ax.program, "run", "--", "true"]))

    service = {"command": ["./service"], "workspaces": bound, "gateway": {"name": "in"}}
    socket = ax.socket()
    ax.apply("Task", "awake", **service)
    ax.apply("Task", "dozes", idle={"freezeAfter": "100ms"}, **service)

    def wake() -> float:
        ax("suspend", "awake")
        time.sleep(0.05)
        return request(socket, "awake")

    def after_a_pause(task: str) -> float:
        time.sleep(0.4)
        return request(socket, task)

    woken = median_ms(wake)
    running, frozen = median_ms(lambda: after_a_pause("awake")), median_ms(lambda: after_a_pause("dozes"))
    if (events := ax("events", "dozes")).count("thawed") < ROUNDS - 1:
        raise RuntimeError(f"the Task was not frozen between requests:\n{events}")
    copy = median_ms(lambda: ax.seconds(["cp", "-a", str(tree), str(ax.folder / "copy")]), rounds=1)
    return [
        ("snapshot after an edit, ms", snapshot, "git add and commit", git_commit_ms(ax, tree), 1 / 2),
        ("fork, to its command's end, ms", fork, "cp -a", copy, 1 / 20),
        ("100 forks, MiB", growth / 2**20, "the workspace", bytes_in(tree) / 2**20, 1 / 100),
        ("wake, to the response, ms", woken, "ax run -- true", cold, 2),
        ("request when frozen, ms", frozen, "when running", running, 5),
    ]


def main() -> int:
    with local() as ax:
        fill(ax.folder / "tree")
        rows = measure(ax, ax.folder / "tree")
    for work, ours, yardstick, other, most in rows:
        target("ratio", figure(work, ours) / figure(yardstick, other), most=most)
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
