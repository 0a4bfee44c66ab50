"""What a CitriNet is timed on: batches of real speech, and NeMo's own answer for them."""

from collections.abc import Sequence

import torch

from nbhelpers.speech.aliases import CtcNetwork, NemoModel
from nbhelpers.speech.audio import SAMPLE_RATE, load_audio
from nbhelpers.speech.manifest import Utterance
from nbhelpers.speech.pipeline import CitrinetRecognizer, pad_batch

NOT_PRETRAINED = "CitriNet-256 (not pretrained)"
"""The name that results give to a full-size CitriNet from `fit_citrinet`."""


def nemo_forward(model: NemoModel) -> CtcNetwork:
    """Give a NeMo model's own forward pass the signature of `Citrinet`.

    Args:
        model: NeMo's model.

    Returns:
        A function from features and their lengths to log-probabilities and their lengths.

    Example:
        ```python
        compare(Citrinet(nemo)(features, lengths), nemo_forward(nemo)(features, lengths))
        ```
    """

    def forward(features: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, frames, _ = model(processed_signal=features, processed_signal_length=lengths)
        return scores, frames

    return forward


def speech_batch(
    model: NemoModel, utterances: Sequence[Utterance], batch: int, frames: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Make a batch of features of one exact shape, by cutting or repeating real clips.

    Args:
        model: NeMo's model, whose preprocessor makes the features.
        utterances: The clips, which are used in turn.
        batch: The number of rows.
        frames: The length of each, in frames of 10 ms.

    Returns:
        The features, (batch, 80, frames), and their lengths, on the model's device.

    Example:
        ```python
        features, lengths = speech_batch(nemo, clips, batch=32, frames=1488)
        ```
    """
    samples = frames * round(SAMPLE_RATE * model.cfg.preprocessor.window_stride)
    clips = [load_audio(utterance.path) for utterance in utterances[:batch]]
    clips = [clip.repeat(samples // len(clip) + 1)[:samples] for clip in clips]
    audio, lengths = pad_batch([clips[index % len(clips)] for index in range(batch)])
    return CitrinetRecognizer(model, model, buckets=[frames]).features(audio, lengths)
