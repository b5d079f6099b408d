"""Writes report.md from the summaries of the sources."""

import json
import sys
from pathlib import Path

from chat import chat

if __name__ == "__main__":
    question, summaries = sys.argv[1], json.loads(sys.argv[2])
    notes = "\n\n".join(f"[{number}] {summary}" for number, summary in enumerate(summaries.values(), 1))
    answer = chat(f"Write a short report from these notes alone, citing them as [1], [2]. Question: {question}", notes)
    sources = "".join(f"{number}. {source}\n" for number, source in enumerate(summaries, 1))
    Path("report.md").write_text(f"# {question}\n\n{answer}\n\n## Sources\n\n{sources}", "utf-8")
