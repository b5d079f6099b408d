"""The programs in docs/reference/python.md, as they are printed there."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

MANUAL = Path(__file__).resolve().parents[3] / "docs/reference/python.md"
PROGRAMS = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
SANDBOX, BACKGROUND, TASKS, CHAT, FUNCTION, DURABLE, ADK, GRAPH = PROGRAMS


@pytest.mark.parametrize(
    ("program", "lines"),
    [
        (TASKS, ["1 a.py", "TODO 0", "FIXME 1"]),
        (CHAT, ['Can I run "ls"?', "None."]),
        (DURABLE, ["2"]),
        (BACKGROUND, ["b'42\\n'", "0"]),
    ],
    ids=["tasks", "chat", "durable", "background"],
)
def test_a_program_runs(rig, model, program, lines):
    model.script = lambda request: "None." if request["messages"][-1]["role"] == "tool" else {"command": "ls"}
    Path("a.py").write_text("# TODO\n")
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert sorted(filter(None, printed.splitlines())) == sorted(lines)


@pytest.mark.parametrize(
    ("program", "reply"), [(FUNCTION, "Reported."), (ADK, "Sunny."), (GRAPH, "Published.")], ids=["def", "adk", "graph"]
)
def test_an_agent_answers(rig, client, model, monkeypatch, program, reply):
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", model.url)
    monkeypatch.setenv("GEMINI_API_KEY", "scripted")
    model.script = lambda request: [{"text": "Sunny."}]
    Path("agent.py").write_text(program.replace("50051", "0"))
    rig.agent("mine", sys.executable, "agent.py")
    assert client.conversation().ask("go", agent="mine", approve_all=True).check().text == reply
