"""A program with durable steps that must not be repeated. It prints each result once ax has acknowledged it."""

import os
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection

import ax
from world import STEPS

name, port = sys.argv[1], int(sys.argv[2])


def effect(step):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", f"/{name}/{step}")
    connection.getresponse().read()
    time.sleep(0.05)
    return os.urandom(8).hex()


with ax.Client() as client, client.durable(name, key="once") as context:
    for step in range(4 * STEPS):
        with suppress(ax.OutcomeUnknown):
            print(f"step-{step}", context.step(f"step-{step}", effect, step), flush=True)
