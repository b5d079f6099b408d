"""Runs the `ax` binary, which does for the SDK all that depends on this machine's files."""

import functools
import json
import os
import subprocess
from collections.abc import Iterable, Mapping

from .errors import Error, Unavailable


def spawn(
    arguments: Iterable[str], *, folder: str | None = None, environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    binary, pipe = os.environ.get("AX") or _bundled() or "ax", subprocess.PIPE
    command = [os.path.abspath(binary) if os.sep in binary else binary, *arguments]
    try:
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=folder, env=environment)
    except OSError as error:
        raise Unavailable(f"cannot run {binary}: {error}; put ax on PATH, or set AX to its path") from None


@functools.cache
def _bundled() -> str | None:
    """The binary that came in the SDK's wheel, if one did. It is not on PATH unless its virtualenv is activated."""
    import importlib.metadata  # It is slow to import, and a client of a remote server may never come here.

    site = os.path.dirname(os.path.dirname(__file__))
    files = [file for own in importlib.metadata.distributions(name="ax-sdk", path=[site]) for file in own.files or ()]
    return next((str(file.locate()) for file in files if file.match("bin/ax") and os.path.isfile(file.locate())), None)


def output(process: subprocess.Popen[bytes], stdin: bytes = b"") -> bytes:
    with process:
        printed, errors = process.communicate(stdin)
    if process.returncode:
        raise failure(errors)
    return printed


def failure(errors: bytes) -> Error:
    return Error(errors.decode(errors="replace").strip().removeprefix("Error: ") or "ax failed without a message")


def search_path(mounts: Iterable[str]) -> list[str]:
    """The folders that `--mount` puts before the sandbox's PATH. A mount that is not on this machine adds none."""
    found = tuple((mount, os.stat(mount).st_mtime_ns) for mount in mounts if os.path.exists(mount))
    return list(_search_path(found, os.environ.get("PATH", ""))) if found else []


@functools.lru_cache(maxsize=16)
def _search_path(mounts: tuple[tuple[str, int], ...], path: str) -> tuple[str, ...]:
    """Cached, because a fan-out asks once for each of its Tasks."""
    flags = [f"--mount={mount}" for mount, _ in mounts]
    profile = output(spawn(["profile", *flags], environment=os.environ | {"PATH": path}))
    return tuple(json.loads(profile).get("searchPath", ()))
