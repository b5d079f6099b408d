import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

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


def test_the_wheel_is_typed_and_works_alone(rig, monkeypatch):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", rig.folder], cwd=SDK, check=True)
    zipfile.ZipFile(next(rig.folder.glob("*.whl"))).extractall("site")
    assert Path("site/ax/py.typed").exists()
    monkeypatch.setenv("PYTHONPATH", str(rig.folder / "site"))
    program = "import ax; print(ax.Client().run('echo hi').stdout, ax.__file__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "hi",
        str(rig.folder / "site/ax/__init__.py"),
    ]
