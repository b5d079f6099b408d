#!/usr/bin/env python3
"""Times the web pages in Chromium, with 100,000 runs, with 10,000 events in one, and with a batch of 100,000 attempts.

Usage: bench/pages.py PATH_TO_AX.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable

from local import Local, local
from playwright.sync_api import Page, sync_playwright
from report import exit_code, figure, target


def until_shown(page: Page, selector: str, act: Callable[[], object]) -> float:
    start = time.perf_counter()
    act()
    page.wait_for_selector(selector)
    return 1000 * (time.perf_counter() - start)


def measure(page: Page, link: str, conversation: str) -> None:
    figure("the first look at 100,000 runs", until_shown(page, "a.name", lambda: page.goto(link)), "ms")
    target("a later one, ms", until_shown(page, "a.name", page.reload), most=1000)
    search = page.get_by_role("searchbox")
    target("a search, ms", until_shown(page, "text=1 of 1 run", lambda: search.fill("t54321")), most=1000)
    run = f"{link.partition('#')[0]}#/run/default/{conversation}"
    target("a run of 10,000 events, ms", until_shown(page, ".row.step", lambda: page.goto(run)), most=2000)
    target("a row of it, ms", until_shown(page, "text=Event 5000", lambda: page.goto(f"{run}?step=5000")), most=200)


def measure_batch(page: Page, link: str, ax: Local) -> None:
    """All but the first attempts wait for their turn."""
    each = ["--each", "-", "--attempts", "4", "--parallel", "1"]
    ax("run", "-d", "--name", "big", *each, "--", "sleep", "3600", stdin=b"case\n" * 25_000)
    batch = f"{link.partition('#')[0]}#/run/default/task/big"
    target("the grid of 100,000 attempts, ms", until_shown(page, "a.cell", lambda: page.goto(batch)), most=2000)
    figure("the rest of them", until_shown(page, "text=Attempts ended", lambda: None), "ms")
    search = page.get_by_role("searchbox")
    target("one of their cases, ms", until_shown(page, "text=1 of 25,000", lambda: search.fill("24321")), most=500)


if __name__ == "__main__":
    with local() as ax, sync_playwright() as playwright:
        for work in (("fill", 0, 100_000), ("steps", 1, 10_000, 1024)):
            subprocess.check_output(ax.load(*work))
        name = ax.json("get", "conversations")["items"][-1]["metadata"]["name"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        with subprocess.Popen([ax.program, "trace", "--no-open"], env=ax.env, stdout=subprocess.PIPE) as trace:
            try:
                assert trace.stdout
                page, link = browser.new_page(), trace.stdout.readline().decode().strip()
                measure(page, link, f"conversation/{name}")
                measure_batch(page, link, ax)
            finally:
                trace.terminate()
    sys.exit(exit_code())
