#!/usr/bin/env python3
"""Measures what a new state costs beside 50,000 files that a run wrote: to fork it, to rewind to it, to look at it, and
on disk. The yardstick is the same work beside a few files, and for rollouts it is runc with copies of an upper folder.

Usage: bench/forks.py PATH_TO_AX [FILES [DEPTH]]. Needs root, runc, and the image of scripts/test-tools/debian-image.
The targets are set for the default numbers.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ax import Client, Sandbox
from local import Local, local
from report import exit_code, figure, target

FILES = int(sys.argv[2]) if sys.argv[2:] else 50_000
DEPTH = int(sys.argv[3]) if sys.argv[3:] else 1000
FEW, FILE_BYTES, ROUNDS = 20, 2048, 15
STATES, UPLOADS, ROLLOUTS, STEPS = 100, 12, 64, 20
IMAGE = Path(__file__).resolve().parent.parent / ".cache/debian/image"
WORKERS = os.cpu_count() or 1
INSTALL = f"""import os, sys
for n in range(int(sys.argv[1])):
    folder = f"{{sys.argv[3]}}/{{n // int(sys.argv[2])}}"
    os.makedirs(folder, exist_ok=True)
    with open(f"{{folder}}/{{n}}", "wb") as file: file.write(os.urandom({FILE_BYTES}))"""
EDIT = ["sh", "-c", "echo more >> installed/0/0"]
READ = ["test", "-s", "installed/0/1"]
NAMES = (f"bench-{os.getpid()}-{number}" for number in itertools.count())


def install(files: int, each: int = 100, folder: str = "installed") -> list[str]:
    return ["python3", "-c", INSTALL, str(files), str(each), folder]


def ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def mib(folder: Path) -> float:
    time.sleep(0.5)  # Folders are removed in the background.
    return int(subprocess.run(["du", "-sB1", folder], capture_output=True, check=False).stdout.split()[0]) / 2**20


def fork_ms(box: Sandbox) -> float:
    """Makes a new state, and returns the time from the request for its fork to the end of a command there."""
    box.exec(EDIT).check()
    start = time.perf_counter()
    with box.fork() as fork:
        fork.exec(READ).check()
        return 1000 * (time.perf_counter() - start)


def rewind_ms(box: Sandbox) -> float:
    seq = box.exec(EDIT).check().seq
    box.exec(EDIT).check()
    return ms(lambda: (box.rewind(seq), box.exec(READ).check()))


def look_ms(ax: Local, box: Sandbox) -> float:
    seq = box.exec(EDIT).check().seq
    return 1000 * ax.seconds([ax.program, "ssh", f"sandbox/{box.name}", "--at", str(seq), "--", *READ])


def compare(work: str, measure: Callable[[Sandbox], float], few: Sandbox, many: Sandbox) -> None:
    times = [(measure(few), measure(many)) for _ in range(ROUNDS)]
    yardstick, ours = (statistics.median(column) for column in zip(*times, strict=True))
    figure(f"{work}, beside {FEW} files", yardstick, "ms")
    figure("  the first, beside all", times[0][1], "ms")
    target("ratio", figure("  the median, beside all", ours, "ms") / yardstick, most=2)


def filled(client: Client, files: int, each: int = 100) -> Sandbox:
    box = client.sandbox()
    box.exec(install(files, each)).check()
    return box


def fork_chain(box: Sandbox, length: int) -> Sandbox:
    """Each fork adds a file, so that no change replaces an earlier one."""
    for _ in range(length):
        parent, box = box, box.fork()
        parent.suspend()
        box.exec(["touch", f"installed/{next(NAMES)}"]).check()
    return box


def new_states(ax: Local, client: Client) -> None:
    few, many = filled(client, FEW), filled(client, FILES)
    one = mib(ax.folder / "home")
    last = fork_chain(many, STATES)
    target(
        "ratio",
        figure(f"disk after {STATES} states", mib(ax.folder / "home"), "MiB") / figure("  after one", one, "MiB"),
        most=1.2,
    )
    deep = fork_chain(last, DEPTH - STATES)
    compare(f"fork, {DEPTH} forks deep", fork_ms, few, deep)
    compare("rewind", rewind_ms, few, many)
    compare("ssh --at", lambda box: look_ms(ax, box), few, many)

    def after_a_restart(box: Sandbox) -> float:
        seq = box.exec(EDIT).check().seq
        ax("daemon", "stop")
        ax("run", "--", "true")
        return ms(lambda: box.fork(seq).exec(READ).check())

    compare("fork, first after a restart", after_a_restart, few, many)


def live_parents(client: Client) -> None:
    with filled(client, FEW) as few, filled(client, FILES) as many:
        compare("fork", fork_ms, few, many)
    with filled(client, FEW) as few, filled(client, FILES, each=FILES) as many:
        for box in (few, many):
            box.start(["sleep", "600"])
        compare("fork with a process, files in one folder", fork_ms, few, many)


def uploads(ax: Local) -> None:
    project, source = ax.folder / "project", random.Random(0)
    for number in range(FILES // 10):
        (project / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (project / str(number // 100) / str(number)).write_bytes(source.randbytes(14_200))
    sizes = []
    for number in range(UPLOADS):
        (project / "0/0").write_text(str(number))
        ax.seconds([ax.program, "run", "--dir", str(project), "--", "true"])
        sizes += [mib(ax.folder / "home")] if number in (0, UPLOADS - 1) else []
    after_all = figure(f"disk after {UPLOADS} rounds of an edit and ax run --dir", sizes[1], "MiB")
    target("ratio", after_all / figure("  after one", sizes[0], "MiB"), most=1.2)


class Runc:
    """Containers on an overlay, which are forked by copying its upper folder."""

    def __init__(self, ax: Local) -> None:
        self.ax, self.lowers = ax, str(ax.folder / "image")
        self.runc = ["runc", f"--root={ax.folder}/runc"]
        os.mkdir(self.lowers)
        layer = max((IMAGE / "blobs/sha256").iterdir(), key=lambda blob: blob.stat().st_size)
        ax.seconds(["tar", "-xf", str(layer), "-C", self.lowers])
        ax.seconds(["runc", "spec"])
        self.config = json.loads(Path("config.json").read_text())
        self.config["process"] |= {"args": ["sleep", "600"], "terminal": False}
        self.config["root"]["readonly"] = False

    @contextmanager
    def container(self, parent: str | None) -> Iterator[str]:
        name, run = next(NAMES), self.ax.seconds
        for folder in ("upper", "work", "rootfs"):
            os.makedirs(f"{name}/{folder}")
        Path(name, "config.json").write_text(json.dumps(self.config))
        if parent:
            run(["cp", "-a", f"{parent}/upper/.", f"{name}/upper"])
        options = f"lowerdir={self.lowers},upperdir={name}/upper,workdir={name}/work,volatile"
        run(["mount", "-t", "overlay", "overlay", "-o", options, f"{name}/rootfs"])
        try:
            run([*self.runc, "run", "--detach", f"--bundle={name}", name])
            yield name
        finally:
            run([*self.runc, "delete", "--force", name])
            run(["umount", f"{name}/rootfs"])

    def exec(self, name: str, command: list[str]) -> None:
        self.ax.seconds([*self.runc, "exec", name, *command])


def each_ms(rollout: Callable[[int], None], count: int) -> float:
    with ThreadPoolExecutor(WORKERS) as pool:
        return ms(lambda: list(pool.map(rollout, range(count)))) / count


def rollouts(ax: Local, client: Client) -> None:
    """Each rollout starts from a state in which the files were installed. runc makes fewer, to save time."""
    edit = ["sh", "-c", "echo more >> /opt/installed/0/0"]
    runc, start = Runc(ax), client.sandbox(image=f"oci:{IMAGE}")
    start.exec(install(FILES, folder="/opt/installed")).check()
    with runc.container(None) as installed:
        runc.exec(installed, install(FILES, folder="/opt/installed"))

    def ours(_: int) -> None:
        with start.fork() as first:
            for _ in range(STEPS // 2):
                first.exec(edit).check()
            with first.fork() as second:
                for _ in range(STEPS // 2):
                    second.exec(edit).check()

    def theirs(parent: str | None) -> None:
        with runc.container(parent) as first:
            for _ in range(STEPS // 2):
                runc.exec(first, edit)
            with runc.container(first) as second:
                for _ in range(STEPS // 2):
                    runc.exec(second, edit)

    ax_ms = figure(f"{ROLLOUTS} rollouts of {STEPS} commands and a fork, each", each_ms(ours, ROLLOUTS), "ms")
    copying = figure("  runc, copying the installed files", each_ms(lambda _: theirs(installed), WORKERS), "ms")
    target("runc over ax", copying / ax_ms, least=10)
    runc.lowers = f"{ax.folder}/{installed}/upper:{runc.lowers}"
    figure("  runc, with those files built into its image", each_ms(lambda _: theirs(None), 4 * WORKERS), "ms")


def main() -> int:
    with local() as ax, ax.client() as client:
        new_states(ax, client)
    with local() as ax, ax.client() as client:
        uploads(ax)
        live_parents(client)
        rollouts(ax, client)
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
