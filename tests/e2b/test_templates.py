"""Templates. Their bases are built images that have the names of public ones, so nothing is pulled."""

import uuid
from pathlib import Path
from typing import Any

import e2b
import pytest
from blocking import Blocking
from e2b.exceptions import BuildException, SandboxException, TemplateException
from servers import IS_OLD_SDK, ROOT, Server, until

DEBIAN = "debian:stable"


def build_image(server: Server, name: str, dockerfile: str) -> None:
    folder = server.folder / "context"
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_text(dockerfile)
    server.ax("build", "-t", name, str(folder))


@pytest.fixture(scope="module", autouse=True)
def debian(server: Server) -> None:
    """Its installers only note that they were called."""
    dockerfile = f"""FROM oci:{ROOT}/.cache/debian/image
        ENV PATH=/opt/own:$PATH
        RUN install -m 666 /dev/null /var/calls && for name in apt-get bun git npm pip; do \\
            printf '#!/bin/sh\\necho %s "$@" >> /var/calls' $name | install /dev/stdin /usr/local/bin/$name; done"""
    build_image(server, DEBIAN, dockerfile)


@pytest.fixture
def name() -> str:
    return f"made-{uuid.uuid4().hex[:8]}"


def printed(template: str, script: str) -> str:
    with e2b.Sandbox.create(template) as box:
        return " ".join(box.commands.run(script).stdout.split())


def test_a_template_has_its_files_settings_and_start_command(server: Server, folder: Path, name: str) -> None:
    for path in ["a.txt", "b.txt", "src/main.py", "src/deep/lib.py", "src/skip.log"]:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{path}\n")
    (folder / "link").symlink_to("a.txt")
    template = (
        e2b.Template(file_context_path=folder, file_ignore_patterns=["**/*.log"])
        .from_debian_image()
        .copy("a.txt", "first")
        .set_envs({"QUOTED": 'it\'s "two"\nlines', "PATH": "/opt/more:$PATH"})
        .set_workdir("/app")
        .copy("src", "code")
        .copy(["*.txt", "link"], "/app/texts/", user="root", mode=0o640)
        .copy_items([{"src": "b.txt", "dest": "spare"}])
        .make_dir("made")
        .rename("spare", "made/moved")
        .make_symlink("made/moved", "near")
        .remove("code/main.py")
        .run_cmd(["id -un > who", "echo $PATH | grep -o /opt/more:/opt/own >> who"])
        .run_cmd("id -un >> /app/who", user="root")
        .set_start_cmd("sleep 0.2; echo $PWD $(id -un) > /tmp/up; exec sleep 1000", e2b.wait_for_file("/tmp/up"))
    )
    logs: list[str] = []
    built = e2b.Template.build(template, name, memory_mb=512, on_build_logs=lambda entry: logs.append(entry.message))
    assert built.template_id == name and "Uploaded 'src'" in logs
    assert any(line.endswith("] RUN mkdir -p made") for line in logs)
    script = 'cat /tmp/up who near ~/first; find code texts ! -type d -printf "%p %u %m %y\n" | sort; echo "$QUOTED"'
    assert printed(name, script) == (
        "/app user user /opt/more:/opt/own root b.txt a.txt code/deep/lib.py user 644 f "
        'texts/a.txt root 640 f texts/b.txt root 640 f texts/link root 777 l it\'s "two" lines'
    )
    with e2b.Sandbox.create(f"{name}:{built.build_id}") as box:
        assert box.get_info().memory_mb == 512
    assert built.build_id not in str(e2b.Sandbox.list_snapshots().next_items())

    logs.clear()
    e2b.Template.build(template, name, on_build_logs=lambda entry: logs.append(entry.message))
    assert "Skipping upload of 'src', already cached" in logs
    assert [line for line in logs if "] RUN " in line and not line.startswith("CACHED")] == []

    child = e2b.Template().from_template(name).set_user("other").set_ready_cmd("test -e /tmp/up")
    e2b.Template.build(child, f"{name}-child")
    assert printed(f"{name}-child", "cat /tmp/up; id -un") == "/app other other"


def test_tags_name_builds_and_only_what_is_forced_runs_again(name: str) -> None:
    Template = Blocking(e2b.AsyncTemplate)

    def stamped(force: bool) -> Any:
        template = e2b.Template().from_image(DEBIAN).run_cmd(f"date +%N > one # {name}")
        return (template.skip_cache() if force else template).run_cmd("date +%N > two")

    assert not Template.exists(name)
    with pytest.raises(SandboxException, match="ax build"):
        e2b.Sandbox.create(name)
    old = Template.build(stamped(False), f"{name}:v1", tags=["stable"])
    new = Template.build(stamped(True), name)
    assert Template.exists(name) and Template.alias_exists(f"{name}:v1") and not Template.exists(f"{name}:v2")
    before, after = printed(f"{name}:v1", "cat one two").split(), printed(name, "cat one two").split()
    assert before[0] == after[0] and before[1] != after[1]

    assert Template.assign_tags(name, ["stable", "v2"]).build_id == new.build_id
    Template.remove_tags(name, "v1")
    assert {tag.tag: tag.build_id for tag in Template.get_tags(name)} == dict.fromkeys(
        ["default", "stable", "v2"], new.build_id
    )
    assert printed(f"{name}:{old.build_id}", "cat two") == before[1]
    if IS_OLD_SDK:
        return
    builds = e2b.Template.list_builds(name).next_items()
    assert [(build.build_id, len(build.tags)) for build in builds] == [(new.build_id, 3), (old.build_id, 0)]
    assert len(e2b.Template.list_builds(name, tags=["v2"]).next_items()) == 1
    assert Template.get_info(name).default_build.build_id == new.build_id
    assert name in [template.template_id for template in e2b.Template.list().next_items()]
    assert [Template.delete(name), Template.delete(name), Template.exists(name)] == [True, False, False]
    with pytest.raises(TemplateException, match="not found"):
        Template.get_info(name)


def test_a_failed_build_has_its_step_and_its_log_and_makes_no_template(server: Server, name: str) -> None:
    Template = e2b.Template
    template = e2b.Template().from_dockerfile(f"FROM {DEBIAN}\nRUN seq 150\nRUN touch /left; echo it broke; exit 4")
    build = Template.build_in_background(template, name)
    until(lambda: Template.get_build_status(build).status.value != "building")
    status = Template.get_build_status(build)
    assert (status.status.value, status.reason.step) == ("error", "4") and "it broke" in status.reason.message
    assert server.ax("ssh", status.reason.message.split("`ax ssh ")[1].split("`")[0], "--", "ls", "/left") == "/left\n"
    assert Template.get_build_status(build, logs_offset=len(status.log_entries)).logs[-1] == "it broke"
    assert not Template.exists(name)
    with pytest.raises(BuildException, match="registry-logins"):
        Template.build(e2b.Template().from_image(DEBIAN, "me", "password"), name)
    with pytest.raises(BuildException, match="does not exist"):
        Template.build(e2b.Template().from_template("unheard-of"), name)


def test_an_image_of_ax_build_is_a_template(server: Server, name: str) -> None:
    build_image(
        server, name, f'FROM {DEBIAN}\nWORKDIR /srv\nLABEL ax.io/e2b-start="touch ~/up" ax.io/e2b-ready="ls ~/up"'
    )
    assert printed(name, "id -un; pwd; ls ~") == "user /srv up"
    (tag,) = e2b.Template.get_tags(name)
    assert printed(f"{name}:{tag.build_id}", "pwd") == "/srv"
