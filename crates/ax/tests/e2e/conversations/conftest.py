"""Generates the stubs, and gives each test a server. mod.rs names the binary in AX, and serves the model."""

import os
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import pytest
from grpc_tools import protoc

HERE = Path(__file__).parent
STUBS = tempfile.TemporaryDirectory()
for root, names in [(HERE / "protos", "*.proto"), (HERE.parents[4] / "proto", "ax/v1/*.proto")]:
    for proto in root.glob(names):
        options = [f"-I{root}", f"-I{files('grpc_tools') / '_proto'}", f"--python_out={STUBS.name}"]
        assert protoc.main(["protoc", *options, f"--grpc_python_out={STUBS.name}", str(proto)]) == 0
sys.path.insert(0, STUBS.name)
os.environ |= {"PYTHONPATH": STUBS.name, "GRPC_ENABLE_FORK_SUPPORT": "0"}

import cluster  # noqa: E402
from stage import Agents, Ax  # noqa: E402


@pytest.fixture(scope="session")
def shared_agents(tmp_path_factory):
    agents = Agents(tmp_path_factory.mktemp("agents"))
    yield agents
    for layout in agents.processes:
        agents.kill(layout)


@pytest.fixture
def agents(shared_agents):
    for path in shared_agents.folder.iterdir():
        path.unlink()
    return shared_agents


@pytest.fixture
def ax(agents):
    with tempfile.TemporaryDirectory() as folder:
        ax = (cluster.Cluster if cluster.VARIABLE in os.environ else Ax)(Path(folder), agents)
        yield ax
        ax.stop()


def pytest_collection_modifyitems(items):
    if cluster.VARIABLE in os.environ:
        items[:] = [item for item in items if not any(part in item.nodeid for part in cluster.ABOUT_ONE_SERVER)]
