"""The full-size CitriNet that the notebooks time, its inputs, and NeMo's answer for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbhelpers import hub
from nbhelpers.errors import Unavailable
from nbhelpers.paths import StrPath
from nbhelpers.speech.audio import SAMPLE_RATE, load_audio
from nbhelpers.speech.checkpoints import load_citrinet
from nbhelpers.speech.manifest import Utterance
from nbhelpers.speech.pipeline import CitrinetRecognizer, pad_batch
from nbhelpers.speech.stand_in import fit_citrinet


def full_size_citrinet(
    utterances: Sequence[Utterance], device: str, checkpoint: StrPath = hub.CITRINET
) -> tuple[Any, str]:
    """Return the checkpoint, or else CitriNet-256 fitted to `utterances`; and a name for rows."""
    try:
        return load_citrinet(checkpoint, device), "CitriNet"
    except Unavailable:
        fitted = fit_citrinet(utterances, "full", device)
        return load_citrinet(fitted, device), "CitriNet-256 (not pretrained)"


def nemo_forward(model: Any) -> Callable[..., Any]:
    """Return NeMo's own pass from (features, lengths) to (log-probabilities, lengths)."""
    return lambda x, n: model(processed_signal=x, processed_signal_length=n)[:2]


def speech_batch(
    model: Any, utterances: Sequence[Utterance], batch: int, frames: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return features and lengths of real speech, each clip cut or repeated to `frames`."""
    samples = frames * round(SAMPLE_RATE * model.cfg.preprocessor.window_stride)
    clips = [load_audio(utterance.path) for utterance in utterances[:batch]]
    clips = [clip.repeat(samples // len(clip) + 1)[:samples] for clip in clips]
    audio, lengths = pad_batch([clips[index % len(clips)] for index in range(batch)])
    return CitrinetRecognizer(model, model, buckets=[frames]).features(audio, lengths)
