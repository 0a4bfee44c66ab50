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
    """Take each frame's best token, merge repeats, and then drop blanks.

    Args:
        scores: (batch, frames, tokens).
        lengths: Each clip's frames. The rest are padding.
        blank: The blank's token.

    Returns:
        Each clip's tokens.

    Raises:
        WrongAnswer: If a clip's scores hold NaN or infinity.
    """
    top, best = scores.max(dim=-1)
    decoded = []
    for peaks, tokens, length in zip(top.cpu(), best.cpu(), lengths.tolist(), strict=True):
        if not peaks[:length].isfinite().all():
            raise WrongAnswer("The model's scores hold NaN or infinity; FP16 may have overflowed.")
        merged = tokens[:length].unique_consecutive().tolist()
        decoded.append([token for token in merged if token != blank])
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
    spaced = "".join(character if _is_in_words(character) else " " for character in text)
    words = [word.strip("'") for word in spaced.split()]
    return " ".join(word for word in words if word)


def _is_in_words(character: str) -> bool:
    is_letter_mark_or_number = unicodedata.category(character)[0] in "LMN"
    return is_letter_mark_or_number or character == "'"


@dataclass(frozen=True, repr=False)
class WordErrors:
    """The `errors` in a transcript, and the `words` of its reference."""

    errors: int
    words: int

    @property
    def percent(self) -> float:
        """The word error rate."""
        return 100 * self.errors / self.words

    def __repr__(self) -> str:
        return f"WER {self.percent:.1f}% ({self.errors} errors in {self.words} words)"


def word_error_rate(references: Sequence[str | None], heard: Sequence[str]) -> WordErrors:
    """Count the words that transcripts change, drop or add. Case and punctuation do not count.

    Args:
        references: What was said in each clip.
        heard: Each clip's transcript.

    Returns:
        The `errors`, `words` and `percent` of all the clips together.

    Raises:
        BadInput: If the lists differ in length, a reference is None, or none has a word.
        Unavailable: If jiwer is not installed.

    Example:
        ```python
        word_error_rate(["The cat sat."], ["the hat sat"]).errors  # 1
        ```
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
