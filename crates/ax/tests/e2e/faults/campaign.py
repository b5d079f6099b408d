"""Runs a mixed workload under faults that a seed chooses, and checks the guarantees after each round.

Exits with 1 if one is broken. The seed fixes the faults and their times; what they hit also depends on scheduling.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import checker
from jobs import Box, Chat, Program, Script
from machine import Machine, descendants, until
from world import World

AT_ONCE = 5
KILLS = ["kill_server", "kill_sandbox", "kill_agent", "kill_client"]
OTHERS = ["power_cut", "full_disk", "failed_writes", "failed_syncs", "bad_model", "second_server", "twin_agent"]


class Round:
    """A fault returns False where it found nothing to hit."""

    def __init__(self, machine, world, rng):
        self.machine, self.world, self.rng, self.jobs, self.found = machine, world, rng, [], []
        self.kinds = itertools.cycle([Chat, Script, Program, Box, Chat])

    def at_work(self, kind=object):
        return [job for job in self.jobs if isinstance(job, kind) and not job.is_done()]

    def fill(self):
        for _ in range(AT_ONCE - len(self.at_work())):
            self.jobs.append(next(self.kinds)(self.machine, self.world, f"job-{len(self.jobs)}"))

    def kill_one(self, processes):
        alive = [process for process in processes if process and process.poll() is None]
        return bool(alive) and self.rng.choice(alive).kill()

    def kill_server(self):
        self.machine.kill()
        self.machine.start()

    def kill_sandbox(self):
        with suppress(IndexError, ProcessLookupError):
            return os.kill(self.rng.choice(descendants(self.machine.server.pid)), signal.SIGKILL)
        return False

    def kill_agent(self):
        return self.kill_one([agent for job in self.at_work() for agent in job.agents])

    def kill_client(self):
        return self.kill_one([job.client for job in self.at_work()])

    def power_cut(self):
        self.machine.cut_power()
        self.machine.start()

    def full_disk(self):
        with self.machine.full_disk():
            time.sleep(self.rng.uniform(0.3, 1))

    def fail(self, calls):
        tracer = self.machine.inject(calls, f"error=EIO:when={self.rng.randint(1, 3)}+{self.rng.randint(1, 5)}")
        time.sleep(self.rng.uniform(0.3, 1))
        tracer.terminate()
        tracer.communicate()

    def failed_writes(self):
        self.fail("pwrite64")

    def failed_syncs(self):
        self.fail("fsync,fdatasync")

    def bad_model(self):
        self.world.mischief += self.rng.sample(["stall", "rubbish", "echo"], 3)

    def second_server(self):
        second = self.machine.serve()
        until("a second server stays beside the first", lambda: second.poll() is not None)

    def twin_agent(self):
        programs = self.at_work(Program)
        return bool(programs) and self.rng.choice(programs).start_twin()

    def play(self, faults, done):
        self.machine.start()
        for fault in faults:
            for _ in range(20):
                self.fill()
                time.sleep(self.rng.uniform(0, 0.6))
                if getattr(self, fault)() is not False:
                    done[fault] += 1
                    break
            assert self.machine.server.poll() is None, f"the server died of {fault}"
        with suppress(TimeoutError):
            until("", lambda: not self.at_work() or not self.machine.syncs)
        for job in self.at_work():
            job.abandon()
        for job in self.jobs:
            self.found += [(n, f"{job.ref}: {what}") for n, what in checker.check_job(self.machine, self.world, job)]
            done["runs"] += 1
            done["runs that completed"] += any(
                "reason" not in event for event in checker.of(job.shown, "ended", "turn_ended")
            )
            done["acknowledged commands"] += len(set(map(tuple, job.results))) if isinstance(job, Box) else 0
        if not self.found:
            self.found += checker.check_corruption(self.machine, self.jobs[:8], self.rng)
            self.found += checker.check_unsynced_commit(self.machine)
            self.found += checker.check_server(self.machine, self.jobs)
            done["corrupt_chunk"] += 1


def play_round(options, seed, done):
    rng, world = random.Random(seed), World()
    faults = KILLS * options.each + KILLS[:1] * options.each + OTHERS
    rng.shuffle(faults)
    if options.without_syncs:
        faults = ["bad_model", *["kill_client"] * 6, "power_cut"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "seed").mkdir()
        (folder / "seed/data").write_bytes(rng.randbytes(200_000))
        (folder / "canary").write_text(checker.CANARY)
        with closing(Machine(options.ax, folder, world, syncs=not options.without_syncs)) as machine:
            round = Round(machine, world, rng)
            try:
                round.play(faults, done)
            except BaseException:
                round.found.append((5, f"the round broke off; the server said:\n{tail(folder)}"))
                raise
            finally:
                for job in round.jobs:
                    job.abandon()
                for guarantee, what in round.found:
                    print(f"seed {seed}: guarantee {guarantee} is broken: {what}", flush=True)
            if round.found:
                print(tail(folder))
    return not round.found


def tail(folder):
    return "\n".join((folder / "server.log").read_text().splitlines()[-20:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ax", type=os.path.abspath, help="the binary")
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    parser.add_argument("--kills", type=int, default=1000, help="rounds go on until there were this many")
    parser.add_argument("--each", type=int, default=8, help="kills of each kind in a round; the server gets double")
    parser.add_argument("--without-syncs", action="store_true", help="break guarantee 1, to see the checker fail")
    options, done, clean = parser.parse_args(), Counter(), True
    for seed in itertools.count(options.seed):
        clean &= play_round(options, seed, done)
        if sum(done[kill] for kill in KILLS) >= options.kills or options.without_syncs:
            break
    print(", ".join(f"{name}: {count}" for name, count in sorted(done.items())))
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
