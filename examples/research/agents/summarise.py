"""Prints what one passage says about a question."""

import sys

from chat import chat

if __name__ == "__main__":
    question, passage = sys.argv[1:]
    print(chat(f"Summarise, in at most 150 words, what the passage says about this question: {question}", passage))
