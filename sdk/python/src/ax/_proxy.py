"""Which proxy leads to a server with TLS. The rules are the CLI's, because gRPC's own ignore `HTTPS_PROXY`."""

import contextlib
import ipaddress
import os
from urllib.parse import urlsplit

from ._access import is_loopback
from .errors import Invalid


def proxy_options(address: str) -> list[tuple[str, str | int]]:
    """The options for a channel to `HOST:PORT`."""
    proxy, (host, _, port) = _variable("HTTPS_PROXY"), address.lower().rpartition(":")
    host = host.strip("[]")
    entries = [entry.strip().removesuffix(f":{port}").strip("[]") for entry in _variable("NO_PROXY").lower().split(",")]
    if not proxy or is_loopback(host) or any(_exempts(entry, host) for entry in entries):
        return [("grpc.enable_http_proxy", 0)]
    with contextlib.suppress(ValueError):
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme == "http" and url.hostname:
            return [("grpc.http_proxy", f"http://{url.netloc}" if url.port else f"http://{url.netloc}:80")]
    # The variable may hold a password, so it is not quoted.
    raise Invalid("HTTPS_PROXY is not http://[USER:PASSWORD@]HOST:PORT; check it, or add the server to NO_PROXY")


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _exempts(entry: str, host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or f".{host}".endswith("." + entry.lstrip("*."))
