import json
import subprocess
from pathlib import Path

import ax
import pytest
from harnesses import validated, write

# It streams its second call, and its tool's output has a control sequence.
AGENT = """
import json, os, subprocess, urllib.request
messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": os.environ["TASK"]}]
while True:
    body = json.dumps({"model": "m", "messages": messages, "stream": len(messages) > 2}).encode()
    answer = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read().decode()
    if len(messages) > 2:
        break
    messages.append(json.loads(answer)["choices"][0]["message"])
    [call] = messages[-1]["tool_calls"]
    output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": output + "\\x1b[2J"})
"""


def one_command(request):
    """Runs the user's text as a command."""
    task = next(message["content"] for message in request["messages"] if message["role"] == "user")
    return "Done." if request["messages"][-1]["role"] == "tool" else {"command": task}


def outline(trajectory):
    """Each step's source and message, with the arguments of its calls and their results."""
    return [
        (
            step["source"],
            step["message"],
            *(call["arguments"] for call in step.get("tool_calls", ())),
            *(result["content"] for result in step.get("observation", {}).get("results", ())),
        )
        for step in trajectory["steps"]
    ]


def test_a_task_and_a_conversation_export_as_atif_that_harbor_accepts(rig, client, model, serve):
    def parent(ctx):
        return "The child said " + ctx.call("child", "hello")

    serve(parent=parent, child=lambda ctx: ctx.input.upper())
    model.script = one_command
    command = "echo hi | tee made"
    client.run(["python3", "-c", AGENT], name="fix", model="openai/m", env={"TASK": command}).check()
    client.conversation("chat").ask(command, model="openai/m", approve_all=True).check()
    client.conversation("team").ask("go", agent="parent").check()
    runs = ["fix", "conversation/chat", "conversation/team"]
    task, chat, team = validated("".join(rig.ax("export", run, "--format", "atif") for run in runs))

    asked, called, done = ("user", command), ("agent", "", {"command": command}), ("agent", "Done.")
    assert outline(task) == [("system", "Be brief."), asked, (*called, "hi\x1b[2J"), done]
    sent = model.requests[-1]
    assert outline(chat) == [("system", sent["messages"][0]["content"]), asked, (*called, "hi\n"), done]
    assert chat["agent"]["tool_definitions"] == sent["tools"]
    for trajectory in (task, chat):
        assert trajectory["steps"][-1]["metrics"]["prompt_tokens"] == 100
        assert trajectory["final_metrics"]["total_completion_tokens"] == 20
    assert client.task("fix").trajectories() == [task]
    assert client.task("fix").read("made", at=task["steps"][-1]["extra"]["seq"]) == b"hi\n"
    [child] = team["subagent_trajectories"]
    assert (outline(child)[-1], outline(team)[-1]) == (("agent", "HELLO"), ("agent", "The child said HELLO"))
    assert json.dumps({"trajectory_id": child["trajectory_id"]}) in json.dumps(team["steps"])

    first, second = (step["extra"]["seq"] for step in task["steps"][2:])
    start, end = (
        f"# Be brief.\n> {command}\n[m, seq {first}]\n$ {command}\n",
        f"  hi\\u{{1b}}[2J\n[m, seq {second}]\nDone.\n",
    )
    assert rig.ax("logs", "fix", "--transcript") == start + end
    assert rig.ax("logs", "fix", "--transcript", "-f", "--after", str(first)) == end
    client.run("true", name="silent")
    with pytest.raises(ax.Error, match="task/silent has no model calls"):
        client.task("silent").trajectories()


def test_a_batch_exports_each_attempt_with_its_score_and_its_patch(rig, model):
    model.script = one_command
    tasks = {
        "right": "echo 42 > answer",
        "wrong": "echo 41 > answer",
        "latin": r"printf 'caf\351' > answer",
        "idle": "",
    }
    cases = "".join(json.dumps({"instance_id": id, "task": task}) + "\n" for id, task in tasks.items())
    write({"cases.jsonl": cases, "repo/answer": "0\n", "repo/agent.py": AGENT})
    flags = ["--each", "cases.jsonl", "--id", "instance_id", "--attempts", "2", "--dir", "repo", "--model", "openai/m"]
    agent = ["sh", "-c", 'test -z "$TASK" || python3 agent.py']
    rig.ax("run", "--name", "eval", *flags, "--env", "TASK={{task}}", "--verify", "grep -q 42 answer", "--", *agent)

    def ax(*arguments):
        return subprocess.run([rig.binary, *arguments], capture_output=True, text=True)

    exported = ax("export", "eval", "--format", "atif")
    trajectories = validated(exported.stdout)
    attempts = [(it["extra"]["id"], it["extra"]["attempt"], it["extra"]["score"]) for it in trajectories]
    assert attempts == [(id, number, int(id == "right")) for id in ("right", "wrong", "latin") for number in (1, 2)]
    assert (exported.returncode, "2 of 8 attempts" in exported.stderr) == (0, True)
    rig.ax("export", "eval", "--format", "atif", "--to", "out")
    alone = rig.ax("export", "eval-0", "--format", "atif")
    assert Path("out/eval-0.json").read_text() == alone == exported.stdout.splitlines(keepends=True)[0]

    written = ax("diff", "eval", "--predictions", "--attempt", "2")
    right, wrong, idle = map(json.loads, written.stdout.splitlines())
    assert right == {
        "instance_id": "right",
        "model_name_or_path": "openai/m",
        "model_patch": rig.ax("diff", "eval-0-2"),
    }
    assert ("+41" in wrong["model_patch"], idle["instance_id"], idle["model_patch"]) == (True, "idle", "")
    assert (written.returncode, "task/eval-2-2" in written.stderr, "UTF-8" in written.stderr) == (1, True, True)
    assert json.loads(rig.ax("diff", "eval-0", "--predictions")) == right
    assert "no attempt 3" in ax("diff", "eval", "--predictions", "--attempt", "3").stderr
