"""Reads what an Inspect task asks of its sandbox: an image, a Dockerfile, or a compose file with one service."""

import os
import platform
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values
from inspect_ai.util import ComposeConfig, is_dockerfile

from ..builds import BuildOptions
from ..errors import Invalid

_METADATA_PREFIX = "SAMPLE_METADATA_"
# These ask for what every Sandbox has, or concern only how Docker keeps its containers and images.
_SATISFIED = {"init", "expose", "stdin_open", "tty", "stop_grace_period", "pull_policy"}
_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?)([-?+])((?:[^{}]|\{[^{}]*\})*))?\})")
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Healthcheck:
    test: list[str]
    interval: float
    timeout: float
    start_period: float
    start_interval: float
    retries: int


@dataclass
class Service:
    """As in Inspect's Docker provider, an image or a Dockerfile alone gets no network and only its entrypoint runs."""

    name: str = "default"
    image: str = ""
    context: Path | None = None
    build: BuildOptions = field(default_factory=BuildOptions)
    entrypoint: list[str] | None = None
    command: list[str] | None = field(default_factory=lambda: ["tail", "-f", "/dev/null"])
    user: str = ""
    working_dir: str = ""
    env: dict[str, str] = field(default_factory=dict)
    has_network: bool = False
    resources: dict[str, dict[str, str]] = field(default_factory=dict)
    healthcheck: Healthcheck | None = None


def read_service(config: object, metadata: Mapping[str, object] | None) -> Service | None:
    """Without a sample's `metadata`, it only checks a compose file that refers to that, and returns None."""
    if config is None:
        return Service()
    if isinstance(config, ComposeConfig):
        compose = config.model_dump(exclude_none=True, by_alias=True)
        return _service(*_only_service(compose, "ComposeConfig"), compose, Path.cwd(), os.environ, "ComposeConfig")
    if not isinstance(config, str):
        raise Invalid(f"the ax sandbox takes an image, a Dockerfile or a compose file, not a {type(config).__name__}")
    path = Path(config).absolute()
    if is_dockerfile(config):
        return Service(context=path.parent, build={"dockerfile": path})
    if path.suffix not in (".yaml", ".yml"):
        return Service(image=config)
    try:
        text = path.read_text(encoding="utf-8-sig")
        compose = yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise Invalid(f"cannot read {config}: {error}") from None
    name, keys = _only_service(compose, config)
    if metadata is None and _METADATA_PREFIX in text:
        return None
    sample = {_METADATA_PREFIX + key.replace(" ", "_").upper(): str(value) for key, value in (metadata or {}).items()}
    variables = _env_file(path.parent / ".env") | dict(os.environ) | sample
    return _service(name, _interpolated(keys, variables, config), compose, path.parent, variables, config)


def _only_service(compose: object, source: str) -> tuple[str, dict[str, Any]]:
    services = compose.get("services") if isinstance(compose, dict) else None
    if not isinstance(services, dict) or not services or not all(isinstance(keys, dict) for keys in services.values()):
        raise Invalid(f"{source} has no service; it needs `services`, with a name and that one's keys below")
    if len(services) > 1:
        names = ", ".join(map(str, services))
        raise Invalid(f"{source} has several services ({names}), and ax runs only one; put them in one image")
    [(name, keys)] = services.items()
    return str(name), keys


def _interpolated(value: Any, variables: Mapping[str, str], source: str) -> Any:
    def substitute(found: re.Match[str]) -> str:
        dollar, bare, name, colon, operator, operand = found.groups()
        current = variables.get(bare or name or "")
        is_set = bool(current) if colon else current is not None
        if operator == "?" and not is_set:
            raise Invalid(f"{source} needs the variable {name}: {operand}")
        if operator == ("+" if is_set else "-"):
            return _VARIABLE.sub(substitute, operand)
        return dollar or current or ""

    if isinstance(value, dict):
        return {key: _interpolated(item, variables, source) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolated(item, variables, source) for item in value]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value


def _service(
    name: str, keys: dict[str, Any], compose: dict[str, Any], folder: Path, variables: Mapping[str, str], source: str
) -> Service:
    """Each key is taken out of `keys` where it is honoured, and what is left over is refused."""
    try:
        service = Service(
            name=name,
            image=keys.pop("image", ""),
            entrypoint=_words(keys.pop("entrypoint", None)),
            command=_words(keys.pop("command", None)),
            user=str(keys.pop("user", "")),
            working_dir=keys.pop("working_dir", ""),
            has_network=_has_network(keys, compose.get("networks") or {}),
            resources=_resources(keys),
            healthcheck=_healthcheck(keys.get("healthcheck") or {}),
        )
        files = keys.pop("env_file", [])
        for file in [files] if isinstance(files, str) else files:
            if not (folder / file).is_file():
                raise ValueError(f"its env_file {folder / file} does not exist")
            service.env |= _env_file(folder / file)
        service.env |= _pairs(keys.pop("environment", {}), variables)
        if isinstance(keys.get("build"), str):
            keys["build"] = {"context": keys["build"]}
        if (build := keys.get("build")) is not None:
            service.context = folder / build.pop("context", ".")
            service.build = {
                "dockerfile": service.context / build.pop("dockerfile", "Dockerfile"),
                "build_args": _pairs(build.pop("args", {}), variables),
                "target": build.pop("target", None),
                "no_cache": bool(build.pop("no_cache", False)),
            }
        elif not service.image:
            raise ValueError("it has neither `image` nor `build`")
    except (ValueError, TypeError, AttributeError) as error:
        raise Invalid(f"{source}: the service {name} is not valid: {error}") from None
    if keys.get("platform") == f"linux/{_ARCHITECTURES.get(platform.machine())}":
        del keys["platform"]
    if keys.get("restart") == "no":
        del keys["restart"]
    if unknown := _left_over({key: value for key, value in keys.items() if key not in _SATISFIED}):
        raise Invalid(f"{source}: ax cannot honour {', '.join(unknown)} of the service {name}")
    return service


def _left_over(keys: dict[str, Any]) -> list[str]:
    """The paths of the keys that ask for something."""
    paths = []
    for key, value in keys.items():
        if str(key).startswith("x-") or not value:
            continue
        paths += [f"{key}.{path}" for path in _left_over(value)] if isinstance(value, dict) else [key]
    return paths


def _words(command: str | list[object] | None) -> list[str] | None:
    if command is None:
        return None
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


def _env_file(path: Path) -> dict[str, str]:
    return {name: value for name, value in dotenv_values(path, encoding="utf-8-sig").items() if value is not None}


def _pairs(given: list[str] | dict[str, object] | None, variables: Mapping[str, str]) -> dict[str, str]:
    """A name without a value takes that of the variable, and is left out if there is none."""
    if isinstance(given, list):
        given = {name: value if sign else None for name, sign, value in (item.partition("=") for item in given)}
    values = {name: variables.get(name) if value is None else value for name, value in (given or {}).items()}
    return {name: str(it).lower() if isinstance(it, bool) else str(it) for name, it in values.items() if it is not None}


def _has_network(keys: dict[str, Any], networks: dict[str, Any]) -> bool:
    mode = keys.pop("network_mode", None)
    if mode not in (None, "none", "bridge"):
        raise ValueError(f"ax cannot honour network_mode: {mode}; use none or bridge")
    if mode:
        return bool(mode == "bridge")
    return not all((networks.get(name) or {}).get("internal") for name in keys.pop("networks", None) or ["default"])


def _resources(keys: dict[str, Any]) -> dict[str, dict[str, str]]:
    deployed = (keys.get("deploy") or {}).get("resources") or {}
    limits, reserved = deployed.get("limits") or {}, deployed.get("reservations") or {}
    pids = int(limits.pop("pids", keys.pop("pids_limit", 0)))
    resources = {
        "limits": {
            "cpu": limits.pop("cpus", keys.pop("cpus", None)),
            "memory": _bytes(limits.pop("memory", keys.pop("mem_limit", None))),
            "pids": max(pids, 0),
        },
        "requests": {
            "cpu": reserved.pop("cpus", None),
            "memory": _bytes(reserved.pop("memory", keys.pop("mem_reservation", None))),
        },
    }
    return {kind: {key: str(value) for key, value in values.items() if value} for kind, values in resources.items()}


def _bytes(size: object) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", str(size or 0).lower())
    if not found:
        raise ValueError(f"{size!r} is not a size, such as 512m or 2gb")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def _seconds(duration: str) -> float:
    parts = re.findall(r"(\d+(?:\.\d+)?)(us|ms|s|m|h)", str(duration))
    if not parts or "".join(map("".join, parts)) != duration:
        raise ValueError(f"{duration!r} is not a duration, such as 5s or 1m30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _healthcheck(keys: dict[str, Any]) -> Healthcheck | None:
    test = keys.pop("test", ["NONE"])
    kind, *words = ["CMD-SHELL", test] if isinstance(test, str) else map(str, test)
    defaults = {"interval": "30s", "timeout": "30s", "start_period": "0s", "start_interval": "5s"}
    times = {key: _seconds(keys.pop(key, default)) for key, default in defaults.items()}
    check = Healthcheck(
        words if kind == "CMD" else ["/bin/sh", "-c", *words], retries=int(keys.pop("retries", 3)), **times
    )
    return None if keys.pop("disable", False) or kind == "NONE" else check
