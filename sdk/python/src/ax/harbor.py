"""An environment for Harbor: `harbor run --env ax.harbor:AxEnvironment`."""

import codecs
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, OutputStream, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode

from . import AsyncClient, AsyncSandbox, _harness, _proto
from ._async.process import Listener
from .builds import BuildFailed
from .errors import Invalid, NotFound, NotStarted
from .options import SandboxOptions

__all__ = ["AxEnvironment"]

_ROOT = "0"


class AxEnvironment(BaseEnvironment):
    """Runs a trial in a Sandbox, which is `sandbox` once it has started. Its label `trial` has the trial's name."""

    options_model = EnvironmentOptions
    sandbox: AsyncSandbox

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._settings = _harness.Settings.load()
        self._client = AsyncClient(atespace=self._settings.atespace)
        identity = {"trial": self.trial_paths.trial_dir.name, "role": self.session_id.rpartition("__")[2]}
        self._name, self._options = self._settings.sandbox("harbor", **identity)
        self._changes_network = any(policy != self.network_policy for policy in self._phase_network_policies)

    @staticmethod
    def type() -> str:
        return "ax"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        _harness.Settings.load()

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, cpu_request=True, memory_limit=True, memory_request=True, fractional_cpus=True
        )

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
        )

    def _validate_definition(self) -> None:
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)
        if self._host_mounts:
            raise Invalid(f"ax cannot mount {self._host_mounts[0]['source']}; copy it in with the task's Dockerfile")

    async def start(self, force_build: bool) -> None:
        # An error here fails this trial, while one in the constructor would end the whole job.
        if (compose := self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise Invalid(f"{compose}: ax runs a Harbor task from a Dockerfile or a docker_image, not a compose file")
        image = await self._image(force_build)
        options: SandboxOptions = {"image": image, "spec": {"resources": self._resources()}}
        self.sandbox = await self._client.sandbox(name=self._name, **self._options | await self._network() | options)
        logs = shlex.join(self._settings.command("logs", self._name))
        self.logger.debug(f"Started sandbox/{self._name}; `{logs}` shows its commands")
        await _harness.start_main_process(self.sandbox, None, ["sleep", "infinity"], env=self._startup_env())
        if self.task_env_config.workdir:
            await self.sandbox.mkdir(self.task_env_config.workdir, user=_ROOT)
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """Ends the Sandbox or, without `delete`, leaves it open for commands. Its history stays in both cases."""
        try:
            # A start that was cancelled may have made the Sandbox without returning it.
            with suppress(NotFound):
                box = await self._client.get_sandbox(self._name)
                await (_harness.end(box, self._settings) if delete else box.suspend())
            if delete and self._changes_network:
                with suppress(NotFound):
                    gateway = _proto.Ref(atespace=self._settings.atespace, kind="gateway", name=self._name)
                    await self._client._connection.call("Delete", gateway)
        finally:
            await self._client.close()

    async def attach(self) -> None:
        os.execvp(os.environ.get("AX") or "ax", self._settings.command("ssh", self._name))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        try:
            result = await _harness.run(
                self.sandbox,
                command or ":",
                on_stdout=self._listener("stdout"),
                on_stderr=self._listener("stderr"),
                cwd=cwd or self.task_env_config.workdir or "",
                env=self._merge_env(env) or {},
                timeout=timeout_sec or None,
                user="" if user is None else str(user),
            )
        except NotStarted as error:
            return ExecResult(stdout="", stderr=str(error), return_code=error.result.exit_code or 126)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code or 0)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.sandbox.upload(source_path, target_path, user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.sandbox.upload(source_dir, target_dir, user=_ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        pieces = self.sandbox.read_stream(source_path, user=_ROOT)
        # A file that cannot be read must not leave an empty one here.
        first = await anext(pieces, b"")
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        with open(target_path, "wb") as target:
            target.write(first)
            async for piece in pieces:
                target.write(piece)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.sandbox.download(source_dir, target_dir)

    async def _image(self, force_build: bool) -> str:
        folder, image = self.environment_dir, self.task_env_config.docker_image
        if image and should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build):
            return str(image)
        try:
            return await _harness.build_once(self._client, self._settings, "harbor", folder)
        except BuildFailed as error:
            raise SandboxBuildFailedError(f"{error}\n{error.log}") from error

    def _resources(self) -> dict[str, dict[str, str]]:
        """As under Docker, a task's numbers are limits unless Harbor's flags say otherwise."""
        resources = {}
        for key, value in (("limits", self._resource_limit_value), ("requests", self._resource_request_value)):
            cpus, memory = (value(name, auto_mode=ResourceMode.LIMIT) for name in ("cpu", "memory"))
            resources[key] = ({"cpu": str(cpus)} if cpus else {}) | ({"memory": f"{memory}Mi"} if memory else {})
        if storage := self._effective_storage_mb:
            resources["limits"]["disk"] = f"{storage}Mi"
        return resources

    def _hosts(self, policy: NetworkPolicy) -> list[str]:
        return self._settings.allow if policy.network_mode == NetworkMode.PUBLIC else list(policy.allowed_hosts)

    async def _network(self) -> SandboxOptions:
        if self._changes_network:
            await self._apply_network_policy(self.network_policy)
            return {"gateway": self._name}
        return self._settings.internet() if self._network_is_public else {"allow": self._hosts(self.network_policy)}

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        """The rules are in a Gateway of this Sandbox's own, because a change to that holds at once."""
        if not self._changes_network:
            raise Invalid(f"sandbox/{self._name} was started for a task with one network policy, which cannot change")
        if self._settings.gateway:
            raise Invalid(f"this task's phases have different networks; drop gateway from {_harness.VARIABLE}")
        hosts = [_rule(host) for host in self._hosts(network_policy)]
        metadata, spec = {"name": self._name, "labels": {"tool": "harbor"}}, {"egress": {"allowlist": {"hosts": hosts}}}
        await self._client.apply(
            {"apiVersion": "ax.io/v1alpha1", "kind": "Gateway", "metadata": metadata, "spec": spec}
        )

    def _listener(self, stream: OutputStream) -> Listener | None:
        callback, decoder = self._output_callback(), codecs.getincrementaldecoder("utf-8")("replace")
        return (lambda data: callback(decoder.decode(data), stream)) if callback else None


def _rule(allowed: str) -> dict[str, object]:
    """The rule of a Gateway for `HOST[:PORT]`."""
    host, _, port = allowed.rpartition(":")
    return {"host": host, "port": int(port)} if host and port.isdigit() else {"host": allowed}
