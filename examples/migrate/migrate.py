"""Runs a command once for each matching file of a repository, each in a Task, and collects one patch for each."""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import ax


def git(repository: Path, *words: str) -> str:
    ran = subprocess.run(["git", "-C", repository, *words], capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"Error: {ran.stderr.strip()}")
    return ran.stdout


def tracked(repository: Path, pattern: str) -> list[str]:
    # git would take the patches' paths from the top, and skip them without a word.
    if folder := git(repository, "rev-parse", "--show-prefix").strip():
        sys.exit(f"Error: name the top of the repository, and the folder in the pattern: '{folder}{pattern}'")
    return [path for path in git(repository, "ls-files", "-z", "--", pattern).split("\0") if path]


def patch_name(path: str) -> str:
    """Never starts with a dot, which `*.patch` would miss."""
    return re.sub(r"^\.", "%2E", quote(path, safe="")) + ".patch"


def migrate(client: ax.Client, arguments: argparse.Namespace, paths: list[str]) -> int:
    """Returns how many Tasks failed."""
    # `./` keeps a file's name from being read as a flag.
    commands = {path: [word.replace("{}", f"./{path}") for word in arguments.command] for path in paths}
    results = client.fan_out(
        commands,
        batch=arguments.batch,
        dir=arguments.repository,
        image=arguments.image,
        model=arguments.model,
        allow=arguments.allow,
        timeout=arguments.timeout,
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    failures = 0
    for path, result in results:
        file = arguments.out / patch_name(path)
        file.unlink(missing_ok=True)
        if not result.ok:
            failures += 1
            print(f"failed     {path}: see `ax logs {result.status.name}`")
        elif patch := client.task(result.status.name).diff():
            file.write_bytes(patch)
            print(f"patched    {path}")
        else:
            print(f"unchanged  {path}")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("pattern", help="which tracked files to migrate, such as '*.py'")
    parser.add_argument("command", nargs="+", help="after `--`; {} stands for the file")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the patches, outside the repository")
    parser.add_argument("--batch", default="migrate", help="the Tasks' label; a run reuses those of the same batch")
    parser.add_argument("--image", default="")
    parser.add_argument("--model", default="", help="for a command that is an agent")
    parser.add_argument("--allow", action="append", default=[], metavar="HOST[:PORT]")
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="for each Task")
    arguments = parser.parse_args()
    if arguments.out.resolve().is_relative_to(arguments.repository.resolve()):
        parser.error("--out is within the repository, so patches would be copied into the next run's Tasks")
    if not (paths := tracked(arguments.repository, arguments.pattern)):
        sys.exit(f"Error: git tracks no file in {arguments.repository} that matches {arguments.pattern}")
    if others := {file.name for file in arguments.out.glob("*.patch")} - set(map(patch_name, paths)):
        sys.exit(f"Error: {arguments.out} holds patches of another migration, such as {min(others)}")
    try:
        with ax.Client() as client:
            sys.exit(1 if migrate(client, arguments, paths) else 0)
    except ax.Error as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("The Tasks go on. Run this again to collect their patches.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
