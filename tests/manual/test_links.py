"""Every reference to a page of the project leads somewhere."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pages import ROOT, anchors, links

GENERATED = {".git", ".cache", ".mypy_cache", ".ruff_cache", "__pycache__", "node_modules", "target", "dist"}
# Paths in the sandboxes and folders of tests, which are no pages of ours.
EXAMPLES = {"docs/AGENTS.md", "docs/x.md"}


def files() -> Iterator[Path]:
    for folder, folders, names in os.walk(ROOT):
        folders[:] = set(folders) - GENERATED
        yield from (Path(folder, name) for name in set(names) - GENERATED)


def resolves(folder: Path, target: str, page: Path | None = None) -> bool:
    path, _, anchor = target.partition("#")
    file = folder / path if path or not page else page
    return file.exists() and (not anchor or file.suffix != ".md" or anchor in anchors(file))


def test_every_relative_link_leads_to_a_file_and_a_heading() -> None:
    found = [(page, target) for page in files() if page.suffix == ".md" for target in links(page)]
    assert len(found) > 100
    broken = [f"{page.relative_to(ROOT)}: {link}" for page, link in found if not resolves(page.parent, link, page)]
    assert not broken, "\n".join(broken)


def test_every_page_that_the_source_names_exists() -> None:
    named = re.compile(r"(?<![\w/-])(?:\.\./)*(docs/[\w/-]+\.md(?:#[\w-]+)?)")
    found = [(file, path) for file in files() for path in named.findall(file.read_text(errors="replace"))]
    assert len(found) > 10
    broken = [
        f"{file.relative_to(ROOT)}: {path}" for file, path in found if path not in EXAMPLES and not resolves(ROOT, path)
    ]
    assert not broken, "\n".join(broken)


def test_the_index_lists_every_page_of_the_manual() -> None:
    index = ROOT / "docs/README.md"
    listed = {index.parent / link.partition("#")[0] for link in links(index)}
    assert set(index.parent.rglob("*.md")) - listed == {index}
