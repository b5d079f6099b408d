"""A program that drives a Sandbox. It prints each command's outcome once ax has acknowledged it.

Its commands have fixed ids, so a copy that is started after a kill, or beside it, sends them all again.
"""

import sys
from contextlib import suppress

import ax
from world import COMMANDS

name, port = sys.argv[1], int(sys.argv[2])

with ax.Client() as client:
    box = client.sandbox(name=name, key="once", dir="seed", allow=[f"host.ax.internal:{port}"])
    for number in range(COMMANDS):
        effect = f"curl -fsS http://host.ax.internal:{port}/{name}/{number}" if number % 2 else "sleep 0.03"
        # A pipe would succeed with nothing written if a fault killed the process that feeds it.
        script = f"echo {number} >>f && echo {number} >>~/f && echo {number} >>/tmp/f && echo {number} && {effect}"
        with suppress(ax.CommandError):
            result = box.exec(script, id=f"command-{number}")
            print(number, result.seq, result.exit_code, flush=True)
    box.cancel()
