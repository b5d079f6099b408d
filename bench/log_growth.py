#!/usr/bin/env python3
"""Measures what a conversation of 10,000 durable steps stores, and what its first and last steps cost the log.

Usage: bench/log_growth.py PATH_TO_AX [STEPS]. Needs the Python SDK. Exits with 1 if the log takes more than 1.5 times
its content and 512 bytes an event, or if the last steps write over a quarter more than the first.
"""

import base64
import os
import queue
import statistics
import sys
import time
from pathlib import Path

import grpc
from ax._proto import StepReply, StepRequest
from local import local

# 450 and 2100 fill just over half a page of 1 KiB and of 4 KiB, which is the worst that a row can do.
SIZES = [100, 450, 1000, 2100, 10_000]
FACTOR, CONSTANT = 1.5, 512


def written(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0])


def measure(steps: int, size: int) -> bool:
    """Every other step records a result, and the rest add a message to the conversation."""
    costs: list[tuple[int, float]] = []
    with local() as ax:
        ax("get", "conversations", "-o", "name")
        pid, home = ax.json("daemon", "status")["pid"], Path(ax.env["AX_HOME"])
        [socket] = (path for path in home.iterdir() if path.is_socket())
        options = [("grpc.default_authority", "localhost")]
        with grpc.insecure_channel(f"unix://{socket}", options) as channel:
            requests: queue.SimpleQueue[StepRequest | None] = queue.SimpleQueue()
            call = channel.stream_stream("/ax.v1.Ax/Steps", StepRequest.SerializeToString, StepReply.FromString)
            replies = call(iter(requests.get, None))
            requests.put(StepRequest(open={"conversation": "long"}))
            next(replies)
            for step in range(steps):
                name, text = f"step-{step}", base64.b64encode(os.urandom(size))[:size]
                record = StepRequest(record={"name": name, "result": text})
                emit = StepRequest(emit={"name": name, "messages": [{"text": text}]})
                request = emit if step % 2 else record
                before, start = written(pid), time.perf_counter()
                requests.put(request)
                assert next(replies).HasField("done")
                elapsed = time.perf_counter() - start
                costs.append((written(pid) - before, elapsed))
            requests.put(StepRequest(finish={}))
            requests.put(None)
            list(replies)
        ax("daemon", "stop")
        stored = sum(path.stat().st_size for path in home.glob("log.sqlite*"))

    tenth = steps // 10
    (first, first_time), (last, last_time) = (
        map(statistics.fmean, zip(*part, strict=True)) for part in (costs[:tenth], costs[-tenth:])
    )
    allowed = FACTOR * size + CONSTANT
    times = f"{first_time * 1000:.2f} / {last_time * 1000:.2f}"
    print(f"{size:>8}{stored / steps:>9.0f}{allowed:>9.0f}{f'{first:.0f} / {last:.0f}':>24}{times:>20}")
    return stored / steps <= allowed and last <= 1.25 * first


def main() -> int:
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000
    print(f"Bytes a step, over {steps} steps; and the means of the first and the last tenth.")
    print(f"{'CONTENT':>8}{'STORED':>9}{'ALLOWED':>9}{'WRITTEN, FIRST / LAST':>24}{'MS, FIRST / LAST':>20}")
    held = [measure(steps, size) for size in SIZES]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
