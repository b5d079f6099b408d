"""Reading what a run printed, in a real Chromium."""

import re
import subprocess

from browsing import button, row, shell, visit
from playwright.sync_api import expect
from stage import plan

pytest_plugins = ["browsing"]
RED, GREEN = "rgb(242, 125, 125)", "rgb(98, 207, 143)"
COLOURED = r"""seq 20000 | awk '
    $1 == 4321 { print "\033[31mERROR\033[0m: the disk is on fire"; next }
    { print "\033[32mok\033[0m case " $1 }'; exit 1"""
# Prints a hundred lines more each time that the file `go` appears.
ON_DEMAND = """printf 'warning ' >&2; sleep .05; n=0
    while true; do seq $((n + 1)) $((n += 100)); until rm go 2>/dev/null; do sleep .02; done; done"""


def line(page, number):
    return page.locator(f".line[data-line='{number}']")


def printed_by(ax, name):
    return ax.spawn("logs", name, text=False, stderr=subprocess.DEVNULL).communicate()[0]


def downloaded(page):
    with page.expect_download() as download:
        button(page, "Download").click()
    return download.value.path().read_bytes()


def test_an_error_among_twenty_thousand_coloured_lines_is_shown_found_and_downloaded(shared, page):
    shell(shared, "coloured", COLOURED, code=1)
    visit(page, shared, "task/coloured")
    # A failed Task opens on its reason and the end of its output.
    expect(page.locator(".detail")).to_contain_text("The command exited with code 1.")
    expect(line(page, 20000)).to_be_in_viewport()

    page.get_by_label("Filter the rows").fill("error: the DISK")
    expect(page.get_by_role("treeitem")).to_have_text([re.compile("line 4,321ERROR: the disk is on fire")])
    expect(line(page, 4321)).to_be_in_viewport()

    page.get_by_role("link", name="Output").click()
    expect(page.get_by_text("20,000 lines")).to_be_visible()
    expect(line(page, 20000).get_by_text("ok")).to_have_css("color", GREEN)
    button(page, "Go to the start").click()
    expect(line(page, 1)).to_have_text("ok case 1")
    page.get_by_role("log").evaluate("log => log.scrollTo(0, log.scrollHeight / 2)")
    expect(line(page, 10010)).to_be_in_viewport()
    assert page.locator(".line").count() < 1000

    search = page.get_by_role("searchbox")
    page.keyboard.press("/")
    page.keyboard.type("on fire")
    expect(line(page, 4321).locator("mark")).to_be_in_viewport()
    expect(line(page, 4321).get_by_text("ERROR")).to_have_css("color", RED)
    search.fill("case 1999")
    expect(page.get_by_text("1 of 11", exact=True)).to_be_visible()
    search.press("Enter")
    expect(page.locator(".line[aria-current]")).to_have_text("ok case 19990")
    page.reload()
    expect(page.locator(".line[aria-current]")).to_have_text("ok case 1999")
    assert downloaded(page) == printed_by(shared, "coloured")


def test_output_reads_as_in_a_terminal_however_it_was_written(shared, page):
    writes = [
        r"10%%\r",
        r"100%%\n",
        r"a long status\r\033[Kshort\n",
        r"caf\303",
        r"\251 \033[3",
        r"1mred\033[m\n",
        r"one: 0\ntwo: 0\n\033[2Aone: 1\ntwo: 1\n",
        r"\033]0;a title\007\033[38;2;1;2;3m<b>ab\bc\033[0m\n",
    ]
    script = "".join(f"printf '{write}'; sleep .03; " for write in writes)
    shell(shared, "terminal", f"{script} echo warning >&2; sleep .03; printf end")
    visit(page, shared, "task/terminal", "tab=output")
    lines = ["100%", "short", "café red", "one: 1", "two: 1", "<b>ac", "warning", "end"]
    expect(page.locator(".line")).to_have_text(lines)
    expect(page.get_by_text("red", exact=True)).to_have_css("color", RED)
    expect(page.get_by_text("<b>a", exact=True)).to_have_css("color", "rgb(1, 2, 3)")
    expect(page.locator(".line.stderr")).to_have_text(["warning"])
    page.get_by_label("Search the output").fill("CAFÉ red")
    expect(page.locator("mark")).to_have_text("café red")
    expect(page.get_by_text("1 of 1", exact=True)).to_be_visible()


def test_output_beyond_the_log_is_paged_and_searched_and_its_gap_is_marked(shared, page):
    shell(shared, "flood", "seq -f %9999.0f 4400", "-d", "--disk", "8Mi")
    shared.run("wait", "flood")
    visit(page, shared, "task/flood", "tab=output")
    expect(line(page, 4400)).to_be_in_viewport()
    # The log itself holds 32 MiB, and the disk limit keeps only the end of the rest.
    before, _, rest = downloaded(page).partition(b"\n[ax: ")
    note, _, after = rest.partition(b"]\n")
    whole = b"".join(b"%9999d\n" % number for number in range(1, 4401))
    assert b"are missing here" in note and whole.startswith(before) and whole.endswith(after)
    assert len(before) > 31 << 20 and len(after) > 1 << 20

    first_kept = 4400 - after.count(b"\n") + 2
    page.get_by_label("Search the output").fill(str(first_kept))
    expect(page.locator(".line[aria-current]")).to_have_attribute("data-line", str(first_kept))
    expect(page.locator(".line[aria-current] mark")).to_have_text(str(first_kept))
    missing = (len(whole) - len(before) - len(after)) / (1 << 20)
    expect(page.locator(".line.note")).to_contain_text(f"{missing:.1f} MiB of output are missing here")


def test_output_is_followed_until_the_reader_scrolls_and_then_holds_still(shared, page):
    shell(shared, "live", ON_DEMAND, "-d", "--debug")
    visit(page, shared, "task/live", "tab=output")
    expect(line(page, 100)).to_be_in_viewport()
    shared.run("ssh", "live", "--", "touch", "go")
    expect(line(page, 200)).to_be_in_viewport()

    page.get_by_role("log").evaluate("log => log.scrollBy(0, -900)")
    expect(button(page, "Follow the end")).to_be_enabled()
    before = line(page, 140).bounding_box()
    shared.run("ssh", "live", "--", "touch", "go")
    expect(line(page, 300)).to_be_attached()
    assert line(page, 140).bounding_box() == before
    button(page, "Follow the end").click()
    expect(line(page, 300)).to_be_in_viewport()
    button(page, "Go back to stderr").click()
    expect(page.locator(".line.stderr")).to_be_in_viewport()
    shared.run("cancel", "live")


def test_a_transcript_is_followed_what_was_opened_stays_open_and_tools_output_is_found(shared, page):
    calls = [("bash", "printf 'x\\n\\033[31mnee%s\\n' dle"), ("bash", "seq 9000; echo nee'dle'; seq 9000")]
    shared.turn("told", plan(*calls), "--yes")
    visit(page, shared, "conversation/told", "filter=needle")
    expect(page.locator(".row.tool")).to_have_text([re.compile("line 2needle"), re.compile("line 9,001needle")])
    page.locator(".row.tool").last.click()
    expect(line(page, 9001)).to_be_in_viewport()

    page.get_by_role("link", name="Transcript").click()
    expect(page.locator(".entry").last).to_be_in_viewport()
    expect(page.locator("pre.output").get_by_text("needle")).to_have_css("color", RED)
    shared.turn("told", "second")
    expect(page.locator(".entry.done")).to_have_count(2)
    expect(page.locator(".entry").last).to_be_in_viewport()

    page.get_by_role("button", name="Show all").click()
    reply = page.locator(".entry.model").filter(has_text="results:")
    before = reply.bounding_box()
    shared.turn("told", "third")
    expect(page.locator(".entry.done")).to_have_count(3)
    expect(page.get_by_role("button", name="Show all")).to_have_count(0)
    assert reply.bounding_box() == before


def test_a_call_that_was_refused_says_why(shared, page):
    shared.turn("refused", "refuse", code=1)
    visit(page, shared, "conversation/refused")
    expect(page.locator(".row.model.is-failed")).to_contain_text("the request is malformed")
    expect(row(page, "cut off")).to_have_count(0)
