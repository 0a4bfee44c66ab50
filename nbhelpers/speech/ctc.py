"""From a CTC model's scores to tokens, and from words to a word error rate."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from trtkit.errors import BadInput, Unavailable, WrongAnswer
from trtkit.machine import install_command

SPLIT_APOSTROPHE = re.compile(
    r"""
      (?<=\w)        [ ]?'[ ] (?=(?:s|t|d|m|ll|re|ve|er)\b)   # it's, don't, we'll, ne'er
    | (?<=\b[dloy])  [ ]?'[ ] (?=\w)                          # o'clock, d'Arcy
    | (?<=\bma)      [ ]?'[ ] (?=am\b)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def greedy_decode(scores: torch.Tensor, lengths: torch.Tensor, blank: int) -> list[list[int]]:
    """Take each frame's best token up to each length, merge repeats, then drop blanks."""
    top, best = scores.max(dim=-1)
    decoded = []
    for peaks, tokens, length in zip(top.cpu(), best.cpu(), lengths.tolist(), strict=True):
        if not peaks[:length].isfinite().all():
            raise WrongAnswer("The model's scores hold NaN or infinity; FP16 may have overflowed.")
        decoded.append([t for t in tokens[:length].unique_consecutive().tolist() if t != blank])
    return decoded


def join_apostrophes(text: str) -> str:
    """Join an English word that WordPiece has split at its apostrophe, such as "don' t".

    The apostrophe that ends a word, as in "the boys' hats", keeps its space.
    """
    return SPLIT_APOSTROPHE.sub("'", text)


def normalize(text: str) -> str:
    """Lower the case and drop punctuation, keeping apostrophes inside words."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    text = join_apostrophes(text)
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return " ".join(word.strip("'") for word in "".join(kept).split() if word.strip("'"))


@dataclass(frozen=True, repr=False)
class WordErrors:
    errors: int
    words: int

    @property
    def percent(self) -> float:
        return 100 * self.errors / self.words

    def __repr__(self) -> str:
        return f"WER {self.percent:.1f}% ({self.errors} errors in {self.words} words)"


def word_error_rate(references: Sequence[str | None], heard: Sequence[str]) -> WordErrors:
    """Count the words of `references` that `heard` changes or drops, and those that it adds.

    Case and punctuation do not count. The result has `errors`, `words` and `percent`.
    """
    try:
        import jiwer
    except ImportError:
        install = install_command("speech")
        raise Unavailable(f"Word error rates need jiwer. Run: {install}") from None
    if isinstance(references, str) or isinstance(heard, str) or len(references) != len(heard):
        raise BadInput("word_error_rate takes two lists of texts, of the same length.")
    truth = [normalize(text) for text in references if text is not None]
    if len(truth) < len(references) or not any(truth):
        raise BadInput('A word error rate needs a "text" for every utterance, and some words.')
    found = jiwer.process_words(truth, [normalize(text) for text in heard])
    errors = found.substitutions + found.deletions + found.insertions
    return WordErrors(errors, sum(len(text.split()) for text in truth))
