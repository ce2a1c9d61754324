"""The text of the example: the Python language reference, which every Python carries for `help()`."""

import zlib
from pydoc_data.topics import topics


def reference(held_out: bool = False) -> list[dict[str, str]]:
    """A row for each paragraph of prose. About one in ten is held out."""
    blocks = [block for topic in topics.values() for block in topic.split("\n\n")]
    # Code and tables are indented or ruled. Topics quote each other, so a set keeps held-out text out of training.
    prose = {" ".join(block.split()) for block in blocks if block[:1].isalpha() and block.endswith(".")}
    return [{"text": text} for text in sorted(prose) if (zlib.crc32(text.encode()) % 10 == 0) == held_out]


def continuations(held_out: bool = False) -> list[dict[str, str]]:
    """The first eight words of a paragraph, and the sixteen that follow."""
    long = [words for row in reference(held_out) if len(words := row["text"].split()) >= 24]
    return [{"prompt": " ".join(words[:8]), "completion": " " + " ".join(words[8:24])} for words in long]


def preferences(held_out: bool = False) -> list[dict[str, str]]:
    """The real continuation is preferred to one that goes round in a loop, as a small model's often does."""
    return [
        {
            "prompt": row["prompt"],
            "chosen": row["completion"],
            "rejected": " ".join(row["completion"].split(" ")[:5]) * 4,
        }
        for row in continuations(held_out)
    ]


def repeated_words(row: dict[str, str]) -> float:
    """The share of a completion's words that it has used before."""
    words = row["completion"].split()
    return 1 - len(set(words)) / len(words) if words else 0.0
