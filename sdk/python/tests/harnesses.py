"""Runs Inspect, Harbor and mini-swe-agent from the virtualenv that scripts/test-tools/adapters makes."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from waiting import until

ROOT = Path(__file__).resolve().parents[3]
BIN = ROOT / ".cache/adapters/bin"
DEBIAN = f"oci:{(ROOT / '.cache/debian/image').resolve()}"
# Nothing may report to its vendor, or fetch a list of prices or a data set.
OFFLINE = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_SILENT_STARTUP": "1",
}


@pytest.fixture(scope="session")
def installed_sdk(tmp_path_factory):
    """Inspect finds a provider by the entry point of an installed package."""
    folder = tmp_path_factory.mktemp("sdk")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT / "sdk/python", check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return folder


@pytest.fixture
def harness(rig, installed_sdk, monkeypatch):
    """Runs a program of the harnesses, and returns all that it printed."""
    home = rig.folder.parent / "user"
    for name, value in (OFFLINE | {"HOME": home, "PYTHONPATH": installed_sdk, "COLUMNS": 250}).items():
        monkeypatch.setenv(name, str(value))
    # Compiling the harnesses for each run would take most of its time.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def run(program, *arguments, before=()):
        command = [*before, BIN / program, *arguments]
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout + ended.stderr

    return run


def write(files):
    for path, content in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(content)


def ended(client, selector):
    """The one Sandbox with these labels, once it has ended."""
    [status] = client.sandboxes(selector)
    box = client.get_sandbox(status.name)
    until(lambda: box.status().ok)
    return box


def validated(atif):
    """The trajectories on these lines, after Harbor's own models have accepted each."""
    check = "import sys\nfrom harbor.models.trajectories import Trajectory\n"
    check += "for line in sys.stdin: Trajectory.model_validate_json(line)"
    subprocess.run([BIN / "python", "-c", check], input=atif, text=True, check=True, env=OFFLINE)
    return [json.loads(line) for line in atif.splitlines()]


def commands_in_turn(commands_for):
    """A script for the scripted model, which runs one command after another. They depend on the task's text."""

    def script(request):
        task = next(message["content"] for message in request["messages"] if message["role"] == "user")
        return {"command": commands_for(task)[sum(message["role"] == "tool" for message in request["messages"])]}

    return script
