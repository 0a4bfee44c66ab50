"""The full-size CitriNet that the notebooks time, its inputs, and NeMo's answer for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbhelpers.speech.audio import SAMPLE_RATE, load_audio
from nbhelpers.speech.checkpoints import load_citrinet
from nbhelpers.speech.manifest import Utterance
from nbhelpers.speech.pipeline import CitrinetRecognizer, pad_batch
from nbhelpers.speech.stand_in import fit_citrinet
from trtkit.errors import Unavailable

NOT_PRETRAINED = "CitriNet-256 (not pretrained)"
"""The name that results give to a full-size CitriNet from `fit_citrinet`."""


def full_size_citrinet(utterances: Sequence[Utterance], device: str) -> tuple[Any, str]:
    """Return the pretrained CitriNet-256, or else one fitted to `utterances`; and its name."""
    try:
        return load_citrinet(device=device), "CitriNet"
    except Unavailable:
        fitted = fit_citrinet(utterances, "full", device)
        return load_citrinet(fitted, device), NOT_PRETRAINED


def nemo_forward(model: Any) -> Callable[..., Any]:
    """Return the NeMo `model`'s own forward pass, as a function that is called like `Citrinet`."""
    return lambda x, n: model(processed_signal=x, processed_signal_length=n)[:2]


def speech_batch(
    model: Any, utterances: Sequence[Utterance], batch: int, frames: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `model`'s features and lengths for `batch` clips, cut or repeated to `frames`."""
    samples = frames * round(SAMPLE_RATE * model.cfg.preprocessor.window_stride)
    clips = [load_audio(utterance.path) for utterance in utterances[:batch]]
    clips = [clip.repeat(samples // len(clip) + 1)[:samples] for clip in clips]
    audio, lengths = pad_batch([clips[index % len(clips)] for index in range(batch)])
    return CitrinetRecognizer(model, model, buckets=[frames]).features(audio, lengths)
