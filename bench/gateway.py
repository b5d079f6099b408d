#!/usr/bin/env python3
"""Compares a download through the gateway with the same one over loopback, and a model's first token likewise.

Usage: bench/gateway.py PATH_TO_AX. Exits with 1 if the gateway has less than half of the direct throughput.
"""

import http.server
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading

from local import local

MIB = 1 << 20
DOWNLOAD_MIB = 2048
ROUNDS = 5

# Prints MiB/s, and the median milliseconds from connecting to the first byte.
CLIENT = """
import os, socket, statistics, sys, time
way, host, port, size = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
buffer = bytearray(1 << 20)

def download(mib):
    start = time.perf_counter()
    if way == "proxy":
        s = socket.create_connection(os.environ["HTTPS_PROXY"].removeprefix("http://").split(":"))
        s.sendall(f"CONNECT {host}:{port} HTTP/1.1\\r\\n\\r\\n".encode())
        s.recv(100)
    else:
        s = socket.create_connection((host, port))
    with s:
        s.sendall(b"%d\\n" % mib)
        assert sum(iter(lambda: s.recv_into(buffer), 0)) == (mib << 20) + 1
    return time.perf_counter() - start

print(size / download(size), 1000 * statistics.median(download(0) for _ in range(200)))
"""

# Prints the median and the 99th percentile of the milliseconds from sending a request to its first token.
MODEL_CLIENT = """
import http.client, json, os, statistics, sys, time, urllib.parse
url, history, times = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"]), os.urandom(int(sys.argv[1]) // 2).hex(), []
connection = http.client.HTTPConnection(url.netloc)
for call in range(200):
    messages = [{"role": "user", "content": history}, {"role": "user", "content": str(call)}]
    body = json.dumps({"model": "m", "stream": True, "messages": messages}).encode()
    start = time.perf_counter()
    connection.request("POST", url.path + "/chat/completions", body)
    response = connection.getresponse()
    assert b"token" in response.readline()
    times.append(1000 * (time.perf_counter() - start))
    response.read()
print(statistics.median(times), statistics.quantiles(times, n=100)[98])
"""


class Model(http.server.BaseHTTPRequestHandler):
    """Answers at once, so that all the time that is measured is the way there and back."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        body = b'data: {"choices":[{"delta":{"content":"token"}}]}\n\ndata: [DONE]\n\n'
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n" % len(body)
        self.wfile.write(head + body)


def first_token() -> None:
    """The added time includes the sync of the call's intent."""
    model = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    print(f"{'FIRST TOKEN':<14}{'DIRECT':>10}{'GATEWAY':>11}{'ADDED':>11}{'GATEWAY p99':>14}")
    with local() as ax:
        ax.env |= {"OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1", "OPENAI_API_KEY": "benchmark-key"}
        for kib in (1, 400):
            client = ["/usr/bin/python3", "-c", MODEL_CLIENT, str(kib << 10)]
            direct = float(subprocess.check_output(client, env=ax.env).split()[0])
            median, slow = map(float, ax("run", "--model", "openai/m", "--", *client).split())
            print(f"{kib:>3} KiB prompt{direct:>7.2f} ms{median:>8.2f} ms{median - direct:>8.2f} ms{slow:>11.2f} ms")


def serve(listener: socket.socket) -> None:
    """Sends each client one byte, and then as many MiB as it asks for."""
    block = os.urandom(MIB)
    while True:
        with listener.accept()[0] as client:
            mib = int(client.recv(100))
            client.sendall(b"!")
            for _ in range(mib):
                client.sendall(block)


def main() -> int:
    ax = os.path.abspath(sys.argv[1])
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    threading.Thread(target=serve, args=[listener], daemon=True).start()
    sandbox = [ax, "run", "--allow", f"host.ax.internal:{port}", "--"]
    ways = {
        "direct": ([], "127.0.0.1"),
        "redirected": (sandbox, "host.ax.internal"),
        "proxy": (sandbox, "host.ax.internal"),
    }
    results: dict[str, list[list[float]]] = {way: [] for way in ways}
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"AX_HOME": home}
        try:
            for _ in range(ROUNDS):
                for way, (prefix, host) in ways.items():
                    argv = [*prefix, "/usr/bin/python3", "-c", CLIENT, way, host, str(port), str(DOWNLOAD_MIB)]
                    output = subprocess.check_output(argv, env=env, cwd=home, stdin=subprocess.DEVNULL)
                    results[way].append([float(word) for word in output.split()])
        finally:
            subprocess.run([ax, "daemon", "stop"], env=env, cwd=home, check=False, capture_output=True)

    medians = {way: [statistics.median(column) for column in zip(*rows, strict=True)] for way, rows in results.items()}
    direct = medians["direct"][0]
    print(f"{'WAY':<12}{'MiB/s':>8}{'OF DIRECT':>11}{'FIRST BYTE':>13}")
    for way, (rate, latency) in medians.items():
        print(f"{way:<12}{rate:>8.0f}{rate / direct:>11.0%}{latency:>10.2f} ms")
    print()
    first_token()
    return 0 if all(rate >= direct / 2 for rate, _ in medians.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
