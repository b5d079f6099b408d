"""The faults. Each runs in a thread of its own, so that they overlap, and only one at a time has each target."""

import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from .servers import LEASE, KeyFile, Server
from .stores import Postgres


class Fault(NamedTuple):
    name: str
    weight: float
    target: object
    inflict: Callable[[], bool]
    """Returns False where it found nothing to hit."""


def choices(postgres: Postgres, key: KeyFile, server: Server, rng: random.Random) -> list[Fault]:
    """The faults that outlast a lease are the rarest, since no work is done while they last."""
    short, long = rng.uniform(0.02, 0.5), rng.uniform(0.7, 1.4) * LEASE
    database, bucket, peers = server.to_database, server.to_bucket, server.from_peers

    def restart(cleanly: bool, downtime: float = 0) -> bool:
        postgres.stop(cleanly)
        time.sleep(downtime)
        postgres.start()
        return True

    return [
        Fault("kill", 20, server, lambda: server.end(signal.SIGKILL)),
        Fault("kill_for_a_lease", 2, server, lambda: server.end(signal.SIGKILL, long)),
        Fault("drain", 20, server, lambda: server.end(signal.SIGTERM)),
        Fault("pause", 10, server, lambda: server.pause(short)),
        Fault("pause_for_a_lease", 2, server, lambda: server.pause(long)),
        Fault("key_file_changes", 4, key, key.rotate),
        Fault("postgres_restarts", 3, postgres, lambda: restart(cleanly=True)),
        Fault("postgres_crashes", 3, postgres, lambda: restart(cleanly=False)),
        Fault("postgres_down_for_a_lease", 0.5, postgres, lambda: restart(cleanly=False, downtime=long)),
        Fault("database_stalls", 20, database, lambda: database.stall(short)),
        Fault("database_stalls_for_a_lease", 2, database, lambda: database.stall(long)),
        Fault("database_refuses", 20, database, lambda: database.refuse(short / 2)),
        Fault("database_refuses_for_a_lease", 2, database, lambda: database.refuse(long)),
        Fault("database_answer_lost", 70, database, database.lose_answer),
        Fault("bucket_stalls", 20, bucket, lambda: bucket.stall(short)),
        Fault("bucket_stalls_for_a_lease", 2, bucket, lambda: bucket.stall(long)),
        Fault("bucket_refuses", 20, bucket, lambda: bucket.refuse(short)),
        Fault("bucket_answer_lost", 30, bucket, bucket.lose_answer),
        Fault("peers_refused", 15, peers, lambda: peers.refuse(short)),
        Fault("peer_answer_lost", 25, peers, peers.lose_answer),
    ]


class Storm:
    def __init__(self, postgres: Postgres, key: KeyFile, servers: list[Server], rng: random.Random) -> None:
        self.postgres, self.key, self.servers, self.rng = postgres, key, servers, rng
        self.under_way: dict[object, threading.Thread] = {}
        self.hits: list[str] = []
        self.errors: list[str] = []

    def _inflict(self, fault: Fault) -> None:
        try:
            if fault.inflict():
                self.hits.append(fault.name)
        except (TimeoutError, AssertionError) as error:
            self.errors.append(f"{fault.name}: {error}")

    def blow(self, count: int, rate: float) -> Counter[str]:
        """Returns once `count` more faults have hit, and all of them are over."""
        self.hits = []
        while len(self.hits) < count and not self.errors:
            time.sleep(self.rng.expovariate(rate))
            # The first server runs nothing, and gets half a worker's share.
            (server,) = self.rng.choices(self.servers, [1, 2, 2])
            faults = choices(self.postgres, self.key, server, self.rng)
            (fault,) = self.rng.choices(faults, [fault.weight for fault in faults])
            if not (fault.target in self.under_way and self.under_way[fault.target].is_alive()):
                self.under_way[fault.target] = threading.Thread(target=self._inflict, args=[fault], daemon=True)
                self.under_way[fault.target].start()
        for thread in self.under_way.values():
            thread.join()
        return Counter(self.hits)
