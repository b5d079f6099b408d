"""Answers a question from a folder of documents, with three agents that each run in a sandbox."""

import argparse
import hashlib
import json
import re
import sys
from pathlib import Path

import ax

AGENTS = Path(__file__).resolve().parent / "agents"


def agent(name: str, *arguments: str) -> list[str]:
    return ["python3", str(AGENTS / f"{name}.py"), *arguments]


def research(client: ax.Client, name: str, question: str, corpus: Path, model: str) -> str:
    job = hashlib.sha256(repr((name, question, str(corpus.resolve()), model)).encode()).hexdigest()

    # A step that has finished is answered from the log. One that was cut off runs again, and `key` or `batch` then
    # leads it to the Tasks that it had started.
    def search() -> dict[str, str]:
        result = client.run(agent("search", question), dir=corpus, mounts=[AGENTS], key=f"{job}/search")
        return dict(json.loads(result.check().stdout))

    def summarise(passages: dict[str, str]) -> dict[str, str]:
        commands = {source: agent("summarise", question, passage) for source, passage in passages.items()}
        results = dict(client.fan_out(commands, batch=name, mounts=[AGENTS], model=model))
        return {source: results[source].check().stdout.strip() for source in passages}

    def write(summaries: dict[str, str]) -> str:
        command = agent("write", question, json.dumps(summaries, ensure_ascii=False))
        result = client.run(command, mounts=[AGENTS], model=model, key=f"{job}/write").check()
        return client.task(result.status.name).read("report.md").decode()

    with client.durable(name, key=job) as ctx:
        if ctx.step("job", lambda: job, idempotent=True) != job:
            sys.exit(f"Error: {name} is still at work on another question, corpus or model; pass another --name")
        passages = ctx.step("search", search, idempotent=True)
        if not passages:
            return "Nothing in the corpus bears on the question.\n"
        print(f"Reading {', '.join(passages)}", file=sys.stderr)
        summaries = ctx.step("summarise", summarise, passages, idempotent=True)
        return ctx.step("write", write, summaries, idempotent=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--corpus", type=Path, required=True, help="a folder of .md, .rst and .txt files")
    parser.add_argument("--model", default="openai/gpt-6.2-sol", help="openai/NAME, or a Model of that provider")
    parser.add_argument("--name", default="research", help="run again with the same name to go on after a crash")
    arguments = parser.parse_args()
    if not arguments.corpus.is_dir():
        parser.error(f"--corpus {arguments.corpus} is not a folder")
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", arguments.name):
        parser.error("--name becomes a label, so it takes up to 63 lower-case letters, digits and dashes")
    try:
        with ax.Client() as client:
            print(research(client, arguments.name, arguments.question, arguments.corpus, arguments.model), end="")
    except ax.StepFailed as failure:
        sys.exit(f"Error: {failure}\nThat is in the log of {arguments.name}. To try again, pass another --name.")
    except ax.Error as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Run this again to go on.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
