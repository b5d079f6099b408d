"""A server for Tasks to run, and a request to it through the router."""

import http.client
import socket
import subprocess
import time
from pathlib import Path

# It listens at once, so that the figures are ax's and not a runtime's.
SERVICE = r"""
#include <netinet/in.h>
#include <unistd.h>
int main() {
  struct sockaddr_in address = {AF_INET, htons(8080)};
  char request[4096], response[] = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (void *)&address, sizeof address) || listen(listener, 64)) return 1;
  for (int client; (client = accept(listener, 0, 0)) >= 0; close(client))
    if (read(client, request, sizeof request) > 0) write(client, response, sizeof response - 1);
}
"""


def build(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    subprocess.run(["gcc", "-O", "-xc", "-o", folder / "service", "-"], input=SERVICE.encode(), check=True)


def request(server: str, task: str) -> float:
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(server)
    start = time.perf_counter()
    connection.request("GET", "/", headers={"ate-target-actor": f"default/{task}"})
    response = connection.getresponse()
    elapsed = time.perf_counter() - start
    if response.status != 200:
        raise RuntimeError(response.read())
    connection.close()
    return elapsed
