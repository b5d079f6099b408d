"""The options and the results of `Client.build`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

from .errors import Error
from .options import Duration, Path, check, span


class BuildOptions(TypedDict, total=False):
    """The flags of `ax build`. The limits hold for each step."""

    dockerfile: Path | None
    build_args: Mapping[str, str] | None
    target: str | None
    allow: Sequence[str]
    gateway: str | None
    no_cache: bool
    runtime: str | None
    cpu: str | float | None
    memory: str | int | None
    disk: str | int | None
    timeout: Duration | None
    confirm_copy: bool


@dataclass(frozen=True)
class BuiltImage:
    """An image that the server has. Give its `name` as `image`."""

    name: str
    digest: str


class BuildFailed(Error):
    """The Dockerfile is wrong, or one of its steps failed.

    `line` is the line at fault, or 0. `task` names the Task of a step that failed, or is empty. `log` has the last
    lines of the build's progress.
    """

    def __init__(self, message: str, line: int = 0, task: str = "", log: str = "") -> None:
        super().__init__(message)
        self.line, self.task, self.log = line, task, log


def build_flags(context: Path, tag: str, options: BuildOptions) -> list[str]:
    check(options, BuildOptions)
    dockerfile, timeout = options.get("dockerfile"), options.get("timeout")
    values = {name: options.get(name) for name in ("target", "gateway", "runtime", "cpu", "memory", "disk")}
    values |= {"file": dockerfile and os.path.abspath(dockerfile), "timeout": timeout and span(timeout)}
    return [
        f"--tag={tag}",
        *(f"--{name}={value}" for name, value in values.items() if value),
        *(f"--build-arg={name}={value}" for name, value in (options.get("build_args") or {}).items()),
        *(f"--allow={host}" for host in options.get("allow", ())),
        *(f"--{name.replace('_', '-')}" for name in ("no_cache", "confirm_copy") if options.get(name)),
        os.path.abspath(context),
    ]
