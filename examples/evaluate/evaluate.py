"""Forks one conversation for each of two models, lets both go on, and compares what they did."""

import argparse
import asyncio
import sys
import time
from dataclasses import dataclass

import ax


@dataclass
class Trial:
    fork: ax.AsyncConversation
    outcome: str
    tokens: int
    seconds: float


async def trial(client: ax.AsyncClient, model: str, arguments: argparse.Namespace) -> Trial:
    fork = await client.conversation(arguments.conversation).fork(arguments.at, model=model)
    try:
        return await judge(client, fork, arguments)
    except asyncio.CancelledError:
        # The server would go on with the turn, and spend tokens that nobody counts.
        await fork.cancel()
        print(f"Stopped conversation/{fork.name}", file=sys.stderr)
        raise


async def judge(client: ax.AsyncClient, fork: ax.AsyncConversation, arguments: argparse.Namespace) -> Trial:
    started = time.monotonic()
    if arguments.input:
        await fork.send(arguments.input, approve_all=True)
    elif (await fork.resume()).phase == "Completed":
        await fork.delete()
        raise ax.Invalid("no turn is open at that event; give --input, or an --at within a turn")
    while (reply := await fork.wait()).approval:
        await fork.approve(reply.approval)
    seconds, outcome = time.monotonic() - started, reply.status.reason or reply.status.phase
    if reply.ok and arguments.check:
        # In a Task of its own, so that the check leaves no trace in the fork's files.
        check = await client.run(arguments.check, dir=await fork.snapshot(), spec=reply.status.document["spec"])
        outcome = "Passed" if check.ok else f"Failed the check (task/{check.status.name})"
    return Trial(fork, outcome, reply.status.usage.tokens, seconds)


async def evaluate(arguments: argparse.Namespace) -> None:
    async with ax.AsyncClient() as client:
        source = await client.conversation(arguments.conversation).status()
        if arguments.check and source.document["spec"].get("workspaces"):
            raise ax.Invalid("--check copies /workspace, so it needs a conversation that binds no Workspace")
        arguments.at = arguments.at or source.last_seq
        # The group lets each trial cancel its fork before the client closes.
        async with asyncio.TaskGroup() as group:
            trials = [group.create_task(trial(client, model, arguments)) for model in arguments.models]
        first, second = (task.result() for task in trials)
        print("| Model | Outcome | Tokens | Seconds | Conversation |\n|---|---|---|---|---|")
        for model, result in zip(arguments.models, (first, second), strict=True):
            print(f"| {model} | {result.outcome} | {result.tokens} | {result.seconds:.1f} | {result.fork.name} |")
        patch = (await first.fork.diff(second.fork)).decode(errors="replace")
        print(f"\nFrom the first's files to the second's:\n\n{patch}" if patch else "\nTheir files are the same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversation")
    parser.add_argument("models", nargs=2, metavar="MODEL", help="PROVIDER/NAME, or a Model with its own parameters")
    parser.add_argument("--at", type=int, default=0, metavar="SEQ", help="the event to fork at [default: the latest]")
    parser.add_argument("--input", help="a new turn for both [default: finish the turn that is open there]")
    parser.add_argument("--check", metavar="SCRIPT", help="run on each fork's files; exit code 0 is a pass")
    try:
        asyncio.run(evaluate(parser.parse_args()))
    except* ax.Error as errors:
        sys.exit(f"Error: {errors.exceptions[0]}")
    except* KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
