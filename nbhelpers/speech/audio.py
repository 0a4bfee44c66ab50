"""Reading audio files."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import av
import numpy as np
import torch

from nbhelpers.errors import BadInput
from nbhelpers.paths import StrPath, existing_file

SAMPLE_RATE = 16_000
MAX_SECONDS = 3600
# FFmpeg also reads playlists, which can name other files and hosts.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,matroska,aac,aiff,caf,au,nistsphere"


def duration(path: StrPath) -> float:
    """Return a file's length in seconds. Its frames are counted, since a header may be wrong."""
    with _frames(path) as frames:
        return float(sum(frame.samples / frame.sample_rate for frame in frames))


def load_audio(path: StrPath) -> torch.Tensor:
    """Return up to an hour of WAV, FLAC, OGG, MP3, M4A or WebM as 1-D float32, mono, at 16 kHz."""
    resampler, pieces = av.AudioResampler("flt", rate=SAMPLE_RATE), [np.zeros(0, "float32")]
    with _frames(path) as frames:
        for frame in chain(frames, [None]):  # None flushes the resampler
            for part in resampler.resample(frame):
                pieces.append(part.to_ndarray().reshape(part.samples, -1).mean(axis=1))
    samples = np.concatenate(pieces)
    if not len(samples) or not np.isfinite(samples).all():
        raise BadInput(f"The audio file {path} holds no samples, or NaN or infinite ones.")
    return torch.from_numpy(samples)


@contextmanager
def _frames(path: StrPath) -> Iterator[Iterator[Any]]:
    def limited(frames: Iterator[Any], seconds: float = 0.0) -> Iterator[Any]:
        for frame in frames:
            if (seconds := seconds + frame.samples / frame.sample_rate) > MAX_SECONDS:
                raise BadInput(f"{path} is longer than the limit of {MAX_SECONDS} s. Split it.")
            yield frame

    found, problem = existing_file(path, "audio file").resolve(), "not a readable audio file"
    try:
        options = {"format_whitelist": CONTAINERS}
        with av.open(str(found), options=options, metadata_errors="ignore") as container:
            stream, problem = container.streams.audio[0], "damaged or cut short"
            yield limited(container.decode(stream))
    except BadInput:
        raise
    except (av.FFmpegError, IndexError, ValueError):
        raise BadInput(f"{path} is {problem}. Save it again as WAV, FLAC, MP3 or M4A.") from None
