"""Lets a test and the programs that it starts wait for one another, through files in the current folder."""

import time
from pathlib import Path


def until(condition, seconds=25):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def effect(name):
    """Notes that something was done, and does not return while the file `hold-NAME` exists."""
    with open("effects", "a") as file:
        print(name, file=file)
    until(lambda: not Path(f"hold-{name}").exists())
    return name


def effects():
    return Path("effects").read_text().split() if Path("effects").exists() else []


def hold(name):
    Path(f"hold-{name}").touch()


def release(name):
    Path(f"hold-{name}").unlink()


def logged(run, type, count=1):
    return until(lambda: len(found := [event for event in run.events() if event.type == type]) >= count and found)
