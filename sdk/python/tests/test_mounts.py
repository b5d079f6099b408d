import os
import subprocess
import sys

import ax
import pytest


def test_mounts_give_the_same_path_as_the_flag(client, rig, monkeypatch):
    (rig.folder / "tools/bin").mkdir(parents=True)
    (rig.folder / "tools/bin/greet").write_text("#!/bin/sh\necho hello")
    (rig.folder / "tools/bin/greet").chmod(0o755)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    monkeypatch.setenv("PATH", f"{rig.folder}/tools/bin:{os.environ['PATH']}")
    script = "greet; command -v python; echo $PATH"
    by_flag = rig.ax("run", "--mount", "tools", "--mount", "venv", "--", "sh", "-c", script)
    assert by_flag.startswith(f"hello\n{rig.folder}/venv/bin/python\n")
    assert client.run(script, mounts=["tools", "venv"]).check().stdout == by_flag
    with client.durable("steps", mounts=["tools", "venv"]) as ctx:
        assert ctx.sandbox(script).stdout == by_flag
    assert client.run("echo $PATH", mounts=["tools"], env={"PATH": "/usr/bin"}).stdout == "/usr/bin\n"


def test_a_field_that_the_server_does_not_know_is_refused_also_later_in_a_stream(client, monkeypatch):
    with pytest.raises(ax.Invalid, match="unknown field 999 in StepRequest"), client.durable("newer") as ctx:
        stream = ctx._journal._stream
        exchange = stream.exchange

        def as_a_newer_client(request):
            request.MergeFromString(b"\xb8\x3e\x01")
            return exchange(request)

        monkeypatch.setattr(stream, "exchange", as_a_newer_client)
        ctx.step("one", int)


def test_an_editable_install_imports_the_copy_of_dir(client, rig):
    (source := rig.folder / "project/src").mkdir(parents=True)
    (source / "app.py").write_text("print(__file__)")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    (next((rig.folder / "venv/lib").glob("*/site-packages")) / "app.pth").write_text(f"{source}\n")
    done = client.run("python -c 'import app'", dir="project", mounts=["venv"])
    assert done.check().stdout == "/workspace/src/app.py\n"
