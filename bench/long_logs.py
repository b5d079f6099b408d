#!/usr/bin/env python3
"""Compares waking a Sandbox, and a conversation's new turn, after 100,000 events with the same after 100.

Usage: bench/long_logs.py PATH_TO_AX [EVENTS]. Before each measurement the server is killed, so it has nothing cached.
"""

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ax import Client
from local import Local, local
from report import exit_code, figure, target

EVENTS = int(sys.argv[2]) if sys.argv[2:] else 100_000
FEW = 100
ROUNDS = 9


def fill_sandbox(client: Client, name: str, events: int) -> None:
    """Each event is a call with an id of its own, all of which the Sandbox must remember."""
    box = client.sandbox(name=name)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: box.mkdir("folder"), range(events)))
    box.suspend()


def wake(client: Client, name: str) -> None:
    client.get_sandbox(name).exec(["true"]).check()


def fill_conversation(client: Client, name: str, events: int) -> None:
    """Turns of 100 events, half of them steps and half messages."""
    for _ in range(events // FEW):
        with client.durable(name) as context:
            for _ in range(FEW // 2 - 1):
                context.step("step", "x".ljust, 200, idempotent=True)
                context.say("x" * 200)


def new_turn(client: Client, name: str) -> None:
    with client.durable(name) as context:
        context.say("again")


def cold_ms(ax: Local, work: Callable[[Client, str], None], name: str) -> float:
    times = []
    for _ in range(ROUNDS):
        os.kill(ax.pid(), signal.SIGKILL)
        ax("run", "--", "true")
        with ax.client() as client:
            client.sandboxes()
            start = time.perf_counter()
            work(client, name)
            times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> int:
    for what, fill, work in [("waking", fill_sandbox, wake), ("a new turn", fill_conversation, new_turn)]:
        with local() as ax:
            with ax.client() as client:
                fill(client, "short", FEW)
                fill(client, "long", EVENTS)
            short = figure(f"{what} after {FEW} events", cold_ms(ax, work, "short"), "ms")
            long = figure(f"{what} after {EVENTS:,} events", cold_ms(ax, work, "long"), "ms")
            target("the long log over the short", long / short, most=2)
    return exit_code()


if __name__ == "__main__":
    sys.exit(main())
