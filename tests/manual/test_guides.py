"""The README, the start page and the guides work as they are printed. pages.py says how their blocks are read."""

import json
import re
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
from pages import ROOT, blocks
from reader import Reader, shows
from scripted import Model

GUIDES = sorted(str(page.relative_to(ROOT)) for page in (ROOT / "docs/guides").iterdir())
PAGES = ["README.md", "docs/start.md", *GUIDES]


def answer(request: dict[str, Any]) -> Any:
    """What the model says to each prompt in the pages."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return "Done."
    is_stronger = request["model"] == "gpt-6.1-terra"
    answers = {
        "List the files": "README.md and crates.",
        "Add a last line": {"command": "echo done >> notes.txt"},
        "Fix greet.py": """echo 'print("hi")' > greet.py; git commit -qam 'Close the bracket'""",
        "twice n": "def solve(n):\n    return 2 * n\n",
        "Roman numerals": f"def solve(n):\n    return '{'XLIX' if is_stronger else 'IL'}'\n",
        "Say hello": "Hello.",
    }
    return next(said for prompt, said in answers.items() if prompt in json.dumps(last))


@pytest.fixture
def reader() -> Iterator[Reader]:
    # A socket's path must be short, which pytest's own folders are not.
    with Model() as model, tempfile.TemporaryDirectory(prefix="ax-manual-", ignore_cleanup_errors=True) as home:
        model.script = answer
        with closing(Reader(Path(home), model.url)) as reader:
            reader.env |= {"ANTHROPIC_BASE_URL": model.url}
            yield reader


def test_the_readmes_two_commands_work_and_leave_the_folder_alone(reader: Reader) -> None:
    shutil.copytree(ROOT / "crates/ax-core", reader.folder / "crates/ax-core")
    reader.follow("README.md")
    assert (reader.folder / "crates/ax-core/src/lib.rs").exists()
    assert re.match(r" *\d+ total\n", reader.run("ax logs count"))
    assert "deleted file" in reader.run("ax diff count")
    assert "README.md and crates." in reader.run('ax logs "$(ax get conversations -o name)"')


def test_getting_started(reader: Reader) -> None:
    reader.follow("docs/start.md")
    assert (reader.home / "ax-demo/notes.txt").read_text() == "one\ntwo\ndone\n"
    assert reader.run("ax ssh before -- cat notes.txt") == "one\ntwo\nthree\n"


def test_running_a_coding_agent(reader: Reader) -> None:
    shutil.copy(Path(__file__).with_name("claude"), reader.bin)
    reader.env["ANTHROPIC_API_KEY"] = "scripted"
    reader.follow("docs/guides/coding-agent.md")
    assert (reader.home / "ax-app/greet.py").read_text() == 'print("hi")\n'


def test_evaluating_and_then_training_on_the_same_cases(reader: Reader) -> None:
    reader.follow("docs/guides/evaluate.md")
    reader.follow("docs/guides/train.md")

    def lines(name: str) -> list[Any]:
        return [json.loads(line) for line in (reader.home / "ax-eval" / name).read_text().splitlines()]

    assert [line["extra"]["score"] for line in lines("trajectories.jsonl")] == [1, 1, 0, 0]
    assert [line["instance_id"] for line in lines("predictions.jsonl")] == ["double", "roman"]
    assert [line["extra"]["score"] for line in lines("step-1.jsonl")] == [1, 1, 1, 0, 0, 0]


def test_moving_from_e2b(reader: Reader) -> None:
    reader.env["PATH"] = f"{ROOT}/.cache/e2b/bin:{reader.env['PATH']}"
    # A built image is found before any registry is asked.
    shutil.copy(ROOT / ".cache/registry/busybox", reader.folder)
    shutil.copy(ROOT / "tests/e2b/tiny.Dockerfile", reader.folder / "Dockerfile")
    reader.run("ax build -q -t debian:13 .")
    reader.follow("docs/guides/moving-from-e2b.md")
    assert (reader.home / "ax-e2b/answer.py").read_text() == "print(6 * 7)"


def test_moving_from_googles_ax(reader: Reader) -> None:
    (reader.folder / "eventlog").mkdir()
    message = {"role": "user", "content": {"text": {"text": "Said to AX"}}}
    event = {"conversation_id": "old", "seq": 1, "exec_id": "e", "state": "STATE_COMPLETED", "messages": [message]}
    with closing(sqlite3.connect(reader.folder / "eventlog/log.sqlite")) as log, log:
        log.execute(
            "CREATE TABLE conversation_log AS SELECT 'old' conversation_id, 1 seq, ? payload", [json.dumps(event)]
        )
    reader.follow("docs/guides/moving-from-ax.md")
    assert "Said to AX" in reader.run("ax logs conversation/old")


def test_operating_a_server(reader: Reader) -> None:
    reader.follow("docs/guides/operate.md")
    restored = "ax daemon stop; export AX_HOME=~/ax-restored; trap 'ax daemon stop' EXIT; ax logs trial"
    assert "1 nights.txt" in reader.run(restored)


def test_every_guide_is_followed_here_and_few_blocks_are_not_run() -> None:
    assert [page for page in PAGES if f'follow("{page}")' not in Path(__file__).read_text()] == []
    assert len([block for page in PAGES for block in blocks(page) if block.why_not_run]) <= 5


def test_commands_that_are_only_mentioned_have_real_names_and_flags(reader: Reader) -> None:
    texts = [block.text.replace("\\\n", "") for page in PAGES for block in blocks(page) if block.why_not_run]
    texts += [span for page in PAGES for span in re.findall(r"`(ax [^`\n]+)`", (ROOT / page).read_text())]
    mentioned = {found for text in texts for found in re.findall(r"^ax ((?:daemon )?\w+)(.*?)(?: -- |#|$)", text, re.M)}
    assert len(mentioned) > 20
    for command, rest in mentioned:
        help = subprocess.check_output([reader.bin / "ax", *command.split(), "--help"], text=True)
        assert set(re.findall(r" (--[\w-]+)", rest)) <= set(re.findall(r"--[\w-]+", help)), f"ax {command}{rest}"


def test_output_matches_only_whole_lines_in_their_order() -> None:
    assert shows("a   1\nnoise\nb 2 s\n", "a 1\n\nb … s\n")
    assert not shows("b\na\n", "a\nb\n")
    assert not shows("mean 0.55\n", "mean 0.5\n")
