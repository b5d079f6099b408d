"""`ax save`, `ax diff`, `ax cp` and `ax delete` on an image."""

import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def made(rig, client):
    """Builds an image in which `/sbin` is a link to `/bin`."""
    Path("busybox").write_bytes((rig.root / ".cache/registry/busybox").read_bytes())
    Path("Dockerfile").write_text(
        "FROM scratch\nCOPY --chmod=755 busybox /bin/\n"
        'RUN ["/bin/busybox", "ln", "-s", "busybox", "/bin/sh"]\nRUN busybox ln -s bin /sbin\n'
    )
    return client.build(".", tag="made").name


def test_save_writes_through_a_link_and_into_a_pipe(rig, made):
    Path("real.tar").touch()
    Path("link.tar").symlink_to("real.tar")
    rig.ax("save", made, "link.tar")
    assert Path("link.tar").is_symlink() and tarfile.is_tarfile("real.tar")

    os.mkfifo("pipe")
    reader = rig.spawn("cmp", "pipe", "real.tar")
    rig.ax("save", made, "pipe")
    assert Path("pipe").is_fifo() and reader.wait(60) == 0


def test_an_image_is_deleted_by_the_relative_path_that_ran_it(rig, made):
    rig.ax("save", made, "made.tar")
    rig.ax("run", "--name", "once", "--image", "oci:made.tar", "--", "sh", "-c", ":")
    rig.ax("delete", "task/once")
    rig.stop_server()
    assert "made.tar" in rig.ax("get", "images")
    rig.ax("delete", "image", "oci:made.tar")
    assert "made.tar" not in rig.ax("get", "images")


def test_diff_and_cp_show_the_root_as_its_commands_see_and_change_it(rig, made):
    rig.ax("run", "--name", "edit", "--image", made, "--", "sh", "-c", "echo hello > /etc/motd")

    def changed(*words):
        return {item["path"] for item in json.loads(rig.ax("diff", "-o", "json", "edit", *words))["items"]}

    assert changed("/etc") & {"motd", "hostname", "hosts", "mtab", "resolv.conf"} == {"motd"}
    assert changed("--workspace", "/etc", "hosts") == {"hosts"}
    with pytest.raises(subprocess.CalledProcessError) as refused:
        changed("/etc/motd")
    assert "--workspace FOLDER FILE" in refused.value.stderr

    for source, copy in [("/sbin", "link"), ("/sbin/", "folder"), ("/sbin/.", "contents")]:
        rig.ax("cp", f"edit:{source}", copy)
    assert os.readlink("link") == "bin"
    assert Path("folder/busybox").is_file() and Path("contents/busybox").is_file()
