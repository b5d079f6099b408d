# Written by sdk/python/generate.py from _async/build.py. Do not edit.
"""Builds an image with `ax build`, which reads the Dockerfile and sends its context."""

import json
from collections import deque
from collections.abc import Callable

from .. import _cli
from .._server import Server
from ..builds import BuildFailed, BuiltImage
from . import io

_KEPT_LINES = 200


def build(server: Server, flags: list[str], on_progress: Callable[[str], object] | None) -> BuiltImage:
    process = io.blocking(server.spawn, "build", "--output=json", *flags)
    assert process.stdout
    log: deque[str] = deque(maxlen=_KEPT_LINES)
    try:
        while line := io.blocking(process.stdout.readline):
            update = json.loads(line)
            if update["type"] == "built":
                return BuiltImage(update["name"], update["digest"])
            if update["type"] == "failed":
                raise BuildFailed(update["message"], update["line"], update["task"], "\n".join(log))
            log.append(update["text"])
            if on_progress:
                on_progress(update["text"])
        errors = (io.blocking(process.communicate))[1]
        raise _cli.failure(errors.replace(b"add --confirm-copy", b"pass confirm_copy=True"))
    finally:
        if process.returncode is None:
            process.kill()
            io.blocking(process.communicate)
