"""Reading audio files.

One FFmpeg filter graph decodes and resamples a minute at a time. A Python loop over a file's own
short frames would hold the GIL against other reading threads.
"""

import gc
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
import torch

from trtkit.errors import BadInput
from trtkit.paths import StrPath, existing_file

SAMPLE_RATE = 16_000
MAX_SECONDS = 3600
MAX_BAD_PACKETS = 10_000
MISSING_SECONDS = 0.15  # more than a codec's own padding explains
# FFmpeg also reads playlists, which can name other files and hosts.
CONTAINERS = "wav,w64,flac,ogg,mp3,mov,matroska,aac,aiff,caf,au,nistsphere"
LENGTH_FROM_BIT_RATE = ("mp3", "aac")  # for which FFmpeg may only estimate the length


class _Header(NamedTuple):
    seconds: float  # 0 if it states none, as a browser's recording does not
    container: str


def duration(path: StrPath) -> float:
    """Return an audio file's length in seconds, from its header.

    Only a file whose header need not state it, such as an MP3, is decoded.

    Raises:
        BadInput: If the file is missing, or is not audio.
    """
    file = existing_file(path, "audio file").resolve()
    header = _read_header(file)
    if header.seconds and header.container not in LENGTH_FROM_BIT_RATE:
        return header.seconds
    return sum(len(piece) for piece in _decode(file)) / SAMPLE_RATE


def load_audio(path: StrPath) -> torch.Tensor:
    """Read up to an hour of WAV, FLAC, OGG, MP3, M4A or WebM.

    A file that decodes to 0.15 s less than its header states is refused. An MP3 or a bare AAC
    stream gets a warning instead, since a whole one can have a length that is only an estimate.

    Args:
        path: The file.

    Returns:
        The samples: 1-D float32, mono, at 16 kHz.

    Raises:
        BadInput: If the file is missing, unreadable, cut short, empty or too long, or holds NaN.

    Example:
        ```python
        seconds = len(load_audio("talk.mp3")) / 16_000
        ```
    """
    file = existing_file(path, "audio file").resolve()
    header = _read_header(file)
    pieces = [piece.mean(axis=1) for piece in _decode(file)]
    if not pieces or not all(np.isfinite(piece).all() for piece in pieces):
        raise BadInput(f"The audio file {path} holds no samples, or NaN or infinite ones.")
    samples = np.concatenate(pieces)
    seconds = len(samples) / SAMPLE_RATE
    if seconds < header.seconds - MISSING_SECONDS:
        message = (
            f"{file} should last {header.seconds:.2f} s, but only {seconds:.2f} s could be "
            "decoded. It may be damaged or cut short."
        )
        if header.container not in LENGTH_FROM_BIT_RATE:
            raise BadInput(f"{message} Copy it again, or convert what is left with ffmpeg.")
        warnings.warn(message, stacklevel=2)
    return torch.from_numpy(samples)


def _read_header(path: Path) -> _Header:
    options = {"format_whitelist": CONTAINERS}
    try:
        with av.open(path, metadata_errors="ignore", container_options=options) as file:
            sound = file.streams.audio[0]
            if sound.duration and sound.time_base:
                return _Header(float(sound.duration * sound.time_base), file.format.name)
            return _Header((file.duration or 0) / av.time_base, file.format.name)
    except (av.FFmpegError, IndexError):
        raise _unreadable(path) from None


def _decode(path: Path) -> Iterator[np.ndarray]:
    """Yield the file's sound at 16 kHz, as arrays of (samples, channels)."""
    graph = av.filter.Graph()
    samples = 0
    bad_packets = 0
    try:
        _connect(graph, path)
        while samples <= MAX_SECONDS * SAMPLE_RATE:
            try:
                frame = cast(av.AudioFrame, graph.pull())
            except av.InvalidDataError:
                bad_packets += 1
                if bad_packets > MAX_BAD_PACKETS:
                    raise
                continue
            samples += frame.samples
            yield frame.to_ndarray().reshape(frame.samples, -1)
        raise BadInput(f"{path} is longer than the limit of {MAX_SECONDS} s. Split it.")
    except av.EOFError:
        return
    except av.FFmpegError:
        raise _unreadable(path) from None
    finally:
        _close(graph)


def _connect(graph: av.filter.Graph, path: Path) -> None:
    name = re.sub(rb"\W", rb"\\\g<0>", bytes(path))  # escaped, as a filter's options must be
    options = f"streams='a:0':dec_threads=1:format_opts='format_whitelist={CONTAINERS}'"
    graph.threads = 1
    graph.link_nodes(
        graph.add("amovie", b"filename=" + name + b":" + options.encode()),
        graph.add("aformat", sample_fmts="flt", sample_rates=str(SAMPLE_RATE)),
        graph.add("abuffersink"),
    ).configure()
    graph.set_audio_frame_size(60 * SAMPLE_RATE)


def _close(graph: av.filter.Graph) -> None:
    """Each filter refers back to its graph, so the file would stay open until a collection."""
    for held in gc.get_referents(graph):
        if isinstance(held, dict):
            held.clear()


def _unreadable(path: Path) -> BadInput:
    return BadInput(f"{path} is not a readable audio file. Save it again as WAV.")
