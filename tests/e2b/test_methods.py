"""Each public method of the SDKs is called by a test, or the manual says why it does not work."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import e2b
from servers import IS_OLD_SDK, ROOT, Server

HERE = Path(__file__).parent
JAVASCRIPT = ROOT / ".cache/e2b/node_modules"
# How the tests name an object of each class whose methods have namesakes in other classes.
RECEIVERS = {
    "Commands": "commands",
    "Filesystem": "files",
    "Git": "git",
    "Pty": "pty",
    "CommandHandle": "handle",
    "CommandInputHandle": "feeder",
    "WatchHandle": "watch",
    "Sandbox": "(box|Sandbox)",
    "Secret": "Secret",
    "Volume": "[Vv]olume",
    "Template": r"(Template|template|new|\)|\s)",
}
# These only hold settings or data, and send nothing.
LOCAL = r"ApiClient|\w*ConnectionConfig|\w+Info|ReadyCmd|LogEntry\w*|\w+Error|ClientFactory|E2B|EnvdApiClient"


def python_methods() -> Iterator[tuple[str, str]]:
    classes = [getattr(e2b, name) for name in e2b.__all__]
    for flavour in ["sync", "async"]:
        for module, name in [
            ("commands.command", "Commands"),
            ("commands.pty", "Pty"),
            ("filesystem.filesystem", "Filesystem"),
        ]:
            classes.append(getattr(importlib.import_module(f"e2b.sandbox_{flavour}.{module}"), name))
    for each in classes:
        if inspect.isclass(each) and each.__module__.startswith("e2b") and not issubclass(each, dict | str | Exception):
            for name, member in inspect.getmembers(each, callable):
                if not name.startswith("_") and not inspect.isclass(member):
                    yield each.__name__.removeprefix("Async"), name


def javascript_methods() -> Iterator[tuple[str, str]]:
    declarations = (JAVASCRIPT / "e2b/dist/index.d.ts").read_text()
    for name, body in re.findall(r"^declare class (\w+).*\n((?: .*\n)*)", declarations, re.M):
        for method in set(re.findall(r"^  (?:static )?(\w+)[(<]", body, re.M)) - {"constructor"}:
            yield name.removesuffix("Api"), method


def unaccounted(methods: Iterator[tuple[str, str]], pattern: str) -> list[str]:
    tests = "".join(path.read_text() for path in HERE.glob(pattern))
    section = (ROOT / "docs/reference/e2b.md").read_text().split("## What does not work")[1].split("\n## ")[0]
    # A row of the table has names, and then a reason.
    listed = set(re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\|([^|]+)\| \w", section, re.M))))
    found = sorted({(owner.removesuffix("Base"), name) for owner, name in methods if not re.fullmatch(LOCAL, owner)})
    assert {"Sandbox", "Commands", "Filesystem", "Pty", "Git", "Volume"} <= {owner for owner, _ in found}

    def is_accounted(owner: str, name: str) -> bool:
        in_python = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
        is_called = re.search(rf"{RECEIVERS.get(owner, '')}\.{name}\(", tests)
        return bool(is_called or {owner, f"{owner}.{in_python}"} & listed)

    return [f"{owner}.{name}" for owner, name in found if not is_accounted(owner, name)]


def test_every_method_for_python_is_tested_or_listed() -> None:
    assert unaccounted(python_methods(), "*_*.py") == []


if not IS_OLD_SDK:

    def test_every_method_for_javascript_is_tested_or_listed() -> None:
        assert unaccounted(javascript_methods(), "*.cjs") == []

    def test_the_sdk_for_javascript_works(server: Server) -> None:
        done = server.run("e2b", "--", "node", "--test", str(HERE / "sdk.test.cjs"), NODE_PATH=str(JAVASCRIPT))
        assert done.returncode == 0, done.stdout + done.stderr
