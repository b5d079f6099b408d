import json
import sqlite3
from contextlib import closing

from stage import plan, refused, said
from wire import confirmation, until


def test_a_fork_within_a_turn_goes_on_by_itself_and_outlives_its_source(ax, agents):
    stream = ax.stream("c", "gate g")
    ax.fork("c", next(stream).seq, "d")
    assert ax.status("d").items() >= {"phase": "Suspended", "reason": "Forked", "agent": "original"}.items()
    ax.delete("c")
    refused("NOT_FOUND", "deleted", lambda: list(stream))
    agents.open("g")
    ax.restart()
    assert ax.exec("d") == ["after"]
    assert agents.noted()[-1] == ["gate g", "secret", "before"]


def test_a_fork_at_a_question_takes_the_other_answer(ax):
    *_, question = ax.stream("c", "ask")
    assert ax.exec("c", confirmation(id="q1", approval={"approved": True})) == ["got approval"]
    ax.fork("c", question.seq, "d")
    assert ax.exec("d", confirmation(id="q1", decline={"declined": True})) == ["got decline"]
    ax.fork("c", question.seq, "e")
    assert ax.exec("e", "never mind") == ["NEVER MIND"]


def test_a_fork_has_the_agent_of_its_seq_unless_it_is_given_another(ax):
    ax.turn("c", "one")
    seq = ax.log("c")[-1]["seq"]
    ax.turn("c", "two", "--agent", "original")
    ax.run("fork", "--src-conversation", "c", "--src-seq", seq, "--dest-conversation", "d")
    assert ax.status("d").items() >= {"agent": "__planner", "model": "openai/first"}.items()
    assert ax.turn("e", "other", "--from", "c", "--last-seq", seq, "--model", "google/second") == (
        "second heard: one | other"
    )
    called = ax.log("c", "model_called")[0]["seq"]
    assert ax.run("exec", "--conversation", "f", "--from", "c", "--last-seq", called, "--agent", "original") == "ONE"
    assert "--from" in ax.turn("g", "other", "--last-seq", seq, code=1)
    whole = ax.log("c")
    for name in "def":
        ax.delete(name)
    assert ax.log("c") == whole


def test_a_fork_inherits_no_running_child(ax, agents):
    stream = ax.stream("c", plan(("original", "gate g")), agent="")
    next(stream)
    until(lambda: ax.log("c", "child_output"))
    assert "Outcome unknown" in ax.run("exec", "--conversation", "d", "--from", "c")
    ax.delete("d")
    agents.open("g")
    assert said(stream)[-1] == "results: before\nafter"


def test_an_export_comes_back_with_its_files_only_if_it_brings_them(ax):
    def imported(name, lines, **more):
        (ax.folder / "export").write_text("\r\n".join(lines), encoding="utf-8-sig")
        return ax.run("import", ax.folder / "export", "--name", name, **more)

    ax.turn("c", plan(("bash", "mkdir d; echo kept > d/f")), "--yes")
    bare, full = (ax.run("export", "conversation/c", *flag).splitlines() for flag in [[], ["--files"]])
    assert "does not bring" in imported("x", [full[0], *bare[1:]], code=1)
    assert "does not bring" in imported("x", full[: len(bare)] + full[len(bare) + 1 :], code=1)
    assert "cut short" in imported("x", bare[:-1], code=1)
    assert list(ax.statuses()) == ["c"]
    log = ax.log("c")
    ax.delete("c")

    imported("full", full)
    assert ax.log("full") == log
    assert ax.turn("full", plan(("bash", "cat d/f")), "--yes").endswith("kept")
    imported("bare", bare)
    assert "No such file" in ax.turn("bare", plan(("bash", "cat d/f")), "--yes")


def test_an_unfinished_import_waits_until_it_is_resumed(ax, agents):
    stream = ax.stream("c", "gate g")
    next(stream)
    (ax.folder / "export").write_text(ax.run("export", "conversation/c"))
    agents.open("g")
    assert "--name" in ax.run("import", ax.folder / "export", code=1)
    ax.run("import", ax.folder / "export", "--name", "d")
    assert (ax.status("d")["reason"], len(agents.noted())) == ("Imported", 1)
    assert ax.exec("d") == ["after"]


def write_googles_log(path):
    def words(role, text):
        return {"role": role, "content": {"text": {"text": text}}}

    question = {"role": "agent", "content": {"confirmation": {"id": "q1", "question": "May I?"}}}
    events = [
        ("e1", "PENDING", [words("user", "hi")]),
        ("e1", "PENDING", [words("agent", "HI")]),
        ("e1", "COMPLETED", []),
        ("e2", "PENDING", [words("user", "ask")]),
        ("e2", "PENDING", [question]),
        ("e2", "PENDING", []),
    ]
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as log, log:
        log.execute("CREATE TABLE conversation_log (conversation_id TEXT, seq INTEGER, payload TEXT)")
        log.execute("CREATE TABLE execution_log (exec_id TEXT, payload TEXT, timestamp DATETIME)")
        for seq, (execution, state, messages) in enumerate(events, 1):
            event = {"conversation_id": "old", "seq": seq, "exec_id": execution, "state": f"STATE_{state}"}
            log.execute(
                "INSERT INTO conversation_log VALUES ('old', ?, ?)", [seq, json.dumps(event | {"messages": messages})]
            )
        for execution in ["e1", "e2"]:
            record = {"exec_id": execution, "agent_id": "original", "timestamp": "2026-05-20T10:00:00Z"}
            log.execute("INSERT INTO execution_log VALUES (?, ?, '')", [execution, json.dumps(record)])
    return path.read_bytes()


def test_a_log_of_googles_ax_is_imported_and_its_question_can_be_answered(ax, agents):
    path = ax.folder / "eventlog/log.sqlite"
    before = write_googles_log(path)
    ax.run("import", path)
    assert ax.exec("old", confirmation(id="q1", approval={"approved": True})) == ["got approval"]
    assert agents.noted() == [["hi", "HI", "ask", "? May I?", "approval"]]
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_config_that_names_a_log_of_googles_ax_goes_on_beside_it(ax):
    path = ax.folder / "eventlog/log.sqlite"
    before = write_googles_log(path)
    ax.configure(eventlog={"sqlite": {"filename": "eventlog/log.sqlite"}})
    ax.restart()
    assert ax.exec("old", confirmation(id="q1", decline={})) == ["got decline"]
    ax.restart()
    assert ax.exec("old", last_seq=1)[-1] == "got decline"
    ax.delete("old")
    ax.restart()
    assert (ax.statuses(), path.read_bytes()) == ({}, before)


def test_two_configs_share_no_log(ax):
    ax.turn("c", "hi", "--agent", "original")
    (ax.folder / "other.yaml").write_text(json.dumps({"registry": ax.agents.registry()}))
    try:
        assert ax.run("get", "conversations", "-o", "name", config="other.yaml") == ""
    finally:
        ax.run("daemon", "stop", config="other.yaml")
    assert list(ax.statuses()) == ["c"]

    ax.configure(eventlog={"sqlite": {"filename": "shared.sqlite"}})
    ax.restart()
    (ax.folder / "other.yaml").write_text((ax.folder / "ax.yaml").read_text())
    assert "another ax.yaml" in ax.run("get", "conversations", config="other.yaml", code=1)
    assert ax.exec("c", "hi") == ["HI"]


def test_a_log_in_memory_lasts_as_long_as_its_server(ax):
    ax.configure(eventlog={"sqlite": {"filename": ":memory:"}})
    ax.restart()
    ax.turn("c", plan(("bash", "echo kept > f")), "--yes")
    assert ax.turn("d", plan(("bash", "cat f")), "--yes", "--from", "c").endswith("kept")
    ax.restart()
    assert ax.statuses() == {}
    assert not list(ax.folder.rglob(":memory:*"))
