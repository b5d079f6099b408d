"""A real Chromium, for the tests of the pages. They import it before pytest does, hence PYTEST_DONT_REWRITE."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from stage import Ax
from wire import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser():
    assert shutil.which("chromium"), "chromium is missing; scripts/test installs what the tests need"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A page that may throw nothing, break no policy, open no alert and fetch from nowhere else."""
    page, faults = browser.new_context(viewport={"width": 1400, "height": 900}).new_page(), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: urlsplit(request.url).hostname in ("127.0.0.1", None) or faults.append(request))
    yield page
    page.context.close()
    assert not faults, faults


@pytest.fixture(scope="session")
def shared(shared_agents):
    """One server for the tests that need none of their own. Each gives its runs other names."""
    with tempfile.TemporaryDirectory() as folder:
        ax = Ax(Path(folder), shared_agents)
        yield ax
        ax.stop()


@contextmanager
def tracing(ax, *arguments):
    """`ax trace` with a server that was started on demand. Yields its link."""
    ax.crash()
    trace = ax.spawn("trace", *arguments)
    try:
        link = trace.stdout.readline().strip()
        assert link, trace.stderr.read()
        yield link
    finally:
        trace.terminate()
        trace.communicate()
        ax.run("daemon", "stop")
    assert trace.returncode == 0


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, text):
    return page.get_by_role("treeitem").filter(has_text=text)


def visit(page, ax, run, query=""):
    page.goto(f"http://{ax.address}/#/run/default/{run}?{query}")
    expect(page.locator("h1")).to_have_text(run)


def shell(ax, name, script, *flags, code=0):
    """Runs a Task, and waits for it unless the flags have `-d`."""
    return ax.run("run", "--name", name, *flags, "--", "sh", "-c", script, code=code)
