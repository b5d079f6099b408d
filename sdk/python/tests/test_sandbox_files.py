"""A Sandbox's files."""

import os
import random
import time
from pathlib import Path

import ax
import pytest


def test_files_are_written_read_listed_moved_and_removed_and_each_seq_keeps_its_own(box):
    first = box.write("a/b/run", "#!/bin/sh\necho one", mode=0o750)
    box.write("a/b/run", b"#!/bin/sh\necho two")
    assert (
        box.exec("ln -s b/run a/link; mkfifo a/pipe; a/link; echo >> a/b/run; touch a/b/new").check().stdout == "two\n"
    )
    assert [(found.name, found.kind, found.target) for found in box.listdir("a")] == [
        ("b", "folder", ""),
        ("link", "link", "b/run"),
        ("pipe", "other", ""),
    ]
    info = box.stat("/workspace/a/b/run")
    assert (info.name, info.kind, info.size, info.mode) == ("run", "file", 19, 0o750)
    assert abs(info.modified.timestamp() - time.time()) < 600
    assert (box.stat("a/link").kind, box.read("a/link")) == ("link", b"#!/bin/sh\necho two\n")

    box.mkdir("~/x/y")
    box.mkdir("~/x/y")
    moved = box.move("a/b", "~/x/y/b")
    box.write("/tmp/\udcff", "odd")
    assert box.exec("/home/agent/x/y/b/run; cat /tmp/$'\\xff'").stdout == "two\nodd"
    box.remove("a/link")
    box.remove("~/x", recursive=True)
    assert ([found.name for found in box.listdir("a")], box.exec("ls ~").stdout) == (["pipe"], "")

    assert box.read("a/b/run", at=first).endswith(b"one")
    assert (box.stat("a/b/run", at=first).size, box.stat("~/x/y/b/run", at=moved).size) == (18, 19)
    assert [found.name for found in box.listdir("~/x/y/b", at=moved)] == ["new", "run"]
    actions = [event["action"] for event in box.events() if event.type == "files_edited"]
    assert actions[:3] == ["write", "write", "make_folder"] and actions[-4:] == ["move", "write", "remove", "remove"]


def test_mistakes_with_files_name_the_path_and_change_nothing(box):
    box.write("folder/file", "kept")
    box.exec("mkfifo pipe")
    for error, words, mistake in [
        (ax.NotFound, "absent", lambda: box.read("absent")),
        (ax.NotFound, "absent", lambda: box.stat("absent")),
        (ax.NotFound, "absent", lambda: box.listdir("absent")),
        (ax.NotFound, "absent", lambda: box.remove("absent")),
        (ax.NotFound, "absent", lambda: box.move("absent", "folder/file")),
        (ax.NotFound, "absent", lambda: box.download("absent", "out")),
        (ax.NotFound, "file", lambda: box.read("folder/file", at=1)),
        (ax.Invalid, "absent", lambda: box.upload("absent")),
        (ax.Error, "folder", lambda: box.read("folder")),
        (ax.Error, "pipe", lambda: box.read("pipe")),
        (ax.Error, "file", lambda: box.listdir("folder/file")),
        (ax.Error, "folder", lambda: box.write("folder", "x")),
        (ax.Error, "file", lambda: box.write("folder/file/below", "x")),
        (ax.Error, "file", lambda: box.mkdir("folder/file")),
        (ax.Error, "not empty", lambda: box.remove("folder")),
        (ax.Error, "folder", lambda: box.move("folder", "folder/inside")),
        (ax.Error, "/usr/new", lambda: box.write("/usr/new", "x")),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert box.read_tree() == {"folder/file": b"kept"}


def test_a_large_file_streams_in_and_out_across_a_killed_server(rig, box):
    data = random.Random(1).randbytes(1 << 20) * 20
    Path("big").write_bytes(data)
    with open("big", "rb") as file:
        box.write("big", file)
    pieces = box.read_stream("big")
    first = next(pieces)
    rig.kill_server()
    assert len(first) < len(data) and first + b"".join(pieces) == data


def test_whole_folders_go_in_and_out_also_from_the_past(box):
    Path("in/deep/empty").mkdir(parents=True)
    Path("in/deep/data").write_bytes(bytes(range(256)) * 10_000)
    Path("in/run").write_text("#!/bin/sh\necho ran")
    os.chmod("in/run", 0o755)
    os.symlink("deep/data", "in/link")
    seq = box.upload("in", "~/copy")
    box.upload("in/run")
    assert box.exec("./run; cd ~/copy; wc -c < link; echo new > run; rm -r deep").check().stdout == "ran\n2560000\n"

    box.download("~/copy", "now")
    box.download("~/copy", "then", at=seq)
    box.download("run", "single")
    assert (sorted(os.listdir("now")), Path("now/run").read_text()) == (["link", "run"], "new\n")
    assert Path("then/link").read_bytes() == Path("in/deep/data").read_bytes()
    assert (os.readlink("then/link"), os.stat("then/run").st_mode & 0o100) == ("deep/data", 0o100)
    assert Path("then/deep/empty").is_dir() and Path("single").read_text().endswith("ran")


def test_a_watch_reports_changes_below_a_folder_and_says_when_it_missed_some(rig, box):
    box.write("d/old", "")
    with box.watch("d", timeout=25) as changes:
        box.exec("touch elsewhere; mkdir d/sub; touch d/sub/new")
        assert ax.FileChange("created", "sub/new") in changes
        box.write("d/old", "more")
        assert any(change.path == "old" for change in changes)
        box.exec("echo more >> d/sub/new")
        assert ax.FileChange("modified", "sub/new") in changes
        box.remove("d/old")
        assert ax.FileChange("removed", "old") in changes
        rig.kill_server()
        assert ax.FileChange("missed", "") in changes
        box.exec("touch d/after")
        assert next(changes) == ax.FileChange("created", "after")


def test_copies_in_and_out_make_missing_folders(box, tmp_path):
    (tmp_path / "f").write_text("one")
    box.upload(tmp_path / "f", "p/q/f")
    box.download("p/q/f", tmp_path / "r/s/f")
    assert (tmp_path / "r/s/f").read_text() == "one"
