"""Reading audio files. One FFmpeg filter graph decodes and resamples a minute at a time, since a
Python loop over a file's own short frames would hold the GIL against other reading threads."""

import gc
import re
import warnings
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
import torch

from trtkit.errors import BadInput
from trtkit.paths import StrPath, existing_file

SAMPLE_RATE = 16_000
MAX_SECONDS, MAX_BAD_PACKETS = 3600, 10_000
# FFmpeg also reads playlists, which can name other files and hosts.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,matroska,aac,aiff,caf,au,nistsphere"
OPTIONS = f"streams='a:0':dec_threads=1:format_opts='format_whitelist={CONTAINERS}'"


def duration(path: StrPath) -> float:
    """Return a file's length in seconds. Its samples are counted, since a header may be wrong."""
    return sum(len(piece) for piece in _pieces(path)) / SAMPLE_RATE


def load_audio(path: StrPath) -> torch.Tensor:
    """Read up to an hour of WAV, FLAC, OGG, MP3, M4A or WebM as 1-D float32, mono, at 16 kHz.

    It returns what FFmpeg decodes, and warns if that is 0.15 s less than FFmpeg expected.
    """
    pieces = [piece.mean(axis=1) for piece in _pieces(path)]
    if not pieces or not all(np.isfinite(piece).all() for piece in pieces):
        raise BadInput(f"The audio file {path} holds no samples, or NaN or infinite ones.")
    return torch.from_numpy(np.concatenate(pieces))


def _pieces(path: StrPath) -> Iterator[np.ndarray]:
    """Yield the file's sound at 16 kHz, as arrays of (samples, channels)."""
    path = existing_file(path, "audio file").resolve()
    name = re.sub(rb"\W", rb"\\\g<0>", bytes(path))  # escaped, as a filter's options must be
    graph, seconds, stated, bad_packets = av.filter.Graph(), 0.0, 0.0, 0
    graph.threads = 1
    try:
        graph.link_nodes(
            graph.add("amovie", b"filename=" + name + b":" + OPTIONS.encode()),
            graph.add("aformat", sample_fmts="flt", sample_rates=str(SAMPLE_RATE)),
            graph.add("abuffersink"),
        ).configure()
        graph.set_audio_frame_size(60 * SAMPLE_RATE)
        with av.open(path, metadata_errors="ignore") as file:
            sound: Any = file.streams.audio[0]
            stated = float((sound.duration or 0) * sound.time_base) or (file.duration or 0) / 1e6
        while seconds <= MAX_SECONDS:
            try:
                frame: Any = graph.pull()
                seconds += frame.samples / SAMPLE_RATE
                yield frame.to_ndarray().reshape(frame.samples, -1)
            except av.InvalidDataError:
                if (bad_packets := bad_packets + 1) > MAX_BAD_PACKETS:
                    raise
        raise BadInput(f"{path} is longer than the limit of {MAX_SECONDS} s. Split it.")
    except av.EOFError:
        if seconds < stated - 0.15:
            found = f"{path} should last {stated:.2f} s, but only {seconds:.2f} s could be decoded"
            warnings.warn(f"{found}. It may be damaged or cut short.", stacklevel=3)
    except av.FFmpegError:
        raise BadInput(f"{path} is not a readable audio file. Save it again as WAV.") from None
    finally:
        # Each filter refers back to the graph, so the file would stay open until a collection.
        for held in gc.get_referents(graph):
            if isinstance(held, dict):
                held.clear()
