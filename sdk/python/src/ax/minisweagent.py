"""An environment for mini-swe-agent: `--environment-class ax.minisweagent.AxEnvironment`."""

import inspect
import logging
import os
import re
import shlex
import weakref
from contextlib import closing, suppress
from typing import Any

from minisweagent.environments.docker import DockerEnvironment
from pydantic import BaseModel, ConfigDict, field_validator

from . import Client, Sandbox
from ._harness import AT_ONCE, MOST_OUTPUT, Settings
from .commands import exec_request
from .errors import CommandError, Conflict, Invalid, NotFound

__all__ = ["AxEnvironment", "AxEnvironmentConfig"]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
# The agent reads both streams as one text, in the order in which they were written.
_ONE_STREAM = ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh"]


class AxEnvironmentConfig(BaseModel):
    """The keys of mini-swe-agent's Docker environment that have a meaning here."""

    model_config = ConfigDict(extra="forbid")

    image: str = ""
    cwd: str = "/"
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int = 30
    interpreter: list[str] = ["bash", "-lc"]
    container_timeout: str = ""
    run_args: list[str] = []

    @field_validator("container_timeout")
    @classmethod
    def _is_duration(cls, text: str) -> str:
        if text and not re.fullmatch(r"\d+(\.\d+)?[smhd]?", text):
            raise ValueError("give a number and one of the units s, m, h and d, such as 2h")
        return text

    @field_validator("run_args")
    @classmethod
    def _are_known(cls, arguments: list[str]) -> list[str]:
        if rest := re.sub("--rm|--net(work)?[ =]none", "", " ".join(arguments)).strip():
            raise ValueError(f"ax cannot honour {rest}; it takes only --rm and --network=none")
        return arguments


class AxEnvironment(DockerEnvironment):
    """Runs the agent's commands in a Sandbox, which is `sandbox`. Its name is in the trajectory, as `info.sandbox`."""

    sandbox: Sandbox

    def __init__(
        self, *, config_class: type = AxEnvironmentConfig, logger: logging.Logger | None = None, **config: Any
    ) -> None:
        super().__init__(config_class=config_class, logger=logger, **config)

    def _start_container(self) -> None:
        settings, config, (instance, image) = Settings.load(), self.config, _swebench_instance()
        config.image = image or config.image or settings.image
        if not config.image:
            raise Invalid("the environment has no image; add `-c environment.image=NAME`")
        name, options = settings.sandbox("mini-swe-agent", instance=instance)
        if not any(argument.startswith("--net") for argument in config.run_args):
            options |= settings.internet()
        if time := config.container_timeout:
            number = time.rstrip("smhd")
            options["ttl"] = float(number) * _SECONDS[time[len(number) :]]
        client = Client(atespace=settings.atespace)
        self.sandbox = client.sandbox(name=name, **options | {"image": config.image, "env": config.env})
        # The runners never call `cleanup`.
        self._end = weakref.finalize(self, _end, client, self.sandbox, settings)
        self.logger.info(f"Started sandbox/{name}; `{shlex.join(settings.command('logs', name))}` shows its commands")
        try:
            self.sandbox.stat(config.cwd)
        except NotFound:
            self.sandbox.mkdir(config.cwd, user="0")

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        config, command = self.config, action.get("command", "")
        env = {name: os.environ[name] for name in config.forward_env if name in os.environ and name not in config.env}
        timeout = timeout or config.timeout
        request, _ = exec_request(
            self.sandbox._ref,
            [*_ONE_STREAM, *config.interpreter, command],
            {"cwd": cwd or config.cwd, "env": env, "timeout": timeout},
        )
        process, problem = self.sandbox._process(request.id), None
        try:
            result = process._collect(process._launch(request, b""), None, None, MOST_OUTPUT)
        except CommandError as error:
            result, problem = error.result, error
        except Invalid as error:
            # The model wrote something that cannot be a command, such as a NUL, and may try again.
            return _failure("", error)
        if result.timed_out:
            output = _failure(result.stdout, TimeoutError(f"Command {command!r} timed out after {timeout} seconds"))
        elif problem:
            output = _failure(result.stdout, problem)
        else:
            output = {"output": result.stdout, "returncode": result.exit_code, "exception_info": ""}
        self._check_finished(output)
        return output

    def serialize(self) -> dict[str, Any]:
        serialized: dict[str, Any] = super().serialize()
        serialized["info"]["sandbox"] = f"sandbox/{self.sandbox.name}"
        return serialized

    def cleanup(self) -> None:
        if end := getattr(self, "_end", None):
            end()


def _failure(output: str, error: Exception) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"An error occurred while executing the command: {error}",
        "extra": {"exception_type": type(error).__name__, "exception": str(error)},
    }


def _end(client: Client, box: Sandbox, settings: Settings) -> None:
    with closing(client), suppress(Conflict, NotFound):
        if settings.keep:
            box.extend(AT_ONCE)
        else:
            box.delete()


def _swebench_instance() -> tuple[str | None, str | None]:
    """The id and the image of the instance for which the SWE-bench runner is making an environment, if it is.

    The runner passes the image only to the environment classes that it ships, so it is read from the runner's frame.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "get_sb_environment":
        frame = frame.f_back
    return (frame.f_locals["instance"]["instance_id"], frame.f_locals["image_name"]) if frame else (None, None)
