"""The web pages, in a real Chromium."""

import json
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, urlsplit

from browsing import button, row, tracing
from playwright.sync_api import expect
from stage import plan
from wire import until

pytest_plugins = ["browsing"]
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script><a href=javascript:alert(3)>x</a>"


def post(address, method, request, **headers):
    """The status, and the last line of the answer."""
    connection = HTTPConnection(address)
    connection.request("POST", f"/ui/api/{method}", json.dumps(request), {"Content-Type": "application/json"} | headers)
    response = connection.getresponse()
    return response.status, response.read().decode().splitlines()[-1]


def test_a_live_run_is_approved_forked_and_compared(ax, page):
    (ax.work / "notes").write_text("first\n")
    ax.turn("c", "hello")
    with tracing(ax, "conversation/c") as link:
        page.goto(link)
        expect(row(page, "heard: hello")).to_be_visible()
        assert "key" not in page.url

        ax.turn("c", plan(("bash", "echo second >> notes"), ("original", "nest 1 deep")), code=3)
        expect(page.locator(".question pre")).to_have_text("echo second >> notes")
        page.keyboard.press("i")
        button(page, "Approve").click()
        expect(page.get_by_text("Nothing waits for you")).to_be_visible()
        page.go_back()
        expect(row(page, "results:")).to_be_visible()
        expect(page.locator("[aria-level='3']").filter(has_text="DEEP")).to_be_visible()

        page.locator(".row.tool").click()
        expect(page.locator(".patch .plus")).to_have_text("+second")
        page.get_by_role("link", name="Files", exact=True).click()
        page.get_by_role("link", name="notes").click()
        page.reload()
        expect(page.locator(".detail pre")).to_have_text("first\nsecond")

        row(page, "Approved").click()
        expect(page.locator(".detail h2")).to_have_text("Approved")
        page.keyboard.press("f")
        page.get_by_label("Name").fill("other")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("conversation/other")
        page.get_by_label("Note for the agent").fill("leave it")
        button(page, "Deny").click()
        expect(page.locator(".title .phase")).to_have_text("Completed")

        page.get_by_role("link", name="Forks").click()
        expect(page.locator(".family ul ul")).to_contain_text("other")
        expect(page.locator(".sides section.card").nth(0)).to_contain_text("Approved")
        expect(page.locator(".sides section.card").nth(1)).to_contain_text("leave it")
        expect(page.locator(".sides")).not_to_contain_text("heard: hello")
        expect(page.locator(".patch .minus")).to_have_text("-second")


def test_a_sandbox_shows_its_commands_their_files_and_its_rewinds(ax, page):
    ax.run("create", "sandbox", "box")
    ax.run("ssh", "box", "--", "sh", "-c", 'echo "$0" | tee note; exit 3', HOSTILE, code=3)
    page.goto(f"http://{ax.address}/#/?kind=sandbox")
    page.get_by_role("link", name="sandbox/box").click()
    page.get_by_role("link", name="Timeline").click()
    row(page, "exit 3").click()
    expect(page.locator(".detail pre.output")).to_have_text(HOSTILE)
    expect(page.locator(".detail .patch .plus")).to_have_text(f"+{HOSTILE}")
    ax.run("rewind", "box", "--to", "1")
    row(page, "to event 1").click()
    expect(page.locator(".detail .patch .minus")).to_have_text(f"-{HOSTILE}")
    expect(row(page, "Files saved")).to_have_count(0)
    page.get_by_role("link", name="Commands").click()
    expect(page.locator(".entry.command")).to_contain_text(["exit 3"])


def test_the_fleet_is_live_and_tasks_are_controlled(ax, page):
    page.goto(f"http://{ax.address}/")
    expect(page.get_by_text("Nothing has run yet")).to_be_visible()
    ax.run("run", "--name", "broken", "-l", "batch=a", "--", "false", code=1)
    ax.run("run", "--name", "slow", "-a", "team", "-d", "--", "sleep", "1000")
    names = page.locator("a.name")
    expect(names).to_contain_text(["slow", "broken"])
    page.get_by_role("region", name="Failures").get_by_role("link", name="Error").click()
    expect(names).to_have_text(["default · task/broken"])
    page.goto(f"http://{ax.address}/#/?selector=batch=b")
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.goto(f"http://{ax.address}/#/?atespace=team")
    expect(names).to_have_text(["team · task/slow"])
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    for verb, phase in [("Suspend", "Suspended"), ("Resume", "Running")]:
        button(page, verb).click()
        expect(page.locator(".title .phase")).to_have_text(phase)
    ax.restart()
    expect(row(page, "Recovered")).to_be_visible()
    button(page, "Cancel").click()
    button(page, "Cancel the run").click()
    expect(row(page, "Cancelled")).to_be_visible()
    ax.run("delete", "slow", "-a", "team")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("not found")


def test_a_question_for_input_is_answered_in_words(ax, page):
    script = Path(__file__).parents[1] / "tools/a2a_agent.py"
    with subprocess.Popen([sys.executable, "-B", script, ax.folder], stdout=subprocess.PIPE) as agent:
        try:
            address = f"127.0.0.1:{int(agent.stdout.readline())}/stream"
            ax.configure(registry={"remote_agents": [{"id": "travel", "protocol": "a2a", "address": address}]})
            ax.restart()
            assert "ax.yaml --input TEXT" in ax.turn("trip", "book", "--agent", "travel", code=3)
            page.goto(f"http://{ax.address}/#/inbox")
            page.get_by_label("Answer").fill("Paris")
            button(page, "Answer").click()
            ax.until_status("trip", phase="Completed")
            assert "Booked Paris." in ax.run("logs", "conversation/trip")
        finally:
            agent.kill()


def test_what_an_agent_wrote_stays_text(ax, page):
    name, file = f"{HOSTILE}/?#%", HOSTILE.replace("/", "")
    ax.turn(name, plan(("bash", f"echo '{HOSTILE}' | tee '{file}' # \u202eevil")), code=3)
    page.goto(f"http://{ax.address}/#/inbox")
    expect(page.locator(".question pre")).to_have_text(f"echo '{HOSTILE}' | tee '{file}' # ‹U+202E›evil")
    button(page, "Approve").click()
    ax.until_status(name, phase="Completed")
    step = ax.log(name, "tool_started")[0]["seq"]
    run = f"run/default/conversation/{quote(name, safe='')}?"
    for view, place in [
        ("", "a.name"),
        (f"{run}step={step}", ".patch .plus"),
        (f"{run}step={step}&pane=files&path={quote(file)}", ".detail pre"),
        (f"{run}tab=output", ".entry.tool pre.output"),
    ]:
        page.goto("about:blank")  # Otherwise the view before could be judged in this one's place.
        page.goto(f"http://{ax.address}/#/{view}")
        expect(page.locator(place)).to_contain_text(HOSTILE)
        assert page.locator("main img, main script, a[href^='javascript']").count() == 0
    # Even a mistake in the pages could not make markup of it.
    assert "TrustedHTML" in page.evaluate(
        "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.message } }"
    )


def test_a_long_log_has_elements_only_for_the_rows_in_sight(ax, page):
    ax.turn("c", "hello")
    header, *events = map(json.loads, ax.run("export", "conversation/c").splitlines())
    steps = [events[-1] | {"type": "step_finished", "name": f"step-{n}", "text": ""} for n in range(10_000)]
    events = [event | {"seq": n + 1} for n, event in enumerate(events[:-1] + steps + events[-1:])]
    (ax.work / "long").write_text(
        "".join(json.dumps(line) + "\n" for line in [header | {"lastSeq": len(events)}, *events])
    )
    ax.run("import", "long", "--name", "long")
    page.goto(f"http://{ax.address}/#/run/default/conversation/long")
    expect(row(page, "step-9999")).to_be_visible()
    assert page.get_by_role("treeitem").count() < 100
    page.get_by_role("tree").press("Home")
    expect(row(page, "hello").first).to_be_visible()


def test_other_sites_and_other_users_are_refused(ax):
    everything = {"atespace": "*"}
    assert post(ax.address, "Overview", everything) == (200, '{"end":true}')
    assert post(ax.address, "Overview", everything, Origin="http://127.0.0.1:1")[0] == 403
    assert post(ax.address, "Overview", everything, Host="site.example", Origin="http://site.example")[0] == 403
    assert "InvalidArgument" in post(ax.address, "Overview", everything, **{"Content-Type": "text/plain"})[1]
    assert "Unimplemented" in post(ax.address, "Stop", {})[1]

    # The port admits ordinary users, who do not see a run that was given a path of the host.
    ax.run("run", "--name", "owners", "--mount", ax.work, "--", "true")
    owners = {"kind": "task", "name": "owners"}
    assert "PermissionDenied" in post(ax.address, "Get", owners)[1]
    connection = HTTPConnection(ax.address)
    connection.request("POST", "/ui/api/Overview", json.dumps(everything), {"Content-Type": "application/json"})
    assert json.loads(connection.getresponse().readline()) == {"result": {}}

    opener = ax.folder / "opener"
    opener.write_text(f'#!/bin/sh\necho "$1" > {ax.folder}/given\n')
    opener.chmod(0o700)
    ax.env["BROWSER"] = str(opener)
    with tracing(ax) as link:
        address, key = urlsplit(link).netloc, link.split("key=")[1]
        assert post(address, "Get", owners, Authorization=f"Bearer {key}") == (200, '{"end":true}')
        for headers in [{}, {"Authorization": "Bearer wrong"}]:
            assert "Unauthenticated" in post(address, "Get", owners, **headers)[1]
        given = Path(until(lambda: (ax.folder / "given").exists() and (ax.folder / "given").read_text().strip()))
        assert link in given.read_text() and given.stat().st_mode & 0o077 == 0
    assert not given.exists()
    assert "loopback" in ax.run("trace", "--addr", "0.0.0.0:0", code=2)
