"""How a client recognises a server, and proves who it is."""

import ipaddress
import os
import pathlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc

from .errors import Invalid
from .options import Path

Token = str | Callable[[], str]


@dataclass(frozen=True)
class Access:
    token: Token | None = field(default=None, repr=False)
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    anonymous: bool = False
    """The environment gives only the authorities to trust."""

    def checked_for(self, address: str | None) -> "Access":
        """Fills in from the environment, and refuses what would be sent in the clear or not used."""
        has_tls = bool(address and address.startswith("https://"))
        if not has_tls and (self.ca_file or self.cert_file or self.key_file):
            raise Invalid("certificates are for TLS: start the server's address with https://")
        if not address or address.startswith("unix:"):
            if self.token:
                raise Invalid("a token is for a server's port: name that in server or AX_SERVER")
            return Access()
        own = {} if self.anonymous else os.environ
        token = self.token or own.get("AX_TOKEN")
        if not has_tls:
            if token and not is_loopback(address.rpartition(":")[0].strip("[]")):
                raise Invalid(f"a token is not sent to {address} without TLS; write https://{address}")
            return Access(token)
        pair = [self.cert_file, self.key_file]
        if not any(pair):
            pair = [own.get("AX_CERT_FILE"), own.get("AX_KEY_FILE")]
        if any(pair) and not all(pair):
            raise Invalid("give both a client certificate and its key, or neither")
        files = [self.ca_file or os.environ.get("AX_CA_FILE"), *pair]
        authorities, certificate, key = (os.path.abspath(path) if path else None for path in files)
        return Access(token, authorities, certificate, key)

    def current_token(self) -> str:
        """Empty if there is none. No error quotes it."""
        if not self.token:
            return ""
        token = (self.token() if callable(self.token) else self.token).removeprefix("\ufeff").strip()
        if not re.fullmatch("[!-~]+", token):
            raise Invalid("the token is not one word")
        return token

    def tls(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_pem(self.ca_file), _pem(self.key_file), _pem(self.cert_file))

    def variables(self) -> dict[str, str]:
        """For the `ax` binary."""
        files = {"AX_CA_FILE": self.ca_file, "AX_CERT_FILE": self.cert_file, "AX_KEY_FILE": self.key_file}
        return {name: os.fspath(path or "") for name, path in files.items()} | {"AX_TOKEN": self.current_token()}


def _pem(path: Path | None) -> bytes | None:
    if not path:
        return None
    try:
        content = pathlib.Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise Invalid(f"{path} is not in PEM")
    return content


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
