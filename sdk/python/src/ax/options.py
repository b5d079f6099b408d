"""The keyword arguments that describe a sandbox, and the `spec` that they stand for."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict

from . import _cli
from .errors import Invalid
from .results import Snapshot

Command = str | Sequence[str]
"""A script for `sh -c`, or a program and its arguments."""
Duration = float | timedelta
Path = str | os.PathLike[str]


class Sandbox(TypedDict, total=False):
    """As the flags of `ax run` that have the same names."""

    dir: Path | Snapshot | None
    image: str
    runtime: str
    env: Mapping[str, str]
    mounts: Sequence[Path]
    allow: Sequence[str]
    gateway: str
    budget: Mapping[str, float]
    cpu: float | str
    memory: int | str
    timeout: Duration
    labels: Mapping[str, str]
    spec: Mapping[str, Any]
    """Any other keys of a Task manifest's `spec`."""


class TaskOptions(Sandbox, total=False):
    model: str
    recovery: str
    debug: bool


def milliseconds(duration: Duration) -> int:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e12:
        raise Invalid(f"{duration!r} is not a duration: give seconds or a timedelta, zero or more")
    return max(round(seconds * 1000), seconds > 0)


def words(command: Command) -> list[str]:
    if not command:
        raise Invalid("the command is empty")
    return ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]


def spec_json(options: Mapping[str, Any], command: Command | None = None) -> str:
    known = (Sandbox if command is None else TaskOptions).__annotations__
    if unknown := options.keys() - known:
        raise TypeError(f"unknown option {min(unknown)!r}; there are {', '.join(known)}")
    for key in ("mounts", "allow"):
        if isinstance(options.get(key), str | os.PathLike):
            raise TypeError(f"{key} takes a list")
    for key in ("env", "budget", "labels", "spec"):
        if isinstance(options.get(key), str):
            raise TypeError(f"{key} takes a dict")
    budget: dict[str, object] = dict(options.get("budget", {}))
    if "timeout" in options:
        budget["timeout"] = f"{milliseconds(options['timeout'])}ms"
    limits = {key: str(options[key]) for key in ("cpu", "memory") if key in options}
    mounts = [os.path.abspath(path) for path in options.get("mounts", ())]
    has_own_path = "PATH" in options.get("env", {}) or {"searchPath", "search_path"} & options.get("spec", {}).keys()
    spec: dict[str, object] = {
        "command": command is not None and words(command),
        "env": [{"name": name, "value": value} for name, value in options.get("env", {}).items()],
        "mounts": [{"path": path} for path in mounts],
        "searchPath": not has_own_path and _cli.search_path(mounts),
        "resources": limits and {"limits": limits},
        "budget": budget,
        "sandbox": options.get("runtime") and {"runtime": options["runtime"]},
        **{key: options.get(key) for key in ("image", "allow", "recovery", "debug")},
        **{key: {"name": options[key]} for key in ("gateway", "model") if options.get(key)},
    }
    spec, rest = {key: value for key, value in spec.items() if value}, options.get("spec", {})
    if twice := spec.keys() & rest.keys():
        raise Invalid(f"{min(twice)} is set both by an argument and in spec; drop one of them")
    return json.dumps({**spec, **rest}, sort_keys=True)
