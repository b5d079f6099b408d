"""Which server a client talks to. The `ax` binary finds and starts the local one, and reads folders and manifests."""

import json
import os
import re
import subprocess
import warnings
import weakref
from typing import Any

from . import _cli, _proto
from ._access import Access
from .errors import Error, Invalid, Unavailable
from .options import Path
from .results import Snapshot

_KEYS = ("GOOGLE_API_KEY", "GEMINI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_API_KEY")
_BASE_URLS = ("GOOGLE_GEMINI_BASE_URL", "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL")
_LONGEST_SOCKET_PATH = 103
_MOST_STARTS = 5

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A new channel must not inherit the back-off of one that failed.
    ("grpc.use_local_subchannel_pool", 1),
]
# A socket's path is no valid authority, and only TLS goes through a proxy.
PLAIN_OPTIONS = [*CHANNEL_OPTIONS, ("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]


class Server:
    def __init__(
        self, address: str | None, config: Path | None = None, atespace: str = "default", access: Access | None = None
    ) -> None:
        address = address or os.environ.get("AX_SERVER")
        if address and config:
            raise Invalid(f"config is for the local server, but server or AX_SERVER names {address}: drop one of them")
        self.address = _parsed(address) if address else None
        self.access = (access or Access()).checked_for(self.address)
        self.atespace = atespace
        self._config = config and os.path.abspath(config)
        # The folder decides which ax.yaml is found, and so which server is the local one.
        self._folder = os.getcwd()
        self._short_paths: dict[str, str] = {}
        self.lent: frozenset[str] = frozenset()
        """The variables that Models name in place of a Secret."""

    def credentials(self) -> _proto.Credentials | None:
        """Keys go to the user's own local server and to no other."""
        if self.address:
            return None
        variables = {name: value for name in (*_KEYS, *_BASE_URLS, *self.lent) if (value := os.environ.get(name))}
        return _proto.Credentials(variables=variables, config_confirmed=bool(self._config))

    def target(self) -> str:
        """Where to connect. The local server runs once this returns."""
        address = self.address or f"unix:{self._start()}"
        return f"unix:{self._shortened(address[5:])}" if address.startswith("unix:") else address

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """What a command of the CLI prints."""
        return _cli.output(self.spawn(*arguments), stdin)

    def upload(self, folder: Path, *flags: str) -> tuple[Snapshot, subprocess.Popen[bytes]]:
        """A snapshot, and the process that keeps it from being collected until its input is closed."""
        if not os.path.isdir(folder):
            raise Invalid(f"dir: {os.fspath(folder)} is not a folder")
        process = self.spawn("upload", os.path.abspath(folder), *flags)
        assert process.stdout
        if snapshot := process.stdout.readline().decode().strip():
            key, withheld = (process.stdout.readline().decode().strip() for _ in range(2))
            if withheld:
                advice = "send_withheld=True sends them"
                warnings.warn(f"still left out, though the ignore rules changed: {withheld}; {advice}", stacklevel=2)
            return Snapshot(snapshot, key), process
        raise _upload_failure(process)

    def upload_copies(self, *flags: str) -> tuple[list[Any], subprocess.Popen[bytes]]:
        """The `spec.copies` for some `--copy` flags, and the process that keeps their snapshots."""
        process = self.spawn("upload", *flags)
        assert process.stdout
        if copies := process.stdout.readline():
            return json.loads(copies), process
        raise _upload_failure(process)

    def _start(self) -> str:
        """Returns the local server's socket. The command fails if the server is killed just as it has started."""
        for _ in range(_MOST_STARTS):
            try:
                return str(json.loads(self.run("daemon", "start", "-o", "json"))["socket"])
            except Error as error:
                cause = str(error)
        raise Unavailable(cause)

    def spawn(self, *arguments: str) -> subprocess.Popen[bytes]:
        flags = {"--server": self.address, "--config": self._config, "--atespace": self.atespace}
        command = [*(f"{flag}={value}" for flag, value in flags.items() if value), *arguments]
        environment = os.environ | {"AX_SERVER": "", "AX_CONTEXT": "local"} | self.access.variables()
        return _cli.spawn(command, folder=self._folder, environment=environment)

    def _shortened(self, path: str) -> str:
        """A name for the socket that fits an address, and that gRPC does not take for a URL with escapes."""
        if len(path) <= _LONGEST_SOCKET_PATH and re.fullmatch(r"[\w./-]+", path, re.ASCII):
            return path
        if path not in self._short_paths:
            try:
                folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
            except OSError as error:
                raise Unavailable(f"cannot connect to {path}: {error.strerror}") from None
            weakref.finalize(self, os.close, folder)
            self._short_paths[path] = f"/proc/self/fd/{folder}/{os.path.basename(path)}"
        return self._short_paths[path]


def _upload_failure(process: subprocess.Popen[bytes]) -> Error:
    return _cli.failure(process.communicate()[1].replace(b"add --confirm-copy", b"pass confirm_copy=True"))


def _parsed(address: str) -> str:
    if address.startswith("unix:"):
        return f"unix:{os.path.abspath(address[5:].removeprefix('//'))}"
    if parts := re.fullmatch(r"https://([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d+))?/?", address):
        return f"https://{parts[1]}:{parts[2] or 443}"
    if not (parts := re.fullmatch(r"(?:http://)?([^/]*):(\d+)/?", address)):
        raise Invalid(f"{address!r} is not HOST:PORT, :PORT, https://HOST:PORT, http://HOST:PORT or unix:PATH")
    return f"{parts[1] or '127.0.0.1'}:{parts[2]}"
