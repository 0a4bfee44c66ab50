"""Truncating long texts as their tokenizer does, in little memory. Saved folders carry a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

MAX_CHARACTERS = 1_000_000  # in one text; the tokenizer reads all of it before it truncates


def encode_truncated(texts: Sequence[str], whole: Tokenizer, truncating: Tokenizer) -> Encoding:
    """Let the tokenizer truncate a text or a pair, after shortening each to a few times the limit.

    Given two long texts whole, it would also pair up all the pieces that it cuts off, which takes
    gigabytes. Versions differ in which text keeps an odd token, so the tokenizer must still choose
    that, and the longer text must stay the longer.

    Args:
        texts: One text, or two.
        whole: The tokenizer, with no truncation.
        truncating: The same tokenizer, with it.
    """
    settings = truncating.truncation or {}
    limit = settings["max_length"]
    sides = [whole.encode(text, add_special_tokens=False) for text in texts]
    longer = 0 if len(sides[0]) > len(sides[-1]) else len(sides) - 1
    shortened = []
    for place, (text, side) in enumerate(zip(texts, sides, strict=True)):
        keep = 4 * limit if place == longer else 2 * limit
        if len(side) <= keep + limit:
            shortened.append(text)
        elif settings["direction"] == "left":
            start, _ = side.offsets[-keep]
            shortened.append(text[start:])
        else:
            _, end = side.offsets[keep]
            shortened.append(text[:end])
    return truncating.encode(shortened[0], pair=shortened[1] if len(texts) == 2 else None)
