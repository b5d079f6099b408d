"""What is approved in the pages is what was seen there."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browsing import button, tracing
from playwright.sync_api import expect
from stage import plan, ref, refused
from wire import until, v1

pytest_plugins = ["browsing"]
HINDI_AND_THAI = "नमस्ते दुनिया สวัสดีครับ"


@pytest.fixture
def site():
    """A server on loopback that keeps the bodies that are posted to it."""
    bodies = []

    class Keeper(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Keeper) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port, bodies
        server.shutdown()


def guard(ax, port):
    """Applies the Gateway `it`, under which each request to that port of the host needs an approval."""
    rule = {"host": "host.ax.internal", "port": port, "approval": "required"}
    gateway = {"apiVersion": "ax.io/v1alpha1", "kind": "Gateway", "metadata": {"name": "it"}}
    (ax.work / "gateway.json").write_text(json.dumps(gateway | {"spec": {"egress": {"allowlist": {"hosts": [rule]}}}}))
    ax.run("apply", "-f", "gateway.json")


def card(page, text):
    return page.locator(".question").filter(has_text=text)


def point_at(page, target):
    expect(target).to_be_enabled()
    target.hover()
    box = target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def boxes(page):
    return [each.bounding_box() for each in page.locator(".question").all()]


def commands_run(ax, name):
    return len(ax.log(name, "tool_started"))


def test_no_card_moves_when_another_leaves_and_the_confirmation_names_the_command(ax, page):
    commands = {"first": "echo first", "harmless": "echo harmless", "harmful": "rm -rf important", "last": "echo last"}
    for name, command in commands.items():
        ax.turn(name, plan(("bash", command)), code=3)
    page.goto(f"http://{ax.address}/#/inbox")
    expect(page.locator(".question")).to_have_count(4)
    spot, before = point_at(page, button(card(page, "echo harmless"), "Approve")), boxes(page)

    ax.run("deny", "conversation/first")
    ax.run("delete", "conversation/last")
    ax.turn("first", plan(("bash", "echo newcomer")), code=3)
    expect(card(page, "echo newcomer")).to_be_visible()
    expect(page.locator(".closed .outcome")).to_have_text(["Answered elsewhere, or withdrawn."] * 2)
    assert boxes(page)[:4] == before

    page.mouse.click(*spot)
    expect(page.locator("#toast")).to_have_text("Approved for conversation/harmless: echo harmless")
    ax.until_status("harmless", phase="Completed")
    expect(page.locator(".count.urgent")).to_have_text("2")
    page.mouse.click(*spot)
    assert boxes(page)[:4] == before

    ax.restart()
    ax.turn("late", plan(("bash", "echo late")), code=3)
    expect(card(page, "echo late")).to_be_visible()
    assert boxes(page)[:4] == before
    assert (commands_run(ax, "harmless"), commands_run(ax, "harmful")) == (1, 0)

    # The cards move only when the user asks, and take no click just then.
    enabled = button(page, "Clear answered").evaluate(
        "clear => (clear.click(), document.querySelectorAll('.question button:enabled').length)"
    )
    assert enabled == 0
    expect(page.locator(".question pre")).to_have_text(["rm -rf important", "echo newcomer", "echo late"])


def test_on_a_runs_page_the_next_question_does_not_slip_under_the_pointer(ax, page):
    ax.turn("c", plan(("bash", "echo harmless"), ("bash", "rm -rf important"), ("bash", "echo third")), code=3)
    page.goto(f"http://{ax.address}/#/run/default/conversation/c")
    spot = point_at(page, button(page, "Approve"))
    ax.run("approve", "conversation/c")
    expect(page.locator(".outcome")).to_have_text("Answered elsewhere, or withdrawn.")
    page.mouse.click(*spot)
    expect(page.locator(".question pre")).to_have_text("echo harmless")
    page.mouse.move(0, 0)
    expect(page.locator(".question pre")).to_have_text("rm -rf important")
    button(page, "Deny").click()
    expect(page.locator("#toast")).to_have_text("Denied for conversation/c: rm -rf important")
    expect(page.locator(".question pre")).to_have_text("echo third")
    assert commands_run(ax, "c") == 1


def test_an_answer_to_an_earlier_question_with_the_same_id_is_refused(ax):
    ax.turn("c", plan(("bash", "true")), code=3)
    asked = ax.status("c")["pendingApproval"]
    stale = v1.DecideRequest(run=ref("c"), id=asked["id"], approved=True, requested_at="2020-01-01T00:00:00Z")
    refused("FAILED_PRECONDITION", "another waits under its id", lambda: ax.v1.Decide(stale))
    assert ax.status("c")["pendingApproval"] == asked


def test_a_request_is_shown_whole_with_its_headers_and_whether_its_client_waits(ax, page, site):
    port, bodies = site
    body = f"{HINDI_AND_THAI}\u00a0\U000e0100{' filler' * 3000} the end"
    (ax.work / "body").write_text(body)
    url = f"http://host.ax.internal:{port}/pay"
    pay = f"curl -s -H 'X-Account: savings' --data-binary @body {url}"
    script = (
        f"for n in 1 2; do {pay} & until rm leave; do sleep .05; done; kill $!; until rm back; do sleep .05; done; done"
    )
    with tracing(ax) as link:
        guard(ax, port)
        ax.run("run", "-d", "--name", "t", "--debug", "--dir", ".", "--gateway", "it", "--", "sh", "-c", script)
        ax.turn("also", plan(("bash", "true")), code=3)
        page.goto(link)
        # The Task is Running and the conversation is Suspended, for the same reason.
        expect(page.locator(".reason")).to_have_text([re.compile("^Awaiting approval2")])
        page.locator(".reason").click()
        expect(page.locator("a.name")).to_have_text(["conversation/also", "task/t"])
        ax.run("delete", "conversation/also")
        page.get_by_label("Main").get_by_role("link", name="Inbox").click()
        shown = page.locator(".question pre")
        expect(shown).to_contain_text(
            [f"POST {url}", "x-account: savings", f"{HINDI_AND_THAI}‹U+00A0›‹U+E0100› filler"]
        )
        page.get_by_role("button", name="Show all").click()
        expect(shown.last).to_contain_text("filler the end")
        expect(page.locator(".client")).to_have_text("Its client is waiting.")
        before = boxes(page)
        ax.run("ssh", "t", "--", "touch", "leave")
        expect(page.locator(".client")).to_contain_text("Its client has gone.")
        assert boxes(page) == before

        page.get_by_role("link", name="task/t").click()
        expect(page.locator(".asking .client")).to_contain_text("Its client has gone.")
        ax.run("ssh", "t", "--", "touch", "back")
        expect(page.locator(".asking .client")).to_have_text("Its client is waiting.")
        button(page, "Approve").click()
        expect(page.locator("#toast")).to_have_text(f"Approved for task/t: POST {url}")
        assert until(lambda: bodies) == [body.encode()]


def test_a_sub_agents_request_is_shown_whole_where_its_parent_asks(ax, page, site):
    port, bodies = site
    body = f"{'x' * 2000}end"
    command = f"curl -s -H 'X-Account: savings' -d {body} http://host.ax.internal:{port}/pay"
    with tracing(ax) as link:
        guard(ax, port)
        words = f"planner {plan(('bash', command))}"
        asked = ax.turn("c", words, "--agent", "original", "--gateway", "it", "--yes", code=3)
        for shown in [asked.split("Approval needed")[-1], ax.run("describe", "conversation/c")]:
            assert "x-account: savings" in shown and body in shown
        page.goto(link.replace("#/?", "#/run/default/conversation/c?"))
        expect(page.locator(".question pre")).to_contain_text(["POST", "x-account: savings", body])
        expect(page.locator(".client")).to_have_text("Its client is waiting.")
        button(page, "Approve").click()
        assert until(lambda: bodies) == [body.encode()]


def test_an_open_page_does_not_undo_a_stop_and_comes_back_with_the_server(ax, page):
    ax.turn("c", plan(("bash", "echo hello")), code=3)
    with tracing(ax, "conversation/c") as link:
        page.goto(link)
        expect(page.locator(".question")).to_be_visible()
        ax.run("daemon", "stop")
        expect(page.locator(".offline")).to_contain_text("start it with `ax daemon start`")
        page.reload()
        expect(page.locator(".offline")).to_contain_text("is not running")
        ax.run("daemon", "status", code=1)
        ax.run("daemon", "start")
        button(page, "Approve").click()
        expect(page.locator(".title .phase")).to_have_text("Completed")
