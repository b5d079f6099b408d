"""What the adapters for evaluation harnesses share: how a sample's Sandbox is named, configured, used and ended."""

import asyncio
import hashlib
import json
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Self, Unpack
from weakref import WeakKeyDictionary

from ._async.client import AsyncClient
from ._async.process import AsyncProcess, Listener
from ._async.sandbox import AsyncSandbox
from .builds import BuildOptions
from .commands import CommandOptions, CommandResult, exec_request
from .errors import Conflict, Error, Invalid, NotFound
from .options import Command, Path, SandboxOptions

VARIABLE = "AX_SANDBOX_OPTIONS"
MOST_OUTPUT = 64 << 20
"""How much of each of a command's streams a harness gets, unless it has a limit of its own. The log has the rest."""
AT_ONCE = 0.001
"""The `ttl` that ends a Sandbox as Completed."""
_LONGEST_LABEL = 63
_LONGEST_STEM = 54
# Containers run these only in order not to exit, which a Sandbox does not need.
_IDLE_COMMANDS = (["tail", "-f", "/dev/null"], ["sleep", "infinity"], ["sh", "-c", "sleep infinity"])


@dataclass(frozen=True)
class Settings:
    """What the user says in `AX_SANDBOX_OPTIONS`, because no harness has a flag for it."""

    atespace: str = "default"
    runtime: str = ""
    image: str = ""
    """For a task that names none."""
    allow: list[str] = field(default_factory=lambda: ["*"])
    """What a build may reach, and a sandbox whose task asks for the internet."""
    gateway: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    ttl: float = 24 * 3600
    """Ends the Sandbox of a harness that was killed."""
    keep: bool = True

    @classmethod
    def load(cls) -> Self:
        try:
            given = json.loads(os.environ.get(VARIABLE) or "{}")
        except ValueError as error:
            raise Invalid(f"{VARIABLE} is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise Invalid(f'{VARIABLE} must be an object, such as {{"runtime": "gvisor"}}')
        defaults, known = cls(), [option.name for option in fields(cls)]
        for key, value in given.items():
            if key not in known:
                raise Invalid(f"{VARIABLE} has the unknown key {key!r}; there are {', '.join(known)}")
            default = getattr(defaults, key)
            if type(value) not in ((int, float) if key == "ttl" else (type(default),)):
                raise Invalid(f"{VARIABLE}: {key} has the wrong type; its default is {json.dumps(default)}")
        if given.get("gateway"):
            # `*` would allow all that the Gateway's rules leave out.
            given.setdefault("allow", [])
        return cls(**given)

    def internet(self) -> SandboxOptions:
        return {"allow": self.allow, "gateway": self.gateway}

    def sandbox(self, tool: str, **identity: object) -> tuple[str, SandboxOptions]:
        """A new name and the options for the Sandbox of a sample. `identity` becomes labels that lead to it."""
        parts = {key: str(value) for key, value in identity.items() if value is not None}
        stem = re.sub("[^a-z0-9]+", "-", "-".join(parts.values()).lower())[-_LONGEST_STEM:].strip("-")
        labels = {key: re.sub(r"[^\w.-]", "_", value, flags=re.ASCII)[-_LONGEST_LABEL:] for key, value in parts.items()}
        options: SandboxOptions = {"labels": self.labels | labels | {"tool": tool}, "runtime": self.runtime}
        return f"{stem or tool}-{uuid.uuid4().hex[:8]}", options | {"ttl": self.ttl}

    def command(self, verb: str, name: str) -> list[str]:
        """The command line that does `verb` to a Sandbox."""
        return ["ax", verb, *(["-a", self.atespace] if self.atespace != "default" else []), f"sandbox/{name}"]


@dataclass
class _Builds:
    done: set[str] = field(default_factory=set)
    locks: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))


# A harness has one event loop for each evaluation, and the next evaluation must see the files as they are then.
_builds: WeakKeyDictionary[asyncio.AbstractEventLoop, _Builds] = WeakKeyDictionary()


async def build_once(
    client: AsyncClient, settings: Settings, tool: str, context: Path, **options: Unpack[BuildOptions]
) -> str:
    """Builds an image for all the samples that need it, and returns its name."""
    inputs = json.dumps([settings.atespace, os.path.abspath(context), options], sort_keys=True, default=os.fspath)
    tag = f"{tool}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    builds = _builds.setdefault(asyncio.get_running_loop(), _Builds())
    async with builds.locks[tag]:
        if tag not in builds.done:
            options |= {"allow": settings.allow, "gateway": settings.gateway, "runtime": settings.runtime}
            await client.build(context, tag=tag, **options)
            builds.done.add(tag)
    return tag


async def start_main_process(
    box: AsyncSandbox,
    entrypoint: Sequence[str] | None,
    command: Sequence[str] | None,
    **options: Unpack[CommandOptions],
) -> None:
    """Starts in the background what a container of the same image would run. None stands for the image's value."""
    if entrypoint is None:
        *_, image = [event.json async for event in box.events() if event.type == "prepared" and "image" in event.json]
        entrypoint, command = image.get("entrypoint", []), image.get("cmd") if command is None else command
    argv = [*entrypoint, *(command or ())]
    if argv and argv not in _IDLE_COMMANDS:
        await box.start(argv, **options)


async def run(
    box: AsyncSandbox,
    command: Command,
    most: int = MOST_OUTPUT,
    on_stdout: Listener | None = None,
    on_stderr: Listener | None = None,
    **options: Unpack[CommandOptions],
) -> CommandResult:
    """Like `exec`, but keeps only the last `most` bytes of each stream, and kills the command if it is cancelled."""
    request, more_input = exec_request(box._ref, command, options)
    process = box._process(request.id)
    try:
        return await process._collect(process._launch(request, more_input), on_stdout, on_stderr, most)
    except asyncio.CancelledError:
        # A harness cancels an agent whose time is up, and then grades its files.
        await asyncio.shield(_kill(process))
        raise


async def _kill(process: AsyncProcess) -> None:
    with suppress(Error):
        await process.kill()


async def end(box: AsyncSandbox, settings: Settings) -> None:
    """Ends a Sandbox and its processes. Its log and files stay, unless the user said otherwise."""
    with suppress(Conflict, NotFound):
        await (box.extend(AT_ONCE) if settings.keep else box.delete())
