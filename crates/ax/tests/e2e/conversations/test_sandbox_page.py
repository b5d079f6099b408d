"""A Sandbox's page, and the terminal on a copy of a past step, in a real Chromium."""

import json
import re
import uuid
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from browsing import button, tracing
from playwright.sync_api import expect
from wire import until

pytest_plugins = ["browsing"]
HOSTILE = "<img src=x onerror=alert(1)>"
# Resolves to the last message of a terminal that never says that it has shown anything, or to `true` once it is full.
RAW_TERMINAL = """([address, opening, typed]) => new Promise((resolve) => {
  const socket = new WebSocket(`ws://${address}/ui/terminal`);
  window.pieces = 0;
  socket.onopen = () => [JSON.stringify(opening), new TextEncoder().encode(typed)].forEach((it) => socket.send(it));
  socket.onmessage = ({ data }) => {
    if (typeof data !== 'string') ++window.pieces === 16 && resolve(true);
    else if (!JSON.parse(data).taken) resolve(data);
  };
  socket.onclose = () => resolve('closed');
})"""


def step(page, text):
    return page.locator(".deed").filter(has_text=text)


def run_in(page, line, output):
    page.keyboard.insert_text(line)
    page.keyboard.press("Enter")
    expect(page.locator(".xterm-rows")).to_contain_text(output)


def open_terminal(page, place):
    button(place, "Open terminal").click()
    expect(page.get_by_role("dialog")).to_contain_text("This copy has no network")


def is_running(mark):
    """Whether a process of this machine has the word `mark` in its command line."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if mark.encode() in path.read_bytes().split(b"\0"):
                return True
    return False


def leave_a_process(page):
    """Starts a process that ignores SIGHUP, and returns its mark."""
    mark = f"1000.{uuid.uuid4().int % 10**9}"
    run_in(page, f"nohup sleep {mark} > /dev/null 2>&1 & echo left-$?", "left-0")
    until(lambda: is_running(mark))
    return mark


def test_a_sandbox_shows_its_changes_and_forks_and_is_rewound(ax, page):
    ax.run("create", "sandbox", "box")
    ax.run("ssh", "box", "--", "sh", "-c", 'echo "$0" | tee note; exit 3', HOSTILE, code=3)
    page.goto(f"http://{ax.address}/#/run/default/sandbox/box")
    first, second = step(page, "tee note"), step(page, "echo later")
    expect(first.locator("header")).to_contain_text("exit 3")
    expect(first.locator(".patch .plus")).to_have_text(f"+{HOSTILE}")
    ax.run("ssh", "box", "--", "sh", "-c", "echo later > note")
    expect(second.locator(".patch .minus")).to_have_text(f"-{HOSTILE}")

    button(first, "Fork from here").click()
    page.get_by_label("Name").fill("child")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("sandbox/child")
    assert ax.run("ssh", "child", "--", "cat", "note") == HOSTILE
    ax.run("fork", "child", "--name", "grandchild")
    expect(page.locator(".family ul ul ul")).to_contain_text("grandchild")
    page.locator(".family").get_by_role("link", name="box").click()
    expect(first.locator(".offshoots a")).to_have_text(["child"])

    button(second, "Rewind").click()
    page.get_by_label("from before this step").check()
    button(page.get_by_role("dialog"), "Rewind").click()
    expect(step(page, "to event").locator(".patch .plus")).to_have_text(f"+{HOSTILE}")
    expect(page.locator(".deed.undone")).to_contain_text(["echo later"])
    assert ax.run("ssh", "box", "--", "cat", "note") == HOSTILE

    # A rewind is itself taken back by another.
    button(second, "Rewind").click()
    button(page.get_by_role("dialog"), "Rewind").click()
    expect(page.locator(".deed.undone")).to_contain_text(["to event", "cat note"])
    expect(second).not_to_contain_text("undone")
    assert ax.run("ssh", "box", "--", "cat", "note") == "later"

    # A comparison marks what was undone too, and either of its sides can be chosen.
    page.get_by_role("link", name="Compare two of them").click()
    expect(page.locator(".sides .entry", has_text="undone")).to_contain_text(["to event", "cat note"])
    page.locator(".choices select").first.select_option(label="grandchild")
    expect(page.locator(".sides h3 a")).to_have_text(["child", "grandchild"])


def test_a_terminal_works_on_a_copy_of_a_step_and_ends_with_its_tab(ax, page):
    ax.run("create", "sandbox", "box")
    for word in ["early", "late"]:
        ax.run("ssh", "box", "--", "sh", "-c", f"echo {word}-bird > note")
    page.goto(f"http://{ax.address}/#/run/default/sandbox/box")
    open_terminal(page, step(page, "echo early"))
    run_in(page, "cat note; echo changed > note", "early-bird")
    run_in(page, r"printf '\033[38;2;1;2;3m<b>%s</b>\033[0m\n' é", "<b>é</b>")
    expect(page.locator(".xterm-rows span", has_text="<b>é</b>")).to_have_css("color", "rgb(1, 2, 3)")

    # Keys reach the shell and not the page, a paste is longer than the window of input, and the size follows.
    run_in(page, "stty raw -echo; echo go-$?; got=$(head -c 200001 | wc -c); stty sane; echo got-$got", "go-0")
    page.keyboard.press("Escape")
    page.keyboard.insert_text("x" * 200000)
    expect(page.locator(".xterm-rows")).to_contain_text("got-200001")
    run_in(page, "clear; echo is-$(stty size | cut -d' ' -f2 | wc -c)", "is-4")
    page.set_viewport_size({"width": 600, "height": 700})
    run_in(page, "until [ $(stty size | cut -d' ' -f2) -lt 80 ]; do sleep 0.1; done; echo narrow-$?", "narrow-0")
    run_in(page, "seq 20000; sh -c 'echo flood-$?; exec sleep 1000'", "flood-0")
    page.keyboard.press("Control+c")
    expect(page.locator(".xterm-rows")).to_contain_text(re.compile(r"\^C.*[$#]\s*$"))
    page.keyboard.type("exit 5\n")
    expect(page.get_by_role("dialog")).to_contain_text("exited with code 5")
    button(page, "Close").click()
    assert ax.run("events", "box").count("command_started") == 2
    assert ax.run("ssh", "box", "--", "cat", "note") == "late-bird"

    open_terminal(page, step(page, "echo early"))
    run_in(page, "cat note", "early-bird")
    mark = leave_a_process(page)
    page.close()
    until(lambda: not is_running(mark))


def test_ax_trace_opens_a_terminal_on_a_task_that_has_ended(ax, page):
    with tracing(ax) as link:
        ax.run("run", "--name", "done", "--", "sh", "-c", "echo kept-file > note")
        page.goto(link)
        page.get_by_role("link", name="task/done").click()
        page.get_by_role("treeitem").filter(has_text="Command").click()
        open_terminal(page, page.locator(".detail"))
        run_in(page, "cat note", "kept-file")
        mark = leave_a_process(page)
        button(page, "Close").click()
        until(lambda: not is_running(mark))
        assert "Unauthenticated" in raw_terminal(page, link.split("/")[2], "task/done", token="wrong")


def raw_terminal(page, address, run, typed="exit\n", **more):
    kind, name = run.split("/")
    opening = {"run": {"atespace": "", "kind": kind, "name": name}, "at": 2, "size": {"rows": 24, "cols": 80}}
    return page.evaluate(RAW_TERMINAL, [address, opening | more, typed])


def test_a_terminal_is_refused_to_other_sites_and_holds_up_nobody(ax, page):
    def upgrade(**headers):
        connection = HTTPConnection(ax.address)
        wish = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        connection.request("GET", "/ui/terminal", headers=wish | {"Sec-WebSocket-Key": "a" * 22 + "=="} | headers)
        return connection.getresponse().status

    assert upgrade(Origin=f"http://{ax.address}") == 101
    assert upgrade(Origin="http://127.0.0.1:1") == upgrade(Origin="null") == 403
    assert upgrade(Host="site.example", Origin="http://site.example") == 403

    ax.run("create", "sandbox", "box")
    page.goto(f"http://{ax.address}/#/run/default/sandbox/box")
    assert json.loads(raw_terminal(page, ax.address, "sandbox/box")) == {"exitCode": 0}
    # The Sandbox itself is out of reach.
    assert "InvalidArgument" in raw_terminal(page, ax.address, "sandbox/box", at=0)

    # More terminals than a browser has ordinary connections print without end, and nothing reads them.
    for _ in range(7):
        assert raw_terminal(page, ax.address, "sandbox/box", "yes\n") is True
    ax.run("ssh", "box", "--", "echo", "served")
    expect(step(page, "echo served")).to_be_visible()
    assert page.evaluate("window.pieces") == 16
    ax.run("cancel", "box")
    ax.run("delete", "box")
