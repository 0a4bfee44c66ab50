"""Cutting a long recording into pieces that a model can take, without cutting through a word."""

import math

import torch

from nbhelpers.speech.audio import SAMPLE_RATE
from trtkit.errors import BadInput

FRAME = SAMPLE_RATE // 100  # 10 ms
# The silence before a "p" or a "t" lasts up to a tenth of a second, and must not pass for a pause.
PAUSE_FRAMES = 30
MIN_SECONDS = 2


def split_at_pauses(waveform: torch.Tensor, max_seconds: float = 30) -> list[torch.Tensor]:
    """Cut a recording into pieces of at most `max_seconds`, at its quietest moments.

    Each cut is in the middle of the quietest 0.3 s that leaves a long piece before it and no
    scrap after it. This goes by loudness alone, so under loud music a cut may still hit a word.

    Args:
        waveform: Mono samples at 16 kHz, as `load_audio` returns them.
        max_seconds: The longest piece that the model takes, from 2 up.

    Returns:
        Views of `waveform`, in order, that hold each of its samples once.

    Raises:
        BadInput: If `waveform` is not 1-D, or `max_seconds` is out of range.

    Example:
        ```python
        pieces = speech.split_at_pauses(load_audio("lecture.mp3"))
        ```
    """
    if waveform.ndim != 1:
        raise BadInput(f"The waveform must be mono, with one axis, not {tuple(waveform.shape)}.")
    if not MIN_SECONDS <= max_seconds < math.inf:
        raise BadInput(f"max_seconds must be a number from {MIN_SECONDS} up, not {max_seconds}.")

    longest = int(max_seconds * SAMPLE_RATE)
    pieces = []
    rest = waveform
    while len(rest) > longest:
        earliest = longest // 2
        latest = min(longest, len(rest) - longest // 10)
        cut = earliest + _quietest_moment(rest[earliest:latest])
        pieces.append(rest[:cut])
        rest = rest[cut:]
    return [*pieces, rest]


def _quietest_moment(samples: torch.Tensor) -> int:
    """Return the index of the middle of the quietest stretch of `PAUSE_FRAMES` frames."""
    frames = samples.float().unfold(0, FRAME, FRAME)
    power = frames.var(dim=1)  # the variance ignores a microphone's constant offset
    stretches = power.unfold(0, PAUSE_FRAMES, 1).sum(dim=1)
    return (int(stretches.argmin()) + PAUSE_FRAMES // 2) * FRAME
