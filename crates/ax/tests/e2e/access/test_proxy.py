"""Clients that must go through a proxy."""

import base64
import contextlib
import ipaddress
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ax
import pytest
from ax._proxy import proxy_options
from cryptography import x509

LOGIN = "Basic " + base64.b64encode(b"ann:p/ss").decode()


class Tunnel(BaseHTTPRequestHandler):
    """Leads to the test's server, whatever it is asked for."""

    def do_CONNECT(self):
        is_known = self.headers["Proxy-Authorization"] == LOGIN
        self.server.asked.append(self.path)
        self.send_response(200 if is_known else 407)
        self.end_headers()
        with socket.create_connection(self.server.behind) as server, contextlib.suppress(OSError):
            other = {server: self.connection, self.connection: server}
            while is_known and (data := (ready := select.select(other, [], [])[0][0]).recv(65536)):
                other[ready].sendall(data)


@pytest.fixture
def proxy(unstarted):
    addresses = [x509.IPAddress(ipaddress.ip_address(address)) for address in ["127.0.0.1", "0.0.0.0"]]
    unstarted.authority.issue("server", "CN=ax", x509.DNSName("ax.site.test"), *addresses)
    assert unstarted.start(), unstarted.said()
    with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.asked, proxy.port = [], int(unstarted.address.split(":")[1])
        proxy.behind, proxy.url = ("127.0.0.1", proxy.port), f"http://ann:p%2Fss@127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def test_the_cli_goes_through_the_proxy_unless_the_server_is_exempt(unstarted, proxy):
    def hosts_asked_for(host, *arguments, **variables):
        unstarted.url, proxy.asked = f"https://{host}:{proxy.port}", []
        unstarted.by("user-a", *arguments, **variables)
        return {asked.removesuffix(f":{proxy.port}") for asked in proxy.asked}

    assert hosts_asked_for("ax.site.test", "run", "--", "true", HTTPS_PROXY=proxy.url) == {"ax.site.test"}
    # `ax e2b` has connections of its own, beside the one for gRPC.
    listing = 'curl -fsS -H "X-API-Key: $E2B_API_KEY" "$E2B_API_URL/v2/sandboxes"'
    assert hosts_asked_for("ax.site.test", "e2b", "--", "sh", "-c", listing, https_proxy=proxy.url) == {"ax.site.test"}
    assert not hosts_asked_for("127.0.0.1", "get", HTTPS_PROXY=proxy.url)
    # This address leads to the server on loopback, but is not called loopback.
    assert hosts_asked_for("0.0.0.0", "get", HTTPS_PROXY=proxy.url, NO_PROXY="other.test") == {"0.0.0.0"}
    assert not hosts_asked_for("0.0.0.0", "get", HTTPS_PROXY=proxy.url, NO_PROXY="other.test, 0.0.0.0")

    for url, cause in [
        (proxy.url.replace("ann", "bob"), "proxy authorization required; check HTTPS_PROXY"),
        (proxy.url.replace("http", "socks5"), "HTTPS_PROXY is not http://"),
    ]:
        said = unstarted.by("user-a", "get", code=1, HTTPS_PROXY=url)
        assert cause in said and "%2F" not in said, said


def test_the_sdk_follows_the_same_rules(unstarted, proxy, monkeypatch):
    def is_direct(address, exempt):
        monkeypatch.setenv("NO_PROXY", exempt)
        return proxy_options(address) == [("grpc.enable_http_proxy", 0)]

    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", "other.test")
    for host in ["ax.site.test", "127.0.0.1"]:
        unstarted.url = f"https://{host}:{proxy.port}"
        with unstarted.client("user-a") as client:
            assert client.run("echo hi").stdout == "hi\n"
    assert set(proxy.asked) == {f"ax.site.test:{proxy.port}"}

    assert all(
        is_direct("ax.site.test:443", it) for it in ["*", "a.test, site.test", "*.site.test", "ax.site.test:443"]
    )
    assert is_direct("10.1.2.3:1", "10.0.0.0/8")
    assert not is_direct("ax.site.test:443", "ite.test,ax.site.test:80,10.0.0.0/8")
    monkeypatch.setenv("HTTPS_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(ax.Invalid, match="HTTPS_PROXY is not http://"):
        proxy_options("ax.site.test:443")
