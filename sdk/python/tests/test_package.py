import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_manual import SANDBOX

SDK = Path(__file__).resolve().parents[1]


def test_generated_files_are_those_of_todays_sources():
    generated = runpy.run_path(str(SDK / "generate.py"))["generated"]()
    stale = [path.name for path, content in generated.items() if path.read_bytes() != content]
    assert not stale, "run .cache/python/bin/python sdk/python/generate.py"


@pytest.mark.parametrize("implementation", ["upb", "python"])
def test_a_program_can_load_other_protos_of_the_same_names(rig, implementation, monkeypatch):
    (rig.folder / "mine/ax/v1").mkdir(parents=True)
    (rig.folder / "mine/ax/v1/ax.proto").write_text('syntax = "proto3"; package ax.v1; message Ref { int32 x = 9; }')
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Imine", "--python_out=mine", "ax/v1/ax.proto"]
    subprocess.run(protoc, check=True)
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", implementation)
    program = (
        "import ax, runpy; print(runpy.run_path('mine/ax/v1/ax_pb2.py')['Ref'](x=1).x, ax.Client().run('true').ok)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 True\n"


def wheel(rig):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", rig.folder], cwd=SDK, check=True)
    return next(rig.folder.glob("*.whl"))


def git_url(rig):
    shutil.copytree(SDK, "repository/sdk/python")
    shutil.copy(SDK.parents[1] / ".gitignore", "repository")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b.test commit -qm one"
    subprocess.run(commit, shell=True, cwd="repository", check=True)
    return f"ax-sdk @ git+file://localhost{rig.folder}/repository#subdirectory=sdk/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_pip_installs_a_package_that_is_typed_and_runs_the_manuals_first_example(rig, monkeypatch, source):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "-t", "site", source(rig)], check=True)
    assert Path("site/ax/py.typed").exists()
    monkeypatch.setenv("PYTHONPATH", str(rig.folder / "site"))
    program = f"{SANDBOX}print(ax.__file__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        *["one", "two", "one", "two", "one"],
        str(rig.folder / "site/ax/__init__.py"),
    ]
