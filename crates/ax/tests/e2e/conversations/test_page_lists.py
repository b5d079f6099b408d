"""The list of runs, the Inbox and the frame around them, in a real Chromium."""

import json
import os
import re
import signal

import pytest
from browsing import button, shell, tracing, visit
from playwright.sync_api import expect
from stage import plan, ref
from wire import until, v1

pytest_plugins = ["browsing"]
LONG_NAME = "nightly-regression-of-the-payments-service-on-postgres-eval-11"
PHONE = {"width": 375, "height": 700}
# Whether none of an element's text is cut off, by itself or by anything around it.
IS_LEGIBLE = """element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const text = range.getBoundingClientRect();
    for (let box = element; box; box = box.parentElement) {
        const { left, right } = box.getBoundingClientRect();
        const clips = getComputedStyle(box).overflowX !== 'visible';
        if (clips && (text.left < left - 1 || text.right > right + 1)) return false;
    }
    return text.width > 0 && text.left >= 0 && text.right <= innerWidth;
}"""


def is_legible(element):
    expect(element).to_be_visible()
    return element.evaluate(IS_LEGIBLE)


@pytest.fixture(scope="module")
def listed(shared):
    """The address of a list with one failed Task and one that has completed."""
    labels = ",".join(f"label-{number}=a-rather-long-value" for number in range(6))
    shell(shared, LONG_NAME, "exit 7", "-a", "listed", "-l", labels, code=7)
    shell(shared, "eval-12", "true", "-a", "listed")
    return f"http://{shared.address}/#/?atespace=listed"


def test_the_filters_the_counts_and_the_rows_agree(listed, page):
    page.goto(listed)
    names, total = page.locator("a.name"), page.get_by_role("link", name="All runs").locator("strong")
    for text, found in [("task/eval-11", 1), ("conversation/eval", 0), ("Eval-11", 1), ("eval", 2), ("eval-11 ", 1)]:
        page.get_by_label("Name").fill(text)
        expect(total).to_have_text(str(found))
        expect(names).to_have_count(found)

    page.get_by_role("link", name="Failed").click()
    page.get_by_label("Name").fill("nothing")
    expect(total).to_have_text("0")
    page.go_back()
    expect(page.get_by_label("Name")).to_have_value("eval-11 ")
    expect(total).to_have_text("1")

    page.get_by_label("Labels").fill("a b")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text('Selector "a b"')
    expect(page.get_by_label("Labels")).to_have_attribute("aria-invalid", "true")
    expect(total).to_have_text("–")
    expect(page.locator("a.name, .reason")).to_have_count(0)


def test_reasons_names_steps_and_cards_can_be_read_on_a_laptop_and_on_a_phone(shared, listed, page):
    for size in [{"width": 1280, "height": 720}, PHONE]:
        page.set_viewport_size(size)
        page.goto(listed)
        assert is_legible(page.get_by_text("Error: exit code 7"))
        assert is_legible(page.get_by_role("link", name=LONG_NAME))

    shared.turn("phone", plan(("bash", "make test TARGET=all")), code=3)
    visit(page, shared, "conversation/phone")
    assert is_legible(page.locator(".row.model .text"))
    page.keyboard.press("i")
    for part in [".inbox h2", ".inbox pre", ".inbox header > span", ".inbox button.primary"]:
        assert is_legible(page.locator(part))
    assert page.locator(".inbox h2").bounding_box()["width"] > 200
    assert page.get_by_label("Note for the agent").bounding_box()["width"] > 250
    button(page, "Approve").click()
    assert is_legible(page.locator("#toast p")) and page.locator("#toast p").bounding_box()["width"] > 300


def test_a_rounded_total_has_its_exact_figure(shared, page):
    shared.turn("cheap", "hello")
    lines = [json.loads(line) for line in shared.run("export", "conversation/cheap").splitlines()]
    reply = next(line for line in lines if line.get("type") == "model_replied")
    reply |= {"usage": {"promptTokens": 1_234_000, "completionTokens": 567}, "costUSD": 12.345678}
    (shared.work / "dear").write_text("".join(json.dumps(line) + "\n" for line in lines))
    shared.run("import", "dear", "--name", "dear")
    page.goto(f"http://{shared.address}/#/?name=dear")
    expect(page.locator("div.tile")).to_have_text(["Tokens1.2M1,234,567", "Cost$12.35$12.345678"])
    expect(page.get_by_role("table").get_by_text("1.2M")).to_have_attribute("title", "1,234,567 tokens")
    page.get_by_role("link", name="conversation/dear").click()
    expect(page.locator(".usage")).to_contain_text(re.compile(r"1,234,567.*\$12\.345678"))


def test_a_scheduled_task_shows_its_next_occurrence(shared, page):
    shell(shared, "yearly", "true", "-d", "--schedule", "0 12 15 6 *")
    page.goto(f"http://{shared.address}/#/?name=yearly")
    expect(page.locator("td.details")).to_contain_text("Scheduled: next at Jun 1")
    page.get_by_role("link", name="task/yearly").click()
    expect(page.locator(".why")).to_contain_text("Scheduled: next at Jun 1")
    expect(page.locator(".facts")).to_contain_text("0 12 15 6 *")
    expect(button(page, "Resume")).to_have_count(0)


def test_the_oldest_of_many_approvals_keeps_its_note_and_enter_sends_it(shared, page):
    def ask(name):
        inputs = [v1.Message(text=plan(("bash", f"echo {name}")))]
        shared.v1.StartTurn(v1.StartTurnRequest(conversation=name, inputs=inputs))

    ask("oldest")
    until(lambda: "pendingApproval" in shared.status("oldest"))
    page.goto(f"http://{shared.address}/#/inbox")
    page.get_by_label("Note for the agent").fill("not that one")
    for number in range(52):
        ask(f"asks-{number}")
    cards = page.locator(".question:not(.closed)")
    expect(cards).to_have_count(53)
    expect(page.get_by_label("Note for the agent").first).to_be_focused()

    page.get_by_role("link", name="Runs").click()
    page.go_back()
    expect(cards).to_have_count(53)
    note = cards.first.get_by_label("Note for the agent")
    expect(note).to_have_value("not that one")
    expect(note).to_be_enabled()
    note.press("Enter")
    expect(page.locator("#toast")).to_have_text("Denied for conversation/oldest: echo oldest")
    assert [event["comment"] for event in shared.log("oldest", "approval_decided")] == ["not that one"]
    shared.v1.Delete(ref("asks-0"))
    expect(cards).to_have_count(51)


def test_a_hung_or_killed_server_is_noticed_what_was_loading_recovers_and_an_old_link_does_no_harm(ax, page):
    ax.turn("c", plan(("bash", "echo made > made")), "--yes")
    ax.turn("c", plan(("bash", "echo next")), code=3)
    with tracing(ax, "conversation/c") as link:
        page.goto(link)
        expect(page.locator(".question")).to_be_visible()
        old = page.context.new_page()
        old.goto(link.split("key=")[0] + "key=of-yesterday")
        expect(old.locator(".question")).to_be_visible()
        old.close()
        page.reload()
        expect(page.locator(".question")).to_be_visible()

        page.set_viewport_size(PHONE)
        server = json.loads(ax.run("daemon", "status", "-o", "json"))["pid"]
        os.kill(server, signal.SIGSTOP)
        try:
            page.locator(".row.tool").click()
            expect(page.locator(".changes")).to_have_text("Loading…")
            expect(page.locator(".offline")).to_contain_text("The server does not answer.")
        finally:
            os.kill(server, signal.SIGKILL)
        expect(page.locator(".offline")).to_contain_text("start it with `ax daemon start`")
        assert is_legible(page.locator(".offline"))
        ax.run("daemon", "start")
        expect(page.locator(".patch .plus")).to_have_text("+made")
        button(page, "Approve").click()
        expect(page.locator(".title .phase")).to_have_text("Completed")
        expect(page.locator(".offline")).to_be_empty()
