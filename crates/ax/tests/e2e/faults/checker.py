"""Holds the logs, the files and the counts outside ax to the nine guarantees. Each function yields what it finds."""

import json
import re
import shutil
from collections import Counter

from jobs import Box, Chat, Program, Script
from machine import has_sandbox, until
from world import KEY, STEPS

CANARY = "canary-of-the-host"


def of(log, *kinds):
    return [event for event in log if event["type"] in kinds]


def copy_out(machine, job, path, out, *flags):
    """Returns the error, if there is one. A run whose last snapshot failed is read where ax says that it can be."""
    code, _, err = machine.attempt("cp", f"{job.ref}:{path}", out, *flags)
    if code and not flags and (saved := re.search(r"`--at (\d+)` gives the last", err)):
        return copy_out(machine, job, path, out, "--at", saved[1])
    return err if code else None


def files_of(machine, job):
    """The workspace's files by name, or the error."""
    out = machine.folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    return copy_out(machine, job, "/workspace", out) or {path.name: path.read_bytes() for path in out.iterdir()}


def check_job(machine, world, job):
    code, out, err = machine.attempt("events", job.ref, "-o", "json")
    if code:
        yield 1 if job.shown or job.acknowledged else 5, f"there is no such run: {err.strip()}"
        return
    log, files = [json.loads(line) for line in out.splitlines()], files_of(machine, job)
    if lost := [event for event in job.shown if event not in log]:
        yield 1, f"an event that a client was shown is not in the log: {lost[0]}"
    if isinstance(files, str):
        yield 1, f"the log names files that cannot be read: {files}"
        return
    if [event["seq"] for event in log] != list(range(1, len(log) + 1)):
        yield 2, "the log has a gap, or a seq twice"
    if [event["seq"] for event in job.shown] != list(range(1, len(job.shown) + 1)):
        yield 4, "a follower did not see each event once and in order"
    if world.model_requests[job.name] > len(of(log, "model_called", "model_requested")):
        yield 3, "the model got a request whose intent is not in the log"
    effects = Counter({path.rpartition("/")[2]: n for path, n in world.effects.items() if f"/{job.name}/" in path})
    if any(count > 1 for count in effects.values()):
        yield 3, f"an effect happened twice: {effects}"
    check = {Chat: check_chat, Script: check_script, Program: check_program, Box: check_box}[type(job)]
    yield from check(job, log, files, effects)
    if not of(log, "ended", "turn_ended"):
        yield 5, f"the run has not ended: {log[-3:]}"
    everything = out.encode() + b"".join(files.values())
    if CANARY.encode() in everything or world.effects["/escaped"]:
        yield 6, "a sandbox got out"
    if KEY.encode() in everything:
        yield 7, "the key is in the log or in the files"


def check_chat(job, log, files, effects):
    lines, started = files.get("f", b"").decode().split(), {event["call"] for event in of(log, "tool_started")}
    finished = of(log, "tool_finished")
    if len({event["call"] for event in finished}) < len(finished) or len(of(log, "model_replied")) > STEPS + 1:
        yield 3, "a logged result was computed again"
    if len(set(lines)) < len(lines):
        yield 3, f"a change to the files was made twice: {lines}"
    if any(f"call-{step}" not in started for step in [*effects, *lines]):
        yield 3, "a tool had an effect, and no intent in the log"
    for event in finished:
        if event["outcome"] == "succeeded" and event["call"].removeprefix("call-") not in [*effects, *lines]:
            yield 1, f"{event['call']} succeeded, and its effect is gone"


def check_script(job, log, files, effects):
    answered = [event for event in of(log, "model_answered") if "finished" in json.dumps(event)]
    if len(answered) > STEPS and not of(log, "replay_diverged"):
        yield 3, "an answered model call was paid for twice"
    completed = any("reason" not in event for event in of(log, "ended"))
    if completed and files["f"].decode().split() != [str(step + 1) for step in range(STEPS)]:
        yield 3, f"a replay did not start from the first files: {files['f']}"


def check_program(job, log, files, effects):
    logged = {event["name"]: event.get("text", "") for event in of(log, "step_finished")}
    if len(logged) < len(of(log, "step_finished")):
        yield 2, "two writers recorded one step"
    if any(result not in logged.get(name, "") for name, result in job.results):
        yield 1, "an acknowledged result is not in the log"
    if {f"step-{step}" for step in effects} - {event["name"] for event in of(log, "step_started")}:
        yield 3, "a step had an effect, and no intent in the log"


def numbers_in(job, path, *flags):
    """The numbers that a Sandbox's commands have written to a file. There are none if it cannot be read."""
    out = job.machine.folder / "numbers"
    return [] if copy_out(job.machine, job, path, out, *flags) else out.read_text().split()


def check_box(job, log, files, effects):
    started = Counter(event["id"].removeprefix("command-") for event in of(log, "command_started"))
    finished = {event["seq"]: event for event in of(log, "command_finished")}
    if any(count > 1 for count in started.values()) or len(finished) != len(started):
        yield 3, f"a command did not start once and end once: {started}"
    for number, seq, code in job.results:
        event = finished.get(int(seq), {})
        if (event.get("id"), event.get("exitCode")) != (f"command-{number}", int(code)):
            yield 1, f"the acknowledged result of command {number} is not in the log"
    succeeded = {number: int(seq) for number, seq, code in job.results if code == "0"}
    for path in ("f", "~/f", "/tmp/f"):
        numbers = numbers_in(job, path)
        if len(set(numbers)) < len(numbers):
            yield 3, f"a command ran twice: {path} has {numbers}"
        if {*numbers, *effects} - started.keys():
            yield 3, "a command had an effect, and no intent in the log"
        if lost := succeeded.keys() - set(numbers):
            yield 1, f"{path} lacks what the acknowledged commands {sorted(lost)} wrote"
    for number, seq in list(succeeded.items())[::4]:
        if numbers_in(job, "f", "--at", seq)[-1:] != [number]:
            yield 1, f"event {seq} does not have the files that command {number} left"


def check_corruption(machine, jobs, rng):
    """With a byte of a pack changed, files are read as they were or not at all."""
    before = [files_of(machine, job) for job in jobs]
    pack = rng.choice(sorted(path for path in (machine.home / "snapshots/packs").rglob("*") if path.is_file()))
    whole = pack.read_bytes()
    damaged = bytearray(whole)
    damaged[rng.randrange(len(whole))] ^= 0xFF
    machine.kill()
    pack.write_bytes(damaged)
    machine.start()
    for job, right in zip(jobs, before, strict=True):
        if (read := files_of(machine, job)) != right and not (isinstance(read, str) and "is damaged" in read):
            yield 1, f"{job.ref}: a corrupt chunk gave {str(read)[:200]}"
    pack.write_bytes(whole)


def check_unsynced_commit(machine):
    """A server dies between a commit's write and its sync. What the next one shows of it must outlast a power cut."""
    task = {"apiVersion": "ax.io/v1alpha1", "kind": "Task", "metadata": {"name": "unsynced"}, "spec": {"suspend": True}}
    (machine.folder / "task.json").write_text(json.dumps(task))
    machine("run", "--", "true")
    tracer = machine.inject("fsync,fdatasync", "error=EIO:signal=KILL")
    with machine.spawn("apply", "-f", "task.json") as client:
        tracer.communicate()
        client.kill()
    machine.kill()
    machine.start()
    shown = machine.attempt("events", "unsynced")[1]
    machine.cut_power()
    machine.start()
    if machine.attempt("events", "unsynced")[1] != shown:
        yield 1, "a commit that was recovered after a kill was shown, and then lost"


def check_server(machine, jobs):
    port = [line for line in (machine.folder / "server.log").read_text().splitlines() if "listening on" in line][-1]
    port = port.split("listening on ")[1].split(",")[0]
    chat = next(job for job in jobs if isinstance(job, Chat))
    for arguments in (["run", "--mount", "seed", "--", "true"], ["events", chat.ref]):
        if "owner" not in machine.attempt("--server", port, *arguments)[2]:
            yield 8, f"somebody else could do: {arguments}"
    if any(KEY.encode() in path.read_bytes() for path in [*machine.home.glob("log.*"), machine.folder / "server.log"]):
        yield 7, "the key is on the disk"
    if machine.orphans:
        yield 5, f"processes outlived the server: {machine.orphans}"
    try:
        until("", lambda: not has_sandbox(machine.server.pid))
    except TimeoutError:
        yield 9, "every run has ended, and the server still holds processes"
    for kind in ("tasks", "conversations", "sandboxes"):
        machine("delete", kind, "--all")
    machine("gc")

    def left():
        return [*machine.home.glob("snapshots/packs/*/*"), *machine.home.glob("scratch*/*")]

    try:
        until("", lambda: not left())
    except TimeoutError:
        yield 5, f"deleting every run left files: {left()[:3]}"
