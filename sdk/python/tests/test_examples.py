import importlib.util
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from waiting import effect, effects, hold, logged, release, until


def example(rig, path, *arguments):
    return rig.python(rig.root / "examples" / path, *arguments, stdout=subprocess.PIPE)


def files(folder, **contents):
    Path(folder).mkdir()
    for name, content in contents.items():
        Path(folder, name).write_text(content)


def test_research_survives_a_kill_and_no_agent_that_finished_runs_again(rig, client, model):
    def script(request):
        instruction, text = (message["content"] for message in request["messages"])
        return effect(text.split()[0]) if instruction.startswith("Summarise") else f"{effect('write')}: {text}"

    def start():
        return example(rig, "research/research.py", "--corpus", "corpus", "--model", "openai/m", "How do otters sleep?")

    model.script = script
    documents = {"sea.md": "Tides.\n\nRafts let otters sleep.", "river.txt": "Holts house otters.", "owl.md": "Owls."}
    files("corpus", **documents)
    hold("Holts")
    program = start()
    until(lambda: "Holts" in effects() and sum(status.ok for status in client.tasks()) == 2)
    program.kill()
    rig.kill_server()
    release("Holts")
    report = start().communicate()[0]
    assert (
        report == "# How do otters sleep?\n\nwrite: [1] Rafts\n\n[2] Holts\n\n## Sources\n\n1. sea.md\n2. river.txt\n"
    )
    assert start().communicate()[0] == report
    assert (sorted(effects()), len(client.tasks())) == (["Holts", "Holts", "Rafts", "write"], 4)
    files("birds", **{"owl.md": "Owls."})
    other = example(rig, "research/research.py", "--corpus", "birds", "--model", "openai/m", "How do otters sleep?")
    assert other.communicate()[0].startswith("Nothing in the corpus")


class GitHub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/repos/acme/shop/pulls/42/comments"):
            self.answer(json.dumps(self.server.comments))
        elif self.path == "/repos/acme/shop/pulls/42":
            self.answer("+the diff" if "diff" in self.headers["Accept"] else '{"head": {"sha": "abc"}}')

    def do_POST(self):
        comment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.comments.append(comment | {"html_url": f"url-{comment['body']}"})
        effect(comment["body"])
        self.answer(json.dumps(self.server.comments[-1]))

    def answer(self, body):
        self.send_response(200 if self.headers["Authorization"] == "Bearer token" else 401)
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def github(rig, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), GitHub) as server:
        server.comments = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("GITHUB_API_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("GITHUB_TOKEN", "token")
        yield server
        server.shutdown()


def test_the_reviewer_posts_each_approved_comment_once_though_killed_while_posting(rig, client, model, github):
    def start():
        return rig.agent("review", sys.executable, rig.root / "examples/review/review.py", "--port", "{port}")

    found = [{"path": "a.py", "line": line, "body": body} for line, body in enumerate(["one", "two", "three"], 1)]
    model.script = lambda request: f"Here [as asked]:\n```json\n{json.dumps(found)}\n```"
    agent, chat = start(), client.conversation()
    assert chat.ask("acme/shop#42", agent="review").approval.question == "Post on acme/shop#42 at a.py:1?\none"
    assert github.comments == []
    hold("one")
    chat.approve()
    until(effects)
    agent.kill()
    agent.wait()
    release("one")
    start()
    chat.deny(chat.wait().approval)
    chat.approve(chat.wait().approval)
    assert chat.wait().check().text == "url-one\nurl-three\nPosted 2 of 3 comments."
    assert [(comment["body"], comment["commit_id"]) for comment in github.comments] == [
        ("one", "abc"),
        ("three", "abc"),
    ]
    assert [request["messages"][-1]["content"][-9:] for request in model.requests] == ["+the diff"]
    again = chat.ask("https://github.com/acme/shop/pull/42/files")
    assert again.approval.question.endswith("two")
    chat.deny()
    assert (chat.wait().check().text.count("already there"), len(github.comments)) == (2, 2)


@pytest.mark.parametrize("fork", [["--input", "Fix it"], ["--at", "2"]])
def test_the_evaluation_reports_outcome_tokens_time_and_files_of_both_forks(rig, client, model, fork):
    def script(request):
        is_done = request["messages"][-1]["role"] == "tool" or request["model"] == "base"
        return "Done." if is_done else {"command": f"echo {request['model']} > answer"}

    model.script = script
    files("app", answer="none\n")
    client.conversation("bug", dir="app").ask("Look", model="openai/base").check()
    arguments = ["bug", "openai/right", "openai/wrong", "--check", "grep right answer", *fork]
    report = example(rig, "evaluate/evaluate.py", *arguments).communicate()[0]
    assert re.search(r"\| openai/right \| Passed \| 220 \| \d+\.\d \|", report), report
    assert re.search(r"\| openai/wrong \| Failed the check .* \| 220 \|", report), report
    assert "\n-right\n+wrong\n" in report
    assert client.conversation("bug").read("answer") == b"none\n"


def test_an_interrupted_evaluation_stops_both_forks(rig, client, model):
    model.script = lambda request: "Done." if request["model"] == "base" else effect(request["model"])
    client.conversation("bug").ask("Look", model="openai/base").check()
    hold("one")
    hold("two")
    program = example(rig, "evaluate/evaluate.py", "bug", "openai/one", "openai/two", "--input", "Fix it")
    until(lambda: len(effects()) == 2)
    program.send_signal(signal.SIGINT)
    assert program.wait() == 130
    assert sorted(status.reason or "" for status in client.conversations()) == ["", "Cancelled", "Cancelled"]
    release("one")
    release("two")


def test_the_migration_collects_a_patch_for_each_task_that_git_applies(rig, client):
    sources = {
        ".a.py": "old()\n",
        "-b c.py": "old(); old()\r\n",
        "same.py": "new()\n",
        "bad.py": "old(\n",
        "x.md": "old",
    }
    files("shop", **sources)
    subprocess.run("git init -q && git add .", shell=True, cwd="shop", check=True)
    command = ["sh", "-c", """grep -q ')' "$1" && sed -i s/old/new/g "$1" """, "sh", "{}"]
    for _ in range(2):
        program = example(rig, "migrate/migrate.py", "shop", "*.py", "--out", "patches", "--", *command)
        outcomes = sorted(line.split()[0] for line in program.communicate()[0].splitlines())
        assert (outcomes, program.returncode, len(client.tasks())) == (
            ["failed", "patched", "patched", "unchanged"],
            1,
            4,
        )
    assert example(rig, "migrate/migrate.py", "shop", "*.md", "--out", "patches", "--", "true").wait() == 1
    assert (Path("shop/.a.py").read_text(), len(client.tasks())) == ("old()\n", 4)
    subprocess.run("git apply ../patches/*.patch", shell=True, cwd="shop", check=True)
    migrated = {name: Path("shop", name).read_bytes().decode() for name in sources}
    assert migrated == sources | {".a.py": "new()\n", "-b c.py": "new(); new()\r\n"}


def test_the_rust_agent_goes_on_from_the_run_at_which_it_was_killed(rig, client):
    def start():
        return rig.agent("flakes", rig.root / "target/debug/flake-hunter", "127.0.0.1:{port}")

    files("flags")
    agent, chat = start(), client.conversation(mounts=["flags"])
    script = f"""echo >> runs; n=$(wc -l < runs)
        [ $n = 3 ] && until [ -e {rig.folder}/flags/go ]; do sleep 0.05; done
        echo run $n; [ $((n % 2)) = 1 ]"""
    chat.send(f"5 {script}", agent="flakes")
    logged(chat, "step_finished", 2)
    agent.kill()
    agent.wait()
    logged(chat, "call_failed")
    Path("flags/go").touch()
    start()
    assert chat.wait().check().text == "2 of 5 runs failed. Run 2 exited with 1:\nrun 2\n"
    assert chat.read("runs") == b"\n" * 5


def test_the_rollouts_find_the_two_patches_that_mend_a_real_package_though_the_server_is_killed(rig, client):
    here, released = rig.root / "examples/rollouts", Path(importlib.util.find_spec("smmap").origin).parent
    shutil.copytree(released, "smmap/smmap", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["git", "apply", here / "bugs.patch"], cwd="smmap", check=True)
    # In place of pip, which would need an index. It counts its runs, and no test passes without it.
    setup = (
        "echo >> ~/setups; mkdir -p $(python3 -m site --user-site) && pwd > $(python3 -m site --user-site)/smmap.pth"
    )
    tests = "cd / && test $(wc -l < ~/setups) = 1 && python3 -m unittest -v smmap.test.test_util"
    arguments = ["smmap", here / "candidates", "--setup", setup, "--test", tests, "--out", "best.patch"]
    program, lines = example(rig, "rollouts/rollouts.py", *arguments), []
    for line in program.stdout:
        lines.append(line.strip())
        if len(lines) in (1, 2, 4, 7):
            rig.kill_server()
    assert (program.wait(), lines[-1]) == (0, "Best: round-up + window-end, with all 4 tests passing. See best.patch.")
    assert {"round-up: 2 passed", "no-rounding: 1 passed, rewound", "stale: does not apply"} <= set(lines), lines
    subprocess.run(["git", "apply", "../best.patch"], cwd="smmap", check=True)
    assert Path("smmap/smmap/util.py").read_text() == (released / "util.py").read_text()
    assert client.sandboxes() == []
