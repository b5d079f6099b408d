"""Prints, as JSON, the paragraphs that best match a question in each of the best documents. It has no network."""

import json
import math
import re
import sys
from pathlib import Path

SOURCES, PARAGRAPHS, CHARACTERS = 5, 6, 8000


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{3,}", text.casefold()))


def main(question: str) -> None:
    paths = sorted(path for path in Path().rglob("*") if path.suffix in (".md", ".rst", ".txt") and path.is_file())
    documents = {str(path): re.split(r"\n\s*\n", path.read_text("utf-8-sig", "replace")) for path in paths}
    asked = words(question)
    matches = {paragraph: words(paragraph) & asked for document in documents.values() for paragraph in document}
    rarity = {
        word: math.log(1 + len(matches) / sum(word in found for found in matches.values()))
        for word in set().union(*matches.values())
    }

    def score(paragraph: str) -> float:
        return sum(rarity[word] for word in matches[paragraph])

    best = {name: sorted(filter(score, text), key=score, reverse=True)[:PARAGRAPHS] for name, text in documents.items()}
    ranked = sorted((name for name in best if best[name]), key=lambda name: -score(best[name][0]))
    print(json.dumps({name: "\n\n".join(best[name]).replace("\0", "")[:CHARACTERS] for name in ranked[:SOURCES]}))


if __name__ == "__main__":
    main(sys.argv[1])
