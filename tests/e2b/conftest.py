"""The tests share one server, which they reach through `ax e2b`. AX_TEST_SERVER names one that runs already."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "sdk/python/tests"))
for name in [name for name in os.environ if name.startswith(("E2B_", "OPENAI_")) or name.lower().endswith("_proxy")]:
    del os.environ[name]
# Until a server is known, the SDK has no key, and makes no request.
os.environ |= {"E2B_DOMAIN": "localhost", "OPENAI_AGENTS_DISABLE_TRACING": "1"}

import e2b  # noqa: E402
from blocking import Blocking  # noqa: E402
from servers import Server  # noqa: E402


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    address = os.environ.get("AX_TEST_SERVER")
    with tempfile.TemporaryDirectory(prefix="ax-e2b-") as folder, Server(Path(folder), address=address) as server:
        os.environ.update(server.relay())
        yield server


@pytest.fixture
def folder() -> Iterator[Path]:
    """For a server of the test's own."""
    with tempfile.TemporaryDirectory(prefix="ax-e2b-") as folder:
        yield Path(folder)


@pytest.fixture(scope="session", params=["blocking", "asyncio"])
def is_async(request: pytest.FixtureRequest) -> bool:
    return bool(request.param == "asyncio")


@pytest.fixture(scope="session")
def Sandbox(server: Server, is_async: bool) -> Any:
    return Blocking(e2b.AsyncSandbox) if is_async else e2b.Sandbox


@pytest.fixture
def box(Sandbox: Any) -> Iterator[Any]:
    box = Sandbox.create()
    yield box
    box.kill()
