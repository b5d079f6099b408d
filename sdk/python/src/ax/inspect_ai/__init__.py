"""A sandbox provider for Inspect: `inspect eval task.py --sandbox ax`."""

import errno
import os
import posixpath
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, overload

import anyio
from inspect_ai.log import transcript
from inspect_ai.log._samples import sample_active
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from .. import AsyncClient, AsyncSandbox, _harness
from ..errors import CommandError, Conflict, Error, Invalid, NotFound, NotStarted, Unavailable
from ._service import Healthcheck, Service, read_service

__all__ = ["AxSandboxEnvironment"]

_TOOL = "inspect"
# That of Inspect's Docker provider, so that a task finds the same programs.
_DEFAULT_IMAGE = "python:3.12-bookworm"


@sandboxenv(name="ax")
class AxSandboxEnvironment(SandboxEnvironment):
    """Runs a sample in a Sandbox, which is `sandbox`. Its labels `task`, `sample` and `epoch` lead to it."""

    def __init__(self, client: AsyncClient, box: AsyncSandbox, service: Service, settings: _harness.Settings) -> None:
        super().__init__()
        self.sandbox, self._client, self._service, self._settings = box, client, service, settings

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        settings = _harness.Settings.load()
        if service := read_service(config, None):
            async with AsyncClient(atespace=settings.atespace) as client:
                await _image(client, service, settings)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings, service, active = _harness.Settings.load(), read_service(config, metadata), sample_active()
        assert service
        sample, epoch = (active.sample.id, active.epoch) if active else (None, None)
        name, options = settings.sandbox(_TOOL, task=task_name, sample=sample, epoch=epoch)
        client = AsyncClient(atespace=settings.atespace)
        try:
            image = await _image(client, service, settings)
            options |= {"image": image, "user": service.user, "spec": {"resources": service.resources}}
            box = await client.sandbox(name=name, **options | (settings.internet() if service.has_network else {}))
            transcript().info({"sandbox": f"sandbox/{name}"}, source="ax")
            environment = cls(client, box, service, settings)
            await environment._start()
        except BaseException:
            with anyio.CancelScope(shield=True):
                with suppress(Error):
                    await _harness.end(await client.get_sandbox(name), settings)
                await client.close()
            raise
        return {service.name: environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(cls)
            async with own._client:
                await _harness.end(own.sandbox, own._settings)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        if not cleanup:
            print(f"\n`ax get sandboxes -l tool={_TOOL}` lists the Sandboxes; `inspect sandbox cleanup ax` ends them.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        settings = _harness.Settings.load()
        async with AsyncClient(atespace=settings.atespace) as client:
            found = await client.sandboxes(f"tool={_TOOL}")
            names = [status.name for status in found if status.phase not in ("Completed", "Failed")]
            for name in [id.removeprefix("sandbox/")] if id else names:
                await _harness.end(await client.get_sandbox(name), settings)
                print(f"Ended sandbox/{name}")

    def default_polling_interval(self) -> float:
        return 0.5

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = self._settings.command("ssh", self.sandbox.name) + (["--user", user] if user else [])
        return SandboxConnection(type="ax", command=shlex.join(command), container=self.sandbox.name)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        try:
            result = await _harness.run(
                self.sandbox,
                cmd,
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                stdin=input or b"",
                cwd=self._path(cwd or ""),
                env=self._service.env | (env or {}),
                user=user or "",
                timeout=timeout or None,
            )
        except NotStarted as error:
            if _os_error(error) == errno.EACCES:
                raise PermissionError(str(error)) from None
            return ExecResult(False, error.result.exit_code or 126, "", str(error))
        except Invalid as error:
            return ExecResult(False, 126, "", str(error))
        except (CommandError, Conflict, NotFound, Unavailable) as error:
            raise SandboxUnavailableError(str(error)) from error
        if result.timed_out:
            message, printed = f"Command timed out after {timeout} seconds", result.stdout + result.stderr
            raise SandboxTimeoutError(message, truncated_output=printed or None, reason="command")
        return ExecResult(result.ok, result.exit_code or 0, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _file_errors(file, user):
            await self.sandbox.write(self._path(file), contents, user=user or "")

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        content = bytearray()
        with _file_errors(file, user):
            async for piece in self.sandbox.read_stream(self._path(file), user=user or ""):
                content += piece
                if len(content) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else bytes(content)

    def _path(self, path: str) -> str:
        """To Inspect, a `~` is a name like any other."""
        return posixpath.join(self._service.working_dir or ".", path)

    async def _start(self) -> None:
        service = self._service
        if service.working_dir:
            await self.sandbox.mkdir(service.working_dir, user="0")
        options: Any = {"cwd": service.working_dir, "env": service.env}
        await _harness.start_main_process(self.sandbox, service.entrypoint, service.command, **options)
        if service.healthcheck:
            await self._wait_until_healthy(service.healthcheck)

    async def _wait_until_healthy(self, check: Healthcheck) -> None:
        grace_ends, failures = time.monotonic() + check.start_period, 0
        options: Any = {"cwd": self._service.working_dir, "env": self._service.env, "timeout": check.timeout or None}
        # Docker's first check comes after one interval, so a failure of the one that is made at once does not count.
        while not (result := await _harness.run(self.sandbox, check.test, **options)).ok:
            is_starting = time.monotonic() < grace_ends
            failures += not is_starting
            if failures > check.retries:
                logs = shlex.join(self._settings.command("logs", self.sandbox.name))
                raise RuntimeError(f"the service is unhealthy; see `{logs}`\n{result.stdout}{result.stderr}")
            await anyio.sleep(check.start_interval if is_starting else check.interval)


async def _image(client: AsyncClient, service: Service, settings: _harness.Settings) -> str:
    if service.context:
        return await _harness.build_once(client, settings, _TOOL, service.context, **service.build)
    return service.image or settings.image or _DEFAULT_IMAGE


def _os_error(error: Error) -> int | None:
    """The number of the system's error with which the server's message ends."""
    found = re.search(r"\(os error (\d+)\)$", str(error))
    return int(found[1]) if found else None


@contextmanager
def _file_errors(file: str, user: str | None) -> Iterator[None]:
    """Raises the errors that Inspect expects of a file."""
    if user == "":
        raise SandboxUserUnsupportedError("the user must not be empty")
    try:
        yield
    except (NotFound, Invalid) as error:
        number = _os_error(error) or (errno.EISDIR if str(error).endswith("it is a folder") else None)
        if number:
            raise OSError(number, os.strerror(number), file) from error
        if user and "no user" in str(error):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise OSError(errno.EINVAL, str(error), file) from error
    except (Conflict, Unavailable) as error:
        raise SandboxUnavailableError(str(error)) from error
