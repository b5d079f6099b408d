"""The options and the scores of `Client.batch`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypedDict, TypeVar

from .errors import Invalid
from .options import Command, Copies, Duration, Path, TaskOptions, check, consent_flags, copy_flags, span, words

Cases = Path | Iterable[str] | Iterable[Mapping[str, Any]]
"""A file as `--each` takes it, or lines of text, or records."""
Parsed = TypeVar("Parsed", "Attempt", "Totals")


class VerifyOptions(TypedDict, total=False):
    """As the flags of `ax verify` that have the same names."""

    verify_copy: Copies
    verify_timeout: Duration
    parallel: int


class BatchOptions(TaskOptions, VerifyOptions, total=False):
    """As the flags of `ax run --each` that have the same names. In a text, `{{field}}` is a case's field."""

    id: str
    show: list[str]
    attempts: int
    verify: str
    repo: Path
    commit: str


@dataclass(frozen=True)
class Attempt:
    """A row of `ax results`. `task` is None until the attempt has started, and `score` until it is graded."""

    index: int
    attempt: int
    id: str | None
    task: str | None
    verifier: str | None
    phase: str
    reason: str | None
    message: str
    exit_code: int | None
    score: float | None
    error: str | None
    seconds: float | None
    prompt_tokens: int
    completion_tokens: int
    model_calls: int
    cost_usd: float | None


@dataclass(frozen=True)
class Totals:
    """The totals of `ax results`."""

    cases: int
    attempts: int
    completed: int
    failed: int
    unfinished: int
    scored: int
    errors: int
    mean: float | None
    standard_error: float | None
    pass_at: dict[int, float]
    failures: dict[str, int]
    seconds: float
    prompt_tokens: int
    completion_tokens: int
    model_calls: int
    cost_usd: float | None


@dataclass(frozen=True)
class Scores:
    items: list[Attempt]
    summary: Totals


def parsed(kind: type[Parsed], text: str) -> Parsed:
    values = {re.sub("([A-Z]+)", r"_\1", key).lower(): value for key, value in json.loads(text).items()}
    values["pass_at"] = {int(k): chance for k, chance in values.get("pass_at", {}).items()}
    return kind(*(values.get(field.name) for field in fields(kind)))  # type: ignore[arg-type]


def _absolute(path: Path) -> str:
    """The binary runs in the folder where the client was made, which may not be the current one."""
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def _duration(duration: Duration | str) -> str:
    return duration if isinstance(duration, str) else span(duration)


def cases_file(cases: Cases, folder: str) -> str:
    """The path of the cases. Those that are no file yet are written into `folder`, one at a time."""
    if isinstance(cases, str | os.PathLike):
        return _absolute(cases)
    path, kinds = os.path.join(folder, "cases"), set()
    with open(path, "w", encoding="utf-8") as file:
        for case in cases:
            kinds.add(isinstance(case, str))
            if len(kinds) > 1 or (isinstance(case, str) and (not case.strip() or re.search("[\r\n]", case))):
                raise Invalid(f"{case!r:.80} is no case: give records, or else texts of one line that is not blank")
            file.write(f"{case if isinstance(case, str) else json.dumps(dict(case))}\n")
    named = path + (".jsonl" if False in kinds else ".txt")
    os.rename(path, named)
    return named


def verify_flags(command: str | None, options: Mapping[str, Any]) -> list[str]:
    timeout = options.get("verify_timeout")
    if isinstance(options.get("verify_copy"), str | os.PathLike):
        raise TypeError("verify_copy takes a list or a dict")
    values = {"verify": command, "verify-timeout": timeout and span(timeout), "parallel": options.get("parallel")}
    copies = [flag.replace("--copy=", "--verify-copy=", 1) for flag in copy_flags(options.get("verify_copy", ()))]
    return [*(f"--{name}={value}" for name, value in values.items() if value is not None), *copies]


def batch_flags(command: Command, name: str, options: Mapping[str, Any]) -> list[str]:
    """The arguments of `ax run` but for `--each`."""
    check(options, BatchOptions)
    if not isinstance(options.get("dir") or "", str | os.PathLike):
        raise TypeError("the dir of a batch is a path")
    plain = ["id", "attempts", "commit", "snapshot", "image", "user", "runtime", "gateway", "model", "recovery"]
    plain += ["cpu", "memory", "pids", "disk"]
    repo, workspace = os.fspath(options.get("repo", "")), options.get("workspace") or ()
    values: dict[str, object] = {
        **{key: options.get(key) for key in plain},
        "keep-history": options.get("keep_history"),
        "name": name or None,
        "dir": options.get("dir") and _absolute(options["dir"]),
        "repo": (repo if re.match(r"[^/]*:|\{\{", repo) else _absolute(repo)) if repo else None,
        "timeout": _duration(options["timeout"]) if "timeout" in options else None,
        "spec-json": json.dumps(options["spec"]) if options.get("spec") else None,
    }
    pairs = {"env": options.get("env", {}), "budget": options.get("budget", {}), "label": options.get("labels", {})}
    lists = {
        **{flag: [f"{key}={value}" for key, value in given.items()] for flag, given in pairs.items()},
        **{
            key: [options[key]] if isinstance(options.get(key), str) else options.get(key, ())
            for key in ("show", "allow")
        },
        "workspace": [workspace] if isinstance(workspace, str) else workspace,
        "mount": [_absolute(path) for path in options.get("mounts", ())],
    }
    return [
        *(f"--{flag}={value}" for flag, value in values.items() if value is not None),
        *(f"--{flag}={value}" for flag, given in lists.items() for value in given),
        *verify_flags(options.get("verify"), options),
        *copy_flags(options.get("copy", ())),
        *consent_flags(options),
        *["--debug"] * bool(options.get("debug")),
        "--",
        *words(command),
    ]
