"""Searches for the patches that make a package's tests pass, in forks of one Sandbox that is set up once."""

import argparse
import asyncio
import re
import sys
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path

import ax

# The line that `pytest -v` or `unittest -v` prints for a test that passed.
PASSED = re.compile(r"::.* PASSED\b|\.\.\. ok$", re.MULTILINE)


@dataclass(frozen=True)
class Node:
    """A state of the search. Its files are those of `box` at `seq`, whatever that Sandbox has done since."""

    box: ax.AsyncSandbox
    seq: int
    patches: tuple[str, ...]
    reward: int
    solved: bool


async def run(box: ax.AsyncSandbox, script: str, start: int, timeout: float) -> ax.CommandResult:
    """Runs a script on the files at `start`. If a crash cuts it off, it undoes what the script did and starts over."""
    while True:
        try:
            return await box.exec(script, timeout=timeout)
        except ax.Interrupted:
            await box.rewind(start)


class Search:
    def __init__(self, arguments: argparse.Namespace, candidates: dict[str, bytes]) -> None:
        self.arguments, self.candidates = arguments, candidates
        self.tried: set[frozenset[str]] = set()

    async def score(self, box: ax.AsyncSandbox, seq: int, patches: tuple[str, ...]) -> Node:
        """The reward is the number of tests that pass. The node's `seq` is from before the tests left any files."""
        tests = await run(box, self.arguments.test, seq, self.arguments.timeout)
        return Node(box, seq, patches, len(PASSED.findall(tests.stdout + tests.stderr)), tests.ok)

    async def work(self, fork: ax.AsyncSandbox, parent: Node, names: list[str]) -> list[Node]:
        """Tries patches one after another in one fork, and returns the nodes that are better than their parent."""
        better = []
        for name in names:
            patches = (*parent.patches, name)
            written = await fork.write("/tmp/try.patch", self.candidates[name])
            applied = await run(fork, "git apply /tmp/try.patch", written, self.arguments.timeout)
            if not applied.ok:
                outcome = "does not apply"
            elif (node := await self.score(fork, applied.seq, patches)).reward > parent.reward:
                outcome = f"{node.reward} passed"
                better.append(node)
            else:
                outcome = f"{node.reward} passed, rewound"
            print(f"{' + '.join(patches)}: {outcome}", flush=True)
            # A good node loses nothing by this, because the log keeps its files.
            await fork.rewind(parent.seq)
        return better

    async def expand(self, parent: Node) -> list[Node]:
        """Tries each candidate on top of a node. A policy that asks a model would make its patches here."""
        sets = {name: frozenset([*parent.patches, name]) for name in self.candidates if name not in parent.patches}
        names = [name for name, patches in sets.items() if patches not in self.tried]
        self.tried.update(sets.values())
        if not names:
            return []
        forks = await parent.box.fork(parent.seq, count=min(self.arguments.forks, len(names)))
        shares = (self.work(fork, parent, names[index :: len(forks)]) for index, fork in enumerate(forks))
        return [node for share in await asyncio.gather(*shares) for node in share]

    async def best_from(self, root: Node) -> Node:
        best, beam = root, [root]
        while beam and not best.solved:
            children = [node for nodes in await asyncio.gather(*map(self.expand, beam)) for node in nodes]
            beam = sorted(children, key=lambda node: (not node.solved, -node.reward, node.patches))[
                : self.arguments.beam
            ]
            best = max([best, *beam], key=lambda node: (node.solved, node.reward))
        return best


async def search(client: ax.AsyncClient, arguments: argparse.Namespace, candidates: dict[str, bytes], id: str) -> bool:
    """Returns whether all tests pass with the best patch."""
    box = await client.sandbox(
        dir=arguments.package, image=arguments.image, allow=arguments.allow, labels={"rollouts": id}
    )
    setup = (await run(box, arguments.setup, (await box.status()).last_seq, arguments.timeout)).check()
    tree = Search(arguments, candidates)
    root = await tree.score(box, setup.seq, ())
    print(f"At the start: {root.reward} passed", flush=True)
    best = await tree.best_from(root)
    if best is root:
        print("The tests pass already." if root.solved else "No patch makes more tests pass.")
        return root.solved
    before, after = await box.fork(root.seq), await best.box.fork(best.seq)
    arguments.out.write_bytes(await before.diff(after))
    passing = f"all {best.reward}" if best.solved else best.reward
    print(f"Best: {' + '.join(best.patches)}, with {passing} tests passing. See {arguments.out}.")
    return best.solved


async def search_and_clean_up(arguments: argparse.Namespace, candidates: dict[str, bytes]) -> bool:
    id = uuid.uuid4().hex[:12]
    async with ax.AsyncClient() as client:
        try:
            return await search(client, arguments, candidates, id)
        finally:
            # Forks have their source's labels.
            for status in await client.sandboxes(f"rollouts={id}"):
                await (await client.get_sandbox(status.name)).delete()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the package's folder, which is never written")
    parser.add_argument("candidates", type=Path, help="a folder of *.patch files")
    parser.add_argument("--setup", default="pip install -e . pytest", metavar="SCRIPT")
    parser.add_argument("--test", default="python3 -m pytest -v", metavar="SCRIPT", help="pytest or unittest, with -v")
    parser.add_argument("--out", type=Path, default=Path("best.patch"))
    parser.add_argument("--forks", type=int, default=2, help="for each node that is expanded")
    parser.add_argument("--beam", type=int, default=2, help="how many nodes of each depth are expanded")
    parser.add_argument("--image", default="")
    parser.add_argument("--allow", action="append", default=[], metavar="HOST[:PORT]")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for each command")
    arguments = parser.parse_args()
    if not (candidates := {file.stem: file.read_bytes() for file in sorted(arguments.candidates.glob("*.patch"))}):
        parser.error(f"{arguments.candidates} has no *.patch file")
    if min(arguments.forks, arguments.beam) < 1:
        parser.error("--forks and --beam are 1 or more")
    # The search keeps nothing in processes, so it does not mind losing them.
    warnings.simplefilter("ignore", ax.ProcessesLost)
    try:
        sys.exit(0 if asyncio.run(search_and_clean_up(arguments, candidates)) else 1)
    except ax.Error as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
