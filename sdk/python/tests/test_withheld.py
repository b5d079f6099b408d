"""`dir=` and `ax mcp` keep out what `ax run --dir` does."""

import subprocess
from pathlib import Path

import ax
import pytest
from test_mcp_server import assistant

LOOK = "grep -rl SECRET . | sort | xargs"


@pytest.fixture
def app(rig):
    script = """git init -q app; cd app; echo .env > .gitignore; echo local >> .git/info/exclude
        echo SECRET | tee .env > local; git config http.extraheader SECRET"""
    subprocess.run(["sh", "-ec", script], check=True)
    return Path("app")


def test_an_agents_rules_widen_no_upload_until_the_program_agrees(client, rig, app):
    assert client.run(f"{LOOK}; : > .gitignore", name="t", dir=app).stdout == "\n"
    rig.ax("pull", "t", "--dir", app)
    with pytest.warns(UserWarning, match=r"still left out.*\.env"):
        assert client.run(LOOK, dir=app).stdout == "\n"
    with client.upload(app, send_withheld=True) as files:
        assert client.run(LOOK, dir=files).stdout == "./.env\n"


@pytest.mark.parametrize("route", ["diff", "read"])
def test_an_agents_rules_that_the_program_brings_home_widen_no_upload(client, app, route):
    client.run("echo '# none' > .gitignore", name="t", dir=app)
    if route == "diff":
        subprocess.run(["git", "apply"], input=client.task("t").diff(), cwd=app, check=True)
    else:
        (app / ".gitignore").write_bytes(client.task("t").read(".gitignore"))
    with pytest.warns(UserWarning, match=r"still left out.*\.env"):
        assert client.run(LOOK, dir=app).stdout == "\n"


def test_an_agents_version_of_a_linked_ignore_file_widens_no_upload(client, app):
    (app / ".gitignore").rename(app / "rules")
    (app / ".gitignore").symlink_to("rules")
    client.run("echo '# none' > rules", name="t", dir=app)
    (app / "rules").write_bytes(client.task("t").read("rules"))
    with pytest.warns(UserWarning, match=r"still left out.*\.env"):
        assert client.run(LOOK, dir=app).stdout == "\n"


def test_an_agents_rules_widen_no_upload_of_a_workspaces_folder(client, rig, app):
    Path("w.yaml").write_text(
        "apiVersion: ax.io/v1alpha1\nkind: Workspace\nmetadata: {name: w}\nspec: {local: {path: app}}\n"
    )
    rig.ax("apply", "-f", "w.yaml")
    rig.ax("run", "--name", "t", "--workspace", "w", "--", "sh", "-c", "echo '# none' > .gitignore")
    (app / ".gitignore").write_bytes(client.task("t").read(".gitignore"))
    with pytest.warns(UserWarning, match=r"still left out.*\.env"):
        assert client.run(LOOK, dir=app).stdout == "\n"


def test_the_home_folder_needs_confirming(client, app, monkeypatch):
    monkeypatch.setenv("HOME", str(app.resolve()))
    with pytest.raises(ax.Error, match="home folder.*confirm_copy=True"):
        client.run("true", dir=app)
    with client.upload(app, confirm_copy=True) as files:
        assert client.run("cat .gitignore", dir=files).stdout == ".env\n"


def test_an_assistant_that_edits_the_ignore_rules_gets_no_more_files(rig, loop, app):
    async def work():
        async with assistant(rig, "--dir", "app") as it:
            assert ".env" not in await it.run(LOOK)
            (app / ".gitignore").write_text("")
            answer = await it.call("run", command=f"{LOOK}; wc -c < .gitignore")
            assert answer.startswith("0\n") and "still left out" in answer

    loop(work())
