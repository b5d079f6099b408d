"""An agent that reviews a GitHub pull request, and asks before it posts each comment."""

import argparse
import json
import os
import re
import urllib.request
from typing import Any

import ax

PROMPT = """Review this diff. Report only real defects, at most ten. Call no tool.
Answer with only a JSON list of objects with "path", "line" (a line of the new file that the diff shows) and "body".

"""


def github(path: str, body: dict[str, Any] | None = None, accept: str = "application/vnd.github+json") -> str:
    request = urllib.request.Request(
        f"{os.environ.get('GITHUB_API_URL', 'https://api.github.com')}/repos/{path}",
        json.dumps(body).encode() if body else None,
        {"Accept": accept, "Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return str(response.read().decode(errors="replace"))


def fetch(pull: str) -> dict[str, str]:
    commit = json.loads(github(pull))["head"]["sha"]
    return {"commit": commit, "diff": github(pull, accept="application/vnd.github.diff")}


def post(pull: str, comment: dict[str, Any]) -> str:
    return str(json.loads(github(f"{pull}/comments", comment))["html_url"])


def find(pull: str, comment: dict[str, Any]) -> str | None:
    latest = json.loads(github(f"{pull}/comments?sort=created&direction=desc&per_page=100"))
    same = (other for other in latest if (other["path"], other["body"]) == (comment["path"], comment["body"]))
    return next((other["html_url"] for other in same), None)


def findings(answer: str) -> list[dict[str, Any]]:
    """Models like to wrap their JSON in prose or a fence."""
    if not (listed := re.search(r"\[\s*(\{.*\}\s*)?\]", answer, re.DOTALL)):
        raise ValueError(f"the model gave no list of comments: {answer[:200]}")
    return [{"path": item["path"], "line": int(item["line"]), "body": item["body"]} for item in json.loads(listed[0])]


def review(ctx: ax.Context) -> str:
    if not (named := re.search(r"([\w-]+/[\w.-]+)(?:#|/pull/)(\d+)\b", ctx.input)):
        return "Name a pull request, as OWNER/REPO#NUMBER or by its URL."
    pull = f"{named[1]}/pulls/{named[2]}"
    change = ctx.step("fetch", fetch, pull, idempotent=True, retries=2)
    comments, posted = findings(ctx.call("__planner", PROMPT + change["diff"])), 0
    for comment in comments:
        place = f"{comment['path']}:{comment['line']}"
        if ctx.step("look", find, pull, comment, idempotent=True, retries=2):
            ctx.say(f"The comment at {place} is already there.")
            continue
        if not ctx.approve(f"Post on {named[1]}#{named[2]} at {place}?\n{comment['body']}"):
            continue
        comment["commit_id"] = change["commit"]
        try:
            url = ctx.step("post", post, pull, comment)
        except ax.StepFailed as failure:
            # After a crash or a lost answer, only GitHub knows whether the comment got there.
            if not (found := ctx.step("find", find, pull, comment, idempotent=True, retries=2)):
                ctx.say(f"The comment at {place} is not there: {failure}")
                continue
            url = found
        ctx.say(url)
        posted += 1
    return f"Posted {posted} of {len(comments)} comments."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=50051)
    port = parser.parse_args().port
    if not os.environ.get("GITHUB_TOKEN"):
        parser.error("set GITHUB_TOKEN to a token that may write pull requests")
    ax.serve(review, port=port)
