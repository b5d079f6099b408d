"""Records durable steps of 1 KiB with one library, and prints steps a second.

Usage: record.py LIBRARY RUNS STEPS [DSN]. Start-up and a first short run are not timed.
"""

import asyncio
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

PEERS = Path(__file__).parents[2] / ".cache/peers"
library, runs, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
# Makes that many runs of that many steps, all at once.
Work = Callable[[int, int], object]


def payload() -> str:
    return os.urandom(512).hex()


def on_threads(run: Callable[[int], object]) -> Work:
    pool = ThreadPoolExecutor(runs)
    return lambda count, length: list(pool.map(run, [length] * count))


@contextmanager
def floor() -> Iterator[Work]:
    """One append and one sync for the next step of every run, which no log can beat by much."""
    file = os.open("floor", os.O_CREAT | os.O_WRONLY)

    def work(count: int, length: int) -> None:
        for _ in range(length):
            os.write(file, payload().encode() * count)
            os.fdatasync(file)

    yield work


@contextmanager
def ax_sync() -> Iterator[Work]:
    import ax

    def run(length: int) -> None:
        with client.durable("") as context:
            for _ in range(length):
                context.step("step", payload, idempotent=True)

    with ax.Client() as client:
        yield on_threads(run)


@contextmanager
def ax_async() -> Iterator[Work]:
    import ax

    async def run(length: int) -> None:
        async with client.durable("") as context:
            for _ in range(length):
                await context.step("step", payload, idempotent=True)

    async def work(count: int, length: int) -> None:
        await asyncio.gather(*(run(length) for _ in range(count)))

    with asyncio.Runner() as runner:
        client = ax.AsyncClient()
        yield lambda count, length: runner.run(work(count, length))
        runner.run(client.close())


@contextmanager
def dbos() -> Iterator[Work]:
    from dbos import DBOS

    with closing(sqlite3.connect("dbos.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")
    url = sys.argv[4] if len(sys.argv) > 4 else "sqlite:///dbos.db"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "max_executor_threads": runs + 8})
    step = DBOS.step()(payload)

    def run(length: int) -> None:
        for _ in range(length):
            step()

    workflow = DBOS.workflow()(run)
    DBOS.launch()
    yield lambda count, length: [
        run.get_result() for run in [DBOS.start_workflow(workflow, length) for _ in range(count)]
    ]
    DBOS.destroy()


class State(TypedDict):
    left: int
    payload: str


@contextmanager
def langgraph() -> Iterator[Work]:
    os.environ["LANGSMITH_TRACING"] = "false"
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    graph: Any = StateGraph(State)
    graph.add_node("step", lambda state: {"left": state["left"] - 1, "payload": payload()})
    graph.add_edge(START, "step").add_conditional_edges("step", lambda state: "step" if state["left"] else END)
    compiled = graph.compile(checkpointer=SqliteSaver(sqlite3.connect("graph.db", check_same_thread=False)))

    def run(length: int) -> None:
        config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": length + 10}
        compiled.invoke({"left": length, "payload": ""}, config, durability="sync")

    yield on_threads(run)


@contextmanager
def restate() -> Iterator[Work]:
    """Its server asks GitHub for its latest release at every start, so its network has only loopback."""
    if "RESTATE_BIND_IP" not in os.environ:
        raise RuntimeError("run this through steps.py, which makes the network namespace")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(port: int, path: str, body: object) -> Any:
        url, headers = f"http://127.0.0.1:{port}{path}", {"content-type": "application/json"}
        for _ in range(600):
            with (
                suppress(OSError),
                opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply,
            ):
                return json.load(reply)
            time.sleep(0.1)
        raise TimeoutError("Restate does not answer")

    def run(length: int) -> None:
        if post(8080, "/bench/run", length) != length:
            raise RuntimeError("Restate replayed a step")

    Path("node_modules").symlink_to(PEERS / "node_modules")
    shutil.copy(Path(__file__).with_name("restate.mjs"), ".")
    [server] = PEERS.glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    with ExitStack() as stack:
        for argv in ([str(server)], [str(PEERS / "node/bin/node"), "restate.mjs"]):
            process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(stack.enter_context(process).kill)
        post(9070, "/deployments", {"uri": "http://127.0.0.1:9080"})
        # This wakes all of its partitions.
        on_threads(run)(128, 1)
        yield on_threads(run)


if __name__ == "__main__":
    libraries = {one.__name__: one for one in (floor, ax_sync, ax_async, dbos, langgraph, restate)}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with libraries[library]() as work:
            work(1, 5)
            start = time.perf_counter()
            work(runs, steps)
            print(runs * steps / (time.perf_counter() - start))
