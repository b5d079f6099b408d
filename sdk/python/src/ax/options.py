"""The keyword arguments that describe a sandbox, and the `spec` that they stand for."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict

from . import _cli
from .errors import Invalid
from .results import Snapshot

Command = str | Sequence[str]
"""A script for a shell, or a program and its arguments."""
Duration = float | timedelta
Path = str | os.PathLike[str]
Copies = Sequence[Path] | Mapping[Any, str]
"""A list of `SRC` or `SRC:DEST`, or a dict from each source to its destination."""


class RunOptions(TypedDict, total=False):
    """As the flags of `ax run` that have the same names."""

    dir: Path | Snapshot | None
    confirm_copy: bool
    send_withheld: bool
    copy: Copies
    workspace: str | Sequence[str]
    snapshot: str
    """The name of a snapshot that `save` has kept."""
    image: str
    user: str
    """Who runs commands, as `NAME|UID[:GROUP|GID]`. By default the image's `User`."""
    runtime: str
    env: Mapping[str, str]
    mounts: Sequence[Path]
    allow: Sequence[str]
    gateway: str
    budget: Mapping[str, float]
    cpu: float | str
    memory: int | str
    pids: int
    disk: int | str
    keep_history: int | str
    """Which past steps keep their files: `10`, `"7d"`, `"last=10,daily=30"` or `"all"`."""
    timeout: Duration
    labels: Mapping[str, str]
    spec: Mapping[str, Any]
    """Any other keys of a Task manifest's `spec`."""


class TaskOptions(RunOptions, total=False):
    model: str
    recovery: str
    debug: bool


class StartTaskOptions(TaskOptions, total=False):
    schedule: str
    """A cron expression, such as `0 3 * * *`. The command runs at those times, until the Task is cancelled."""
    time_zone: str
    """The IANA name of the schedule's time zone. UTC by default."""
    notify: str
    """A webhook that is told when the Task needs a person, and when it or an occurrence ends."""


class SandboxOptions(RunOptions, total=False):
    model: str
    ttl: Duration


class ForkOptions(TypedDict, total=False):
    """As the flags of `ax fork` that have the same names."""

    name: str
    live: bool
    agent: str
    model: str
    budget: Mapping[str, float]
    labels: Mapping[str, str]
    copy: Copies
    env: Mapping[str, str]


def milliseconds(duration: Duration) -> int:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e12:
        raise Invalid(f"{duration!r} is not a duration: give seconds or a timedelta, zero or more")
    return max(round(seconds * 1000), seconds > 0)


def words(command: Command) -> list[str]:
    if not command:
        raise Invalid("the command is empty")
    return ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]


def span(duration: Duration) -> str:
    """A duration as a manifest has it."""
    return f"{milliseconds(duration)}ms"


def copy_flags(copies: Copies) -> list[str]:
    if isinstance(copies, Mapping):
        copies = [f"{os.fspath(source)}:{destination}" for source, destination in copies.items()]
    return [f"--copy={os.path.join(os.getcwd(), os.path.expanduser(copy))}" for copy in copies]


def consent_flags(options: Mapping[str, Any]) -> list[str]:
    return [f"--{key.replace('_', '-')}" for key in ("confirm_copy", "send_withheld") if options.get(key)]


def bindings(options: Mapping[str, Any]) -> list[dict[str, str]]:
    """The `spec.workspaces` that the option `workspace` stands for."""
    given = options.get("workspace") or ()
    parts = (binding.partition(":") for binding in ([given] if isinstance(given, str) else given))
    return [{"name": name, "path": path} if path else {"name": name} for name, _, path in parts]


def _anchored(image: str) -> str:
    """The path of an image's file starts from this program's folder, which is not the server's."""
    found = re.fullmatch(r"(oci|oci-archive|docker-archive):(?:\./)?(.*)", image)
    return f"{found[1]}:{os.path.join(os.getcwd(), found[2])}" if found else image


def check(options: Mapping[str, Any], kind: type) -> None:
    """Refuses options that the TypedDict `kind` lacks, and strings where several values are meant."""
    known = kind.__annotations__
    if unknown := options.keys() - known:
        raise TypeError(f"unknown option {min(unknown)!r}; there are {', '.join(known)}")
    for key in ("mounts", "allow", "copy"):
        if isinstance(options.get(key), str | os.PathLike):
            raise TypeError(f"{key} takes a list")
    for key in ("env", "budget", "labels", "spec"):
        if isinstance(options.get(key), str):
            raise TypeError(f"{key} takes a dict")
    if options.get("copy") and "copies" in options.get("spec", {}):
        raise Invalid("copies is set both by an argument and in spec; drop one of them")


def spec_json(options: Mapping[str, Any], command: Command | None = None) -> str:
    """The spec of a run, from options whose files the connection has `sent`."""
    budget: dict[str, object] = dict(options.get("budget", {}))
    if "timeout" in options:
        budget["timeout"] = span(options["timeout"])
    limits = {key: str(options[key]) for key in ("cpu", "memory", "pids", "disk") if key in options}
    mounts = [os.path.abspath(path) for path in options.get("mounts", ())]
    has_own_path = "PATH" in options.get("env", {}) or {"searchPath", "search_path"} & options.get("spec", {}).keys()
    schedule = {
        key: options[name] for key, name in [("cron", "schedule"), ("timeZone", "time_zone")] if name in options
    }
    spec: dict[str, object] = {
        "command": command is not None and words(command),
        "env": [{"name": name, "value": value} for name, value in options.get("env", {}).items()],
        "mounts": [{"path": path} for path in mounts],
        "searchPath": not has_own_path and _cli.search_path(mounts),
        "resources": limits and {"limits": limits},
        "budget": budget,
        "keepHistory": options.get("keep_history") is not None and str(options["keep_history"]),
        "sandbox": options.get("runtime") and {"runtime": options["runtime"]},
        "image": _anchored(options.get("image") or ""),
        "workspaces": bindings(options),
        "schedule": schedule,
        "notify": "notify" in options and {"url": options["notify"]},
        "ttl": options.get("ttl") is not None and span(options["ttl"]),
        **{key: options.get(key) for key in ("user", "snapshot", "allow", "recovery", "debug")},
        **{key: {"name": options[key]} for key in ("gateway", "model") if options.get(key)},
    }
    spec, rest = {key: value for key, value in spec.items() if value}, options.get("spec", {})
    if twice := spec.keys() & rest.keys():
        raise Invalid(f"{min(twice)} is set both by an argument and in spec; drop one of them")
    return json.dumps({**spec, **rest}, sort_keys=True)
