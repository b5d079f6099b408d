"""The workload. Each job is a user of the SDK, who notes what ax has acknowledged, and then holds ax to it."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import ax
from world import World

Result = TypeVar("Result")
Finding = tuple[int, str]
"""The number of a guarantee, and how it was broken."""


def of(log: list[ax.Event], *kinds: str) -> list[ax.Event]:
    return [event for event in log if event.type in kinds]


class Job:
    def __init__(self, name: str, clients: list[ax.Client], world: World) -> None:
        self.name, self.clients, self.world = name, clients, world
        self.site = f"host.ax.internal:{world.port}"
        self.shown: list[ax.Event] = []
        self.counts: Counter[str] = Counter()
        self.is_done, self.error = False, ""

    def ask(self, request: Callable[[ax.Client], Result]) -> Result:
        """Makes a request of any server, and of another for as long as the answer is to try again."""
        while True:
            with suppress(ax.Unavailable):
                return request(random.choice(self.clients))
            time.sleep(0.05)

    def handle(self, client: ax.Client) -> ax.Task | ax.Sandbox:
        return client.task(self.name)

    def follow(self) -> None:
        self.ask(lambda client: self.shown.extend(self.handle(client).events(len(self.shown), follow=True)))

    def work(self) -> None:
        raise NotImplementedError

    def check_own(self, log: list[ax.Event]) -> Iterator[Finding]:
        raise NotImplementedError

    def check(self) -> Iterator[Finding]:
        log = self.ask(lambda client: list(self.handle(client).events()))
        if lost := [event for event in self.shown if event not in log]:
            yield 1, f"an event that a client was shown is not in the log: {lost[0].json}"
        if [event.seq for event in log] != list(range(1, len(log) + 1)):
            yield 2, "the log has a gap, or a seq twice"
        if [event.seq for event in self.shown] != list(range(1, len(self.shown) + 1)):
            yield 4, "a follower did not see each event once and in order"
        if self.error or not self.is_done:
            yield 5, f"{self.error or 'it hangs'}; its log ends in {[event.json for event in log[-4:]]}"
            return
        self.counts["interruptions"] += len(of(log, "interrupted"))
        yield from self.check_own(log)

    def check_end(self, log: list[ax.Event]) -> Iterator[Finding]:
        """No fault of ax's own may fail a run, or use up one of its retries."""
        ends = [event.json for event in of(log, "ended")]
        if len(ends) != 1 or "reason" in ends[0]:
            yield 5, f"it did not end once and well: {ends}"
        if retries := [event.json for event in of(log, "waiting") if event["reason"] == "BackOff"]:
            yield 5, f"it used up a retry: {retries}"


class Task(Job):
    """A command that tells a site again and again which attempt it is."""

    def work(self) -> None:
        script = f"""read id < /proc/sys/kernel/random/uuid; echo $id >> attempts
            curl -s --rate 10/s "http://{self.site}/{self.name}/$id/[1-6]" > /dev/null; echo $id > result; echo $id"""
        spec = {"retry": {"maxRetries": 1}}
        self.ask(lambda client: client.start(script, name=self.name, key=self.name, allow=[self.site], spec=spec))
        self.follow()

    def check_own(self, log: list[ax.Event]) -> Iterator[Finding]:
        yield from self.check_end(log)
        files = self.ask(lambda client: client.task(self.name).read_tree())
        last = b"".join(event.data for event in of(log, "output")).split()[-1:]
        if not last or not last == files.get("result", b"").split() == files["attempts"].split()[-1:]:
            yield 10, f"its files are not those of the attempt that ended it: {last}, {files}"
        beats = [path.split("/")[2] for path in list(self.world.effects) if path.startswith(f"/{self.name}/")]
        attempts = list(dict.fromkeys(beats))
        if len(attempts) > len(of(log, "started")):
            yield 3, "an attempt reached the site, and has no intent in the log"
        for old, new in zip(attempts, attempts[1:], strict=False):
            # One request may have been on its way.
            if beats[beats.index(new) :].count(old) > 1:
                yield 2, f"it had two sandboxes at once: {beats}"
        self.counts["Tasks"] += 1


class Box(Job):
    """Commands in a Sandbox, each with an id, and then a fork."""

    COMMANDS = 12

    def handle(self, client: ax.Client) -> ax.Sandbox:
        return client.get_sandbox(self.name)

    def work(self) -> None:
        self.results: dict[str, ax.CommandResult] = {}
        self.ask(lambda client: client.sandbox(name=self.name, key=self.name, allow=[self.site]))
        for number in range(self.COMMANDS):
            with suppress(ax.Interrupted):
                self.results[str(number)] = self.command(number)
        # The SDK gives each fork a key of its own, so a second try leaves the name to the first.
        with suppress(ax.AlreadyExists):
            self.ask(lambda client: self.handle(client).fork(name=f"{self.name}-fork"))
        self.forked = self.ask(lambda client: client.get_sandbox(f"{self.name}-fork").read("f"))
        self.ask(lambda client: client.get_sandbox(f"{self.name}-fork").delete())
        self.ask(lambda client: self.handle(client).cancel())
        self.follow()

    def command(self, number: int) -> ax.CommandResult:
        effect = "sleep 0.1" if number % 4 else f"curl -s http://{self.site}/{self.name}/{number} > /dev/null; true"
        argv = ["sh", "-c", f"echo {number} >> f; echo {number}; {effect}"]
        return self.ask(lambda client: self.handle(client).exec(argv, id=f"command-{number}"))

    def numbers(self, at: int = 0) -> list[str]:
        return self.ask(lambda client: self.handle(client).read("f", at=at)).decode().split()

    def check_own(self, log: list[ax.Event]) -> Iterator[Finding]:
        started = Counter(event["id"].removeprefix("command-") for event in of(log, "command_started"))
        finished = {event.seq: event["id"] for event in of(log, "command_finished")}
        if set(started.values()) != {1} or not len(finished) == len(started) == self.COMMANDS:
            yield 3, f"a command did not start once and end once: {started}, {finished}"
        numbers = self.numbers()
        repeated = [path for path, n in list(self.world.effects.items()) if f"/{self.name}/" in path and n > 1]
        if repeated or len(set(numbers)) < len(numbers):
            yield 3, f"a command ran twice: {numbers}, {repeated}"
        if self.forked.decode().split() != numbers:
            yield 10, f"its fork had {self.forked!r}, and it has {numbers}"
        for number, result in self.results.items():
            if finished.get(result.seq) != f"command-{number}" or number not in numbers:
                yield 1, f"the acknowledged command {number} is not in the log, or not in the files: {numbers}"
            if (result.exit_code, result.stdout) != (0, f"{number}\n"):
                yield 4, f"command {number} was reported as {result}"
        for number, result in list(self.results.items())[::6]:
            if self.numbers(result.seq)[-1] != number:
                yield 10, f"event {result.seq} does not have the files that command {number} left"
        self.counts.update({"Sandboxes": 1, "acknowledged commands": len(self.results)})


class Batch(Job):
    """Cases whose score is right only if the verifier gets the files of its own agent."""

    CASES = ["1", "2", "3", "4"]

    def start(self, client: ax.Client) -> None:
        verify = "cp answer /logs/verifier/reward.txt"
        try:
            client.batch("sleep 0.2; echo $AX_INPUT > answer", self.CASES, name=self.name, parallel=2, verify=verify)
        except ax.Error as error:
            # This is the command line, whose exit code does not tell a server that is away from other trouble.
            raise ax.Unavailable(str(error)) from None

    def start_once(self, client: ax.Client) -> None:
        try:
            client.task(self.name).status()
        except ax.NotFound:
            self.start(client)

    def work(self) -> None:
        self.ask(self.start_once)
        self.follow()

    def check_own(self, log: list[ax.Event]) -> Iterator[Finding]:
        yield from self.check_end(log)
        items = self.ask(lambda client: client.get_batch(self.name).scores()).items
        if [item.score for item in items] != list(map(float, self.CASES)):
            yield 1, f"its scores are wrong: {items}"
        if sorted(event["index"] for event in of(log, "attempt_ended")) != list(range(len(self.CASES))):
            yield 3, f"an attempt did not end once: {[event.json for event in of(log, 'attempt_ended')]}"
        tasks = self.ask(lambda client: client.tasks(f"batch={self.name}") + client.tasks(f"verifier-in={self.name}"))
        if len(tasks) != 2 * len(self.CASES):
            yield 3, f"a case was run or graded twice: {[task.name for task in tasks]}"
        self.counts.update({"batches": 1, "scores": len(items)})
