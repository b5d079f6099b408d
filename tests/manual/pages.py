"""Reads the project's Markdown.

In the README, the start page and the guides, a fenced block is one of these:

- `sh`: commands. All of a page's run in one shell, in order, and each must succeed.
- `text`: lines that the commands before it print, in this order, among others. `…` stands for any text.
- Any other language: a file, which its first line names in a comment. It is saved in the shell's current folder.

A block that cannot run in a test has the line `<!-- not run: REASON -->` before it.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.path.abspath(os.environ.get("AX", ROOT / "target/debug/ax"))
FENCE = re.compile(r"^(?:<!-- not run: (.+) -->\n)? *```(\w*)\n((?:.*\n)*?) *```$", re.MULTILINE)


@dataclass
class Block:
    place: str
    language: str
    text: str
    why_not_run: str | None


def blocks(page: str) -> list[Block]:
    text = (ROOT / page).read_text()
    found = ((text.count("\n", 0, fence.start()) + 1, fence) for fence in FENCE.finditer(text))
    return [Block(f"{page}:{line}", fence[2], fence[3], fence[1]) for line, fence in found]


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def links(page: Path) -> list[str]:
    """The targets of the page's links and images, without those that lead to other sites."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[[^]]+\]: +(\S+)", text, re.MULTILINE)
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page: Path) -> set[str]:
    """The ids that GitHub gives the page's headings."""
    found: set[str] = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        name = unique = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
        repeats = 0
        while unique in found:
            repeats += 1
            unique = f"{name}-{repeats}"
        found.add(unique)
    return found
