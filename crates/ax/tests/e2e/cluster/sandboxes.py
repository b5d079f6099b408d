"""Drives Sandboxes through the server in AX_SERVER, which runs none itself. It leaves `box` with a process running."""

from pathlib import Path

import ax

with ax.Client() as client:
    box = client.sandbox(name="box")
    first = box.exec("echo one > f; echo home > ~/h").check()
    with box.watch(timeout=60) as changes:
        box.write("d/g", "two")
        assert next(changes).kind == "created"
    box.move("d/g", "g")
    assert (box.read("g"), [entry.name for entry in box.listdir(".", at=first.seq)]) == (b"two", ["f"])

    reader = box.start("cat", open_stdin=True)
    assert [process.id for process in box.processes()] == [reader.id]
    box.attach(reader.id).send("fed")
    reader.close_stdin()
    assert reader.wait().stdout == "fed"
    assert box.exec("sleep 600", timeout=0.2).timed_out

    Path("up").mkdir()
    Path("up/file").write_text("sent")
    box.upload("up", "in")
    box.download("in", "down")
    assert Path("down/file").read_text() == "sent"

    assert [fork.exec("ls; cat ~/h").stdout for fork in box.fork(at=first.seq, count=2)] == ["f\nhome\n"] * 2
    box.save("kept")
    assert client.sandbox(snapshot="kept").exec("cat g").stdout == "two"
    box.rewind(first.seq)
    box.extend(3600)
    assert box.exec("echo more >> f; ls").stdout == "f\n"
    box.start("sleep 600")
