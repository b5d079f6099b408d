"""Writes files in ways that watched.rs cannot without `unsafe`. Each line is a request, and gets an answer."""

import mmap
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

mappings: dict[str, mmap.mmap] = {}


def overflow_notifications(folder: str) -> None:
    # The kernel merges an event with the one before it, so two files take turns.
    for turn in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 10):
        os.close(os.open(f"{folder}/{turn % 2}", os.O_RDONLY))


for line in sys.stdin:
    with suppress(OSError, KeyError, ValueError):
        match line.split():
            case ["map", name, path] if os.path.isfile(path):
                with open(path, "r+b") as file:
                    mappings[name] = mmap.mmap(file.fileno(), 0)
            # A page beyond the end of a file that has shrunk would end this process.
            case ["write", name, byte] if mappings[name].size() > 0:
                mappings[name][0] = int(byte)
            case ["unmap", name]:
                mappings.pop(name).close()
            case ["write-unnoticed", folder, path] if os.path.isfile(path):
                os.kill(os.getppid(), signal.SIGSTOP)
                try:
                    overflow_notifications(folder)
                    Path(path).write_text("unnoticed")
                finally:
                    os.kill(os.getppid(), signal.SIGCONT)
    print(flush=True)
