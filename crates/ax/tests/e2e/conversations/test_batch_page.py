"""A batch's page, in a real Chromium."""

import json

from browsing import button
from playwright.sync_api import expect

pytest_plugins = ["browsing"]
HOSTILE = "<img src=x onerror=alert(1)>"
# The agent has the model ask for a tool, and answers with the word that its case has for this attempt.
AGENT = """
set -- $WORDS; shift $((AX_ATTEMPT - 1))
curl -s "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" \
  -d '{"model": "gpt-5.5", "messages": [{"role": "user",
    "content": "[[\\"bash\\", {\\"command\\": \\"ls -l\\", \\"why\\": \\"attempt '$AX_ATTEMPT'\\"}]]"}]}' > /dev/null
case $1 in wait) sleep 1000;; crash) echo 0 > answer; exit 7;; esac
echo $1 > answer
"""
VERIFIER = f'echo "{HOSTILE} got $(cat answer)"; cp answer /logs/verifier/reward.txt'


def start(ax, name, cases, *flags):
    (ax.work / "cases.jsonl").write_text("".join(json.dumps({"id": id, "words": cases[id]}) + "\n" for id in cases))
    each = ["--each", "cases.jsonl", "--id", "id", "--attempts", 2, "--env", "WORDS={{words}}", "--verify", VERIFIER]
    ax.run("run", "-d", "--name", name, *each, "--model", "openai/gpt-5.5", *flags, "--", "sh", "-c", AGENT)


def results(ax, *names):
    return json.loads(ax.run("results", *names, "-o", "json"))


def total(page, title):
    return page.locator(".total:visible").filter(has=page.get_by_text(title, exact=True)).locator("> :last-child")


def expect_totals(page, summary):
    expect(total(page, "Mean score")).to_have_text(f"{summary['mean']:.3f} ± {summary['standardError']:.3f}")
    for k, estimate in summary["passAt"].items():
        expect(total(page, f"pass@{k}")).to_have_text(f"{estimate:.3f}")
    ended = summary["attempts"] - summary["unfinished"]
    expect(total(page, "Attempts ended")).to_have_text(f"{ended} of {summary['attempts']}")


def test_a_batch_is_followed_live_and_explains_its_failures(ax, page):
    cases = {"easy": "1 1", HOSTILE: "0.999 crash", "odd": "nonsense 0.5", "slow": "wait 1"}
    start(ax, "eval", cases, "--parallel", 1)
    page.goto(f"http://{ax.address}/#/?selector=!batch,!verifier-in")
    page.get_by_role("link", name="task/eval", exact=True).click()

    # Each cell says in text what its colour says.
    cells = page.locator(".cases .cell")
    expect(cells).to_have_text(["1", "1", ".99", "0", "!", ".5", "…", ""])
    expect(page.locator(".cases .case")).to_have_text(list(cases))
    assert len({cells.nth(n).evaluate("cell => getComputedStyle(cell).backgroundColor") for n in [0, 3, 5]}) == 3
    expect_totals(page, results(ax, "eval")["summary"])
    ax.run("cancel", "eval-3")
    expect(cells).to_have_text(["1", "1", ".99", "0", "!", ".5", "!", "1"])
    expect(page.locator(".title .phase")).to_have_text("Failed")
    summary = results(ax, "eval")["summary"]
    expect_totals(page, summary)
    expect(total(page, "Tokens")).to_have_text(f"{summary['promptTokens'] + summary['completionTokens']:,}")
    expect(total(page, "Cost")).to_have_text(f"${summary['costUSD']:.4f}")

    failures = page.get_by_role("region", name="Failures")
    assert summary["failures"] == {"Error": 1, "VerifierError": 1, "Cancelled": 1}
    groups = ["Scored below 1 2", "Agent error 1", "Verifier error 1", "Cancelled 1"]
    expect(failures.locator(".group > a")).to_have_text(groups)
    expect(failures).to_contain_text("exit code 7")
    failures.get_by_role("link", name="Verifier error").click()
    expect(page.locator(".cases .case")).to_have_text(["odd"])
    expect(page.locator(".cases .cell:not(.dimmed)")).to_have_text(["!"])
    page.get_by_role("link", name="Show all").click()

    # One click shows all three, and the address leads back to them.
    cells.nth(3).click()
    for _ in range(2):
        expect(page.get_by_role("region", name="Verifier's output")).to_contain_text(f"{HOSTILE} got 0")
        expect(page.get_by_role("region", name="Patch").locator(".patch .plus")).to_have_text("+0")
        expect(page.locator(".said")).to_contain_text(["attempt 2", "ls -l"])
        expect(page.locator(".said .call > strong")).to_have_text("bash")
        expect(page.locator(".attempt > header")).to_contain_text("exit code 7")
        page.reload()
    page.get_by_role("link", name="task/eval-1-2", exact=True).click()
    page.get_by_role("link", name="eval", exact=True).click()

    for measure in ["cost", "time"]:
        plot = page.get_by_role("img", name=f"Score against {measure}, for 6 attempts")
        plot.scroll_into_view_if_needed()
        dots = [dot.removesuffix("h0").split() for path in plot.locator(".dots").all() for dot in dots_of(path)]
        x, y = max(([int(x), int(y)] for x, y in dots), key=lambda dot: dot[1])
        page.mouse.click(plot.bounding_box()["x"] + x, plot.bounding_box()["y"] + y)
        expect(page.locator(".attempt > header h2")).to_have_text(f"Case {HOSTILE}, attempt 2")
        page.keyboard.press("Escape")
        expect(page.locator(".attempt")).to_be_hidden()

    ax.run("verify", "eval", "-d", "--verify", "grep -qx 0 answer")
    expect(cells).to_have_text(["0", "0", "0", "1", "0", "0", "!", "0"])
    expect_totals(page, results(ax, "eval")["summary"])
    ax.run("delete", "eval")
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()
    start(ax, "eval", {"another": "1 1"})
    expect(page.locator(".cases .case")).to_have_text(["another"])


def dots_of(path):
    return path.get_attribute("d").split("M")[1:]


def test_two_batches_are_compared_as_ax_results_compares_them(ax, page):
    start(ax, "old", {"same": "1 0", "up": "0 0", "down": "1 1", "gone": "1 1"})
    start(ax, "new", {"down": "1 0", "up": "1 0.375", "same": "0 1"})
    ax.run("wait", "old", "new")
    page.goto(f"http://{ax.address}/#/run/default/task/new")
    page.get_by_role("link", name="Compare").click()
    page.get_by_label("Compare with").fill("absent")
    button(page, "Compare").click()
    expect(page.get_by_role("alert")).to_contain_text("absent")
    page.get_by_role("link", name="old", exact=True).click()

    told = results(ax, "old", "new")
    # This is halfway between two figures of three decimals.
    assert told["difference"] == 0.0625
    expect(total(page, "Difference in mean")).to_have_text(f"{told['difference']:+.3f} ± {told['standardError']:.3f}")
    expect(total(page, "Unchanged")).to_have_text(str(told["unchanged"]))
    expect(total(page, "Scored in only one")).to_have_text(str(told["unmatched"]))
    for change, case in [("Gained", "up"), ("Lost", "down")]:
        assert [pair["id"] for pair in told[change.lower()]] == [case]
        expect(page.get_by_role("region", name=change).locator(".case")).to_have_text([case])
    lost = page.get_by_role("region", name="Lost").locator(".cell")
    for place, task, answer in [(1, "old-2-2", "+1"), (3, "new-0-2", "+0")]:
        lost.nth(place).click()
        expect(page.get_by_role("region", name="Transcript")).to_contain_text(f"task/{task}")
        expect(page.locator(".attempt .patch .plus")).to_have_text(answer)


def test_a_large_batch_draws_only_what_is_in_sight_and_reads_again_only_what_can_change(ax, page):
    (ax.work / "lines").write_text("line\n" * 2500)
    ax.run("run", "-d", "--name", "big", "--each", "lines", "--attempts", 2, "--parallel", 1, "--", "sleep", 1000)
    asked = []
    page.on("request", lambda request: request.url.endswith("/Results") and asked.append(request.post_data_json))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"http://{ax.address}/#/run/default/task/big")
    expect(total(page, "Attempts ended")).to_have_text("0 of 5,000")
    assert page.locator(".cell").count() < 200
    assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")

    ax.run("cancel", "big-0")
    expect(page.locator(".cases .cell").first).to_have_text("✕")
    assert sum(not request["slots"] for request in asked) == 1 and all(len(it["slots"]) < 50 for it in asked)
    page.locator(".cases").evaluate("view => view.scrollTop = view.scrollHeight")
    expect(page.get_by_role("link", name="Case 2499, attempt 2: not started")).to_be_attached()
    page.get_by_label("Find a case").fill("1234")
    expect(page.locator(".cases .case")).to_have_text(["1234"])


def test_the_list_of_runs_leads_to_scores_and_takes_no_low_score_for_a_failure(ax, page):
    (ax.work / "cases").write_text("right\nwrong\n")
    ax.run("run", "--name", "eval", "--each", "cases", "--verify", 'test "$AX_INPUT" = right', "--", "true")
    page.goto(f"http://{ax.address}/#/")
    rows = page.locator(".runs tbody tr")
    expect(rows).to_have_count(3)
    expect(rows.last).to_contain_text("Batch: mean score 0.500, 2 of 2 attempts ended")
    expect(page.get_by_role("region", name="Failures")).to_contain_text("Nothing has failed")
    page.get_by_label("Name").fill("eval-1-verify")
    expect(rows).to_contain_text(["Scored 0"])

    page.goto(f"http://{ax.address}/#/?selector=batch=eval")
    rows.filter(has_text="eval-1").get_by_role("link", name="case and score").click()
    expect(page.get_by_label("Attempt", exact=True).locator("header .cell")).to_have_text("0")
    page.go_back()
    page.get_by_role("link", name="See the scores of eval").click()
    expect(page.locator(".cases .cell")).to_have_text(["1", "0"])
    page.goto(f"http://{ax.address}/#/run/default/task/eval-0")
    page.get_by_role("link", name="its case and score").click()
    expect(page.get_by_label("Attempt", exact=True).locator("header .cell")).to_have_text("1")
