"""Files, diffs and forks, in a real Chromium."""

import json
import re
from datetime import datetime, timedelta

from browsing import button, row, shell, visit
from playwright.sync_api import expect
from stage import plan

pytest_plugins = ["browsing"]


def changed(page, path):
    return page.locator("details.file").filter(has=page.locator("summary code").get_by_text(path, exact=True))


def fork_from(page, text, name):
    row(page, text).first.click()
    expect(row(page, text).first).to_have_attribute("aria-selected", "true")
    button(page, "Fork from here").click()
    page.get_by_label("Name").fill(name)
    return page.get_by_role("dialog")


def submit(page, run):
    button(page.get_by_role("dialog"), "Fork").click()
    expect(page.locator("h1")).to_have_text(run)


def test_ignored_files_modes_binaries_and_long_lines_are_all_in_a_diff(shared, page):
    first = "echo .env > .gitignore; echo A=0 > .env; touch run.sh key; printf 'a\\0' > data"
    second = "echo A=1 > .env; chmod 755 run.sh; chmod 600 key; printf 'a\\0b' > data; printf %03000d 7 > long"
    shared.turn("files", plan(("bash", first), ("bash", f"{second}; touch ~/rc")), "--yes")
    visit(page, shared, "conversation/files")
    page.locator(".row.tool").last.click()
    expect(changed(page, ".env").locator("summary")).to_contain_text("ignored by git")
    expect(changed(page, ".env").locator(".patch .plus")).to_have_text("+A=1")
    expect(changed(page, "run.sh").locator("summary")).to_have_text("run.shmode 644 → 755")
    expect(changed(page, "key").locator("summary")).to_have_text("keymode 644 → 600")
    expect(changed(page, "data").locator("summary")).to_have_text("databinary, 2 B → 3 B")
    button(page, "Show 1,001 more characters").click()
    expect(changed(page, "long").locator(".patch .plus")).to_have_text(f"+{7:03000}")
    page.get_by_text("1 file, outside the workspace").click()
    expect(changed(page, "rc").last).to_contain_text("added")

    shared.run("fork", "conversation/files", "--name", "files-b")
    shared.turn("files-b", plan(("bash", "echo A=2 > .env")), "--yes")
    visit(page, shared, "conversation/files", "tab=forks")
    patch = page.locator(".comparison .patch")
    expect(patch.locator(".minus, .plus")).to_have_text(["-A=1", "+A=2"])
    # The comparison is fetched again when a side changes, and what the reader closed stays closed.
    changed(page, ".env").last.locator("summary").click()
    shared.turn("files-b", plan(("bash", "echo new > later")), "--yes")
    expect(patch.locator(".plus")).to_have_text(["+new"])


def test_a_rows_number_its_files_and_its_changes_are_of_one_event_until_that_is_thinned(shared, page):
    shared.turn("numbered", plan(("bash", "echo made > made")), "--yes")
    started, finished = (shared.log("numbered", kind)[0]["seq"] for kind in ["tool_started", "tool_finished"])
    visit(page, shared, "conversation/numbered", f"step={finished}&pane=files")
    expect(page.locator(".row.tool .seq")).to_have_text(f"{started}–{finished}")
    expect(page.locator(".detail")).to_contain_text(f"--at {finished}")
    expect(page.locator(".listing")).to_contain_text("made")

    page.locator(".row.turn").click()
    expect(page.locator(".detail")).to_contain_text(f"--at {shared.log('numbered')[-1]['seq']}")
    expect(page.locator(".listing")).to_contain_text("made")
    page.get_by_role("link", name="Details").click()
    expect(page.locator(".patch .plus")).to_have_text("+made")

    shared.turn("numbered", plan(("bash", "echo 2 > made"), ("bash", "echo 3 > made")), "--yes")
    shared.run("gc", "conversation/numbered", "--keep-history", "1")
    page.locator(".row.tool").first.click()
    for pane in ["Details", "Files"]:
        page.get_by_role("link", name=pane, exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text(f"no longer has the files of event {finished}")


def import_with_delays(ax, run, name, delays):
    """Imports a copy of a run in which each event of a type in `delays` comes that many seconds later."""
    lines, shift = [json.loads(line) for line in ax.run("export", run).splitlines()], timedelta(days=-1)
    for event in (line for line in lines if "seq" in line and "time" in line):
        shift += timedelta(seconds=delays.get(event["type"], 0))
        event["time"] = (datetime.fromisoformat(event["time"]) + shift).isoformat()
    (ax.work / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    ax.run("import", name, "--name", name)


def test_times_count_work_and_not_waiting(shared, page):
    shared.turn("timed", "hello")
    shared.run("fork", "conversation/timed", "--name", "timed-fork")
    shared.turn("timed-fork", plan(("bash", "true")), code=3)
    shared.run("approve", "conversation/timed-fork")
    shared.until_status("timed-fork", phase="Completed")
    delays = {"turn_started": 200, "approval_decided": 90, "tool_finished": 30}
    import_with_delays(shared, "conversation/timed-fork", "slow", delays)
    shared.run("fork", "conversation/slow", "--at", "1", "--name", "slow-start")
    visit(page, shared, "conversation/slow", "tab=forks&with=slow-start")
    expect(page.get_by_role("row", name="Time at work").get_by_role("cell").first).to_have_text(re.compile(r"^3\d s$"))

    shell(shared, "asleep", "echo up; sleep 1000", "-d")
    visit(page, shared, "task/asleep")
    expect(row(page, "up").last).to_contain_text("stdout")
    shared.run("suspend", "asleep")
    expect(page.locator(".title .phase")).to_have_text("Suspended")
    took = page.locator(".row.command .number").last
    expect(page.locator(".row.command")).to_contain_text("stopped")
    before = took.inner_text(), page.locator(".gauge").last.inner_text()
    page.clock.set_fixed_time(datetime.now() + timedelta(hours=1))
    expect(page.locator(".row.wait .number").last).to_have_text("1h 0m")
    assert (took.inner_text(), page.locator(".gauge").last.inner_text()) == before

    # This fork is made a day after the event at which its source's command was running.
    import_with_delays(shared, "task/asleep", "yesterday", {})
    output = next(event for event in map(json.loads, events_of(shared, "yesterday")) if event["type"] == "output")
    shared.run("fork", "yesterday", "--at", output["seq"], "--name", "today", "--", "true")
    visit(page, shared, "task/today")
    expect(row(page, "inherited").locator(".number").last).to_have_text(re.compile(r"^[\d.]+ m?s$"))


def events_of(ax, name):
    return ax.run("events", name, "-o", "json").splitlines()


def test_a_fork_says_what_is_pending_and_drops_it_or_takes_a_new_instruction(shared, page):
    shared.turn("bad", plan(("bash", "echo harm > done")), "--yes")
    for name, choice, ending in [
        ("dropped", "Drop it, and let the model go on", "the user dropped this call"),
        ("instructed", None, "be careful"),
        ("repeated", "Run it", "printed nothing"),
    ]:
        visit(page, shared, "conversation/bad")
        dialog = fork_from(page, "Calls bash", name)
        expect(dialog.locator(".pending pre")).to_have_text("echo harm > done")
        # Nothing is chosen for the user, so Enter makes no fork.
        page.keyboard.press("Enter")
        expect(dialog.locator("[name=next]:invalid")).to_have_count(4)
        if choice:
            dialog.get_by_label(choice).check()
        else:
            dialog.get_by_label("New instruction", exact=True).fill("be careful")
        submit(page, f"conversation/{name}")
        expect(page.locator(".row.model").last).to_contain_text(ending)
        assert len(shared.log(name, "tool_started")) == (name == "repeated")

    shared.turn("asking", plan(("bash", "echo harm")), code=3)
    shared.run("fork", "conversation/asking", "--drop-pending", "--name", "by-hand")
    shared.run("delete", "conversation/asking")
    shared.run("resume", "conversation/by-hand")
    shared.until_status("by-hand", phase="Completed")
    assert not shared.log("by-hand", "tool_started")

    shell(shared, "risky", "echo harm")
    assert "only a conversation" in shared.run("fork", "risky", "--drop-pending", code=1)
    visit(page, shared, "task/risky")
    dialog = fork_from(page, "Created", "safe")
    expect(dialog.locator("pre")).to_have_text("sh -c 'echo harm'")
    dialog.get_by_label("Command", exact=True).fill("echo care")
    submit(page, "task/safe")
    expect(page.locator(".line")).to_have_text(["care"])


def test_forks_stay_related_after_a_deletion_and_a_deleted_run_is_not_shown(shared, page):
    shell(shared, "link-0", "echo old")
    for number in range(3):
        shared.run("fork", f"link-{number}", "--name", f"link-{number + 1}")
        shared.run("wait", f"link-{number + 1}")
    visit(page, shared, "task/link-1")
    shared.run("delete", "link-1")
    expect(page.get_by_text("task/link-1 was deleted")).to_be_visible()
    shell(shared, "link-1", "echo new")
    button(page, "Open the new run").click()
    expect(page.locator(".line")).to_have_text(["new"])

    visit(page, shared, "task/link-2", "tab=forks")
    expect(page.locator(".family strong")).to_have_text(["link-0", "link-2", "link-3"])
    expect(page.locator(".family ul ul ul strong")).to_have_text(["link-3"])
    expect(page.locator(".facts")).to_contain_text("fork of link-1, which was deleted")
    shared.run("fork", "link-0", "--name", "link-side")
    shared.run("delete", "link-0")
    expect(page.locator(".family strong")).to_have_text(["link-2", "link-3", "link-side"])
