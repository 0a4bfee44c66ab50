"""Reading audio files."""

from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch

from nbhelpers.errors import BadInput
from nbhelpers.paths import StrPath, existing_file

SAMPLE_RATE = 16_000
MAX_SECONDS = 3600


def duration(path: StrPath) -> float:
    """Return a file's length in seconds, from its header alone."""
    with _open(path) as file:
        return float(file.frames / file.samplerate)


def load_audio(path: StrPath) -> torch.Tensor:
    """Return a WAV, FLAC, OGG or MP3 file of up to an hour as 1-D float32, mono, at 16 kHz."""
    with _open(path) as file:
        resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1)
        pieces = []
        try:
            while len(block := file.read(1 << 20, dtype="float32", always_2d=True)):
                pieces.append(resampler.resample_chunk(block.mean(axis=1)))
        except soundfile.SoundFileError as error:
            raise BadInput(f"The audio file {path} is damaged or cut short: {error}") from None
    samples = np.concatenate([*pieces, resampler.resample_chunk(np.zeros(0, "float32"), last=True)])
    if not len(samples) or not np.isfinite(samples).all():
        raise BadInput(f"The audio file {path} holds no samples, or NaN or infinite ones.")
    return torch.from_numpy(samples)


def _open(path: StrPath) -> soundfile.SoundFile:
    found: Path = existing_file(path, "audio file")
    try:
        file = soundfile.SoundFile(found)
    except (soundfile.SoundFileError, TypeError):  # TypeError: headerless .raw
        raise BadInput(f"{found} is not a readable WAV, FLAC, OGG or MP3 file.") from None
    if file.frames > MAX_SECONDS * file.samplerate:
        file.close()
        raise BadInput(f"{found} is longer than the limit of {MAX_SECONDS} s. Split it first.")
    return file
