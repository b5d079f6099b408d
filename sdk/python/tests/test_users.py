"""Who runs commands and owns files in a run with an image or a `user`."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import ax
import pytest

BUSYBOX = Path(__file__).resolve().parents[3] / ".cache/registry/busybox"
ACCOUNTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nnode:x:1000:1001::/home/node:/bin/sh\nweb:x:33:33::/srv:/bin/sh\n",
    "etc/group": "root:x:0:\nnode:x:1001:\nweb:x:33:\nstaff:x:50:node\n",
    "root/.profile": "export GREETING=hello\n",
}
WHO = "echo $(id -un) $(id -G) $HOME"


def image(name="image", files=None, **config):
    """Writes an OCI layout with busybox, three users and `files`, and returns its reference."""
    layer, blobs = io.BytesIO(), Path(name, "blobs/sha256")
    with tarfile.open(fileobj=layer, mode="w") as tar:

        def add(path, data=b"", **fields):
            entry = tarfile.TarInfo(path)
            for key, value in ({"size": len(data), "mode": 0o755} | fields).items():
                setattr(entry, key, value)
            tar.addfile(entry, io.BytesIO(data))

        add("root", type=tarfile.DIRTYPE, mode=0o700)
        add("home/node", type=tarfile.DIRTYPE, uid=1000, gid=1001)
        add("srv", type=tarfile.DIRTYPE, uid=33, gid=33)
        add("bin/busybox", BUSYBOX.read_bytes())
        add("bin/setuid", mode=0o4755)
        add("bin/sh", type=tarfile.SYMTYPE, linkname="busybox")
        for path, text in (ACCOUNTS | (files or {})).items():
            add(path, text.encode(), mode=0o644)
    blobs.mkdir(parents=True)

    def blob(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (blobs / digest).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    layers = [blob("layer.v1.tar", layer.getvalue())]
    platform = {"os": "linux", "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]}
    rootfs = {"type": "layers", "diff_ids": [layers[0]["digest"]]}
    described = blob("config.v1+json", platform | {"config": config, "rootfs": rootfs})
    manifest = blob("manifest.v1+json", {"schemaVersion": 2, "config": described, "layers": layers})
    Path(name, "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
    Path(name, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{Path(name).resolve()}"


def out(box, script, **options):
    return box.exec(script, **options).check().stdout.strip()


def refused(rig, *arguments):
    done = subprocess.run([rig.binary, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode != 0
    return done.stderr


@pytest.fixture
def users(rig):
    """For a test that needs more than a single id."""
    checks = {check["name"]: check for check in json.loads(rig.ax("doctor", "-o", "json", check=False))["items"]}
    assert not checks["users"]["limited"], checks["users"]["detail"]
    assert "65535" in checks["users"]["detail"] or "/etc/subuid" in checks["users"]["detail"]
    assert checks["cgroups"]["ok"]


def test_commands_run_as_the_images_user_unless_the_run_names_another(rig, users):
    plain, for_node = image("plain"), image("for-node", User="node")

    def run(*flags, script=WHO):
        return rig.ax("run", *flags, "--", "sh", "-lc", script).strip()

    assert run("--image", plain, script=WHO + " $GREETING") == "root 0 /root hello"
    assert run("--image", for_node, script=f"touch new ~/new /tmp/new && {WHO}") == "node 1001 50 /home/node"
    assert run("--image", for_node, "--user", "33:50") == "web 50 /srv"
    assert run().startswith("agent 1000")
    assert "no user" in refused(rig, "run", "--image", plain, "--user", "absent", "--", "true")
    assert "--user overrides" in refused(rig, "run", "--image", image("broken", User="absent"), "--", "true")
    assert "not a user" in refused(rig, "run", "--user", "a b", "--", "true")


def test_each_call_can_name_its_user(rig, client, users):
    Path("project").mkdir()
    Path("project/given").write_text("")
    Path("note").write_text("copied")
    box = client.sandbox(image=image(), user="node", dir="project", copy={"note": ".config/note"})
    assert out(box, "stat -c %U . given ~/.config ~/.config/note; echo more >>given").split() == ["node"] * 4
    assert out(box, "pwd", user="web", cwd="~") == "/srv"
    assert rig.ax("ssh", f"sandbox/{box.name}", "--user", "web", "--", "sh", "-c", WHO).strip() == "web 33 /srv"
    with pytest.raises(ax.NotStarted, match="no user"):
        box.exec("true", user="later")
    out(box, "echo later:x:7:7::/tmp:/bin/sh >>/etc/passwd", user="root")
    assert out(box, "id -u", user="later") == "7"

    box.write("~/secret", "root's", mode=0o600, user="root")
    box.mkdir("~/site", user="web")
    rig.ax("cp", "--user", "web", "note", f"sandbox/{box.name}:~/site")
    assert [(file.name, file.uid, file.gid) for file in box.listdir("/srv/site")] == [("note", 33, 33)]
    for call in (lambda: box.read("/root/secret"), lambda: box.remove("/srv/site/note"), lambda: box.write("/new", "")):
        with pytest.raises(ax.Invalid, match="Permission denied"):
            call()
    with pytest.raises(ax.Invalid, match="no user"):
        box.read("given", user="absent")
    box.move("/srv/site", "/tmp/site", user="root")
    assert box.stat("/tmp/site/note").uid == 33

    out(box, "export MINE=node", session="shell")
    assert out(box, "echo $HOME ${MINE-none}; export MINE=root", session="shell", user="root") == "/root none"
    assert out(box, "echo $MINE; ! cat /tmp/.ax-session-shell.0 2>/dev/null", session="shell", user="node") == "node"

    # The run's own user outlasts their account, and a copy is made only once.
    out(box, "rm /home/node/.config/note; sed -i /^node/d /etc/passwd", user="root")
    box.suspend()
    fork = box.fork()
    for each in (box, fork):
        assert out(each, "id -u; ls ~/.config; stat -c %u given /tmp/site").split() == ["1000", "1000", "33"]
    assert fork.read("~/secret", user="root") == b"root's"
    rig.ax("snapshot", f"sandbox/{box.name}", "kept")
    assert out(client.sandbox(snapshot="kept", user="web"), "id -u") == "33"


def test_a_user_without_an_image_has_a_kept_root_and_sudo(rig, client, users):
    box = client.sandbox(user="ada")
    out(box, "echo one >~/file; sudo mkdir /data; sudo chown ada /data; echo two >/data/file; ! sudo touch /usr/new")
    rig.ax("snapshot", f"sandbox/{box.name}", "kept")
    for each in (box.fork(), client.sandbox(snapshot="kept")):
        assert out(each, "whoami; sudo whoami; cat ~/file /data/file").split() == ["ada", "root", "one", "two"]
    rig.ax("cp", f"sandbox/{box.name}:~/file", "out")
    assert Path("out").read_text() == "one\n"
    with pytest.raises(ax.NotStarted, match="only the user agent"):
        client.sandbox().exec("true", user="root")


def test_an_images_own_workspace_shows_unless_one_is_given(rig, client):
    reference = image(files={"workspace/own": "the image's"})
    box = client.sandbox(image=reference)
    out(box, "echo ' and more' >>own")
    assert out(box.fork(), "pwd; cat own") == "/workspace\nthe image's and more"
    rig.ax("cp", f"sandbox/{box.name}:own", "copied")
    assert Path("copied").read_text() == "the image's and more\n"
    assert rig.ax("run", "--image", reference, "--", "sh", "-c", "ls /workspace") == "own\n"
    Path("empty").mkdir()
    assert out(client.sandbox(image=reference, dir="empty"), "ls /workspace") == ""


def test_a_run_that_an_earlier_version_stored_keeps_agent(rig, client):
    box = client.sandbox(image=image(files={"workspace/own": ""}))
    lines = [json.loads(line) for line in rig.ax("export", f"sandbox/{box.name}", "--files").splitlines()]
    # These two keys are all that the log of an earlier version lacks.
    assert any(line.pop("usesImageUser", False) for line in lines)
    for line in lines:
        line.pop("system", None)
    Path("old.ndjson").write_text("".join(json.dumps(line) + "\n" for line in lines))
    rig.ax("import", "old.ndjson", "--name", "old")
    rig.ax("snapshot", "sandbox/old", "old")
    old = client.get_sandbox("old")
    for each in (old.fork(), client.sandbox(snapshot="old")):
        assert out(each, "id -un; echo $HOME; ls /workspace; touch /etc/new /srv/new") == "agent\n/home/agent"


def test_a_conversations_tools_act_as_its_user(rig, model, users):
    steps = iter([("write", {"path": "~/made", "content": ""}), {"command": f"{WHO}; stat -c %U ~/made"}, "Done."])
    model.script = lambda _: next(steps)
    rig.ax("exec", "--model", "openai/scripted", "--image", image(), "--user", "web", "--yes", "--input", "Go.")
    assert "web 33 /srv\nweb" in model.requests[-1]["messages"][-1]["content"]


def test_no_setuid_file_is_usable_on_the_host(rig, client):
    Path("project").mkdir()
    box = client.sandbox(image=image(), dir="project")
    assert out(box, "cp /bin/busybox tool; chmod 6755 tool; stat -c %a tool") == "6755"
    rig.ax("cp", f"sandbox/{box.name}:tool", "copied")
    rig.ax("pull", f"sandbox/{box.name}", "--dir", "project")
    assert [Path(path).stat().st_mode & 0o7100 for path in ("copied", "project/tool")] == [0o100, 0o100]
    box.fork().exec("true")
    home = Path(os.environ["AX_HOME"])
    # A user may have made this folder themselves, and left it open.
    home.chmod(0o755)
    on_disk = [path for name in ("tool", "setuid") for path in home.rglob(name)]
    assert {path.name for path in on_disk if path.stat().st_mode & 0o4000} == {"tool", "setuid"}
    for path in on_disk:
        assert any(above.stat().st_mode & 0o077 == 0 for above in path.parents if above.is_relative_to(home)), path
