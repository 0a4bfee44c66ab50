"""Time the reading of audio files on a CPU: one after another, and as `transcribe` reads them.

    python scripts/bench_audio.py [MANIFEST] [--files 200]

"Cores busy" is CPU time over wall time. A reader that holds the GIL stays near 1 however many
threads it has, and then no engine can make speech from files fast.
"""

import argparse
import os
import time
from collections.abc import Callable
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch

from nbhelpers import load_audio, speech

REPEATS = 5
SAMPLE_RATE = 16_000


def report(label: str, read: Callable[[], list[int]], expected: list[int]) -> None:
    """Print the median times of `read`, which must return the `expected` number of samples."""
    wall = []
    cpu = []
    for _ in range(REPEATS):
        wall_before = time.perf_counter()
        cpu_before = time.process_time()
        lengths = read()
        wall.append(1000 * (time.perf_counter() - wall_before))
        cpu.append(1000 * (time.process_time() - cpu_before))
        if lengths != expected:
            raise SystemExit(f"{label}: some files were not read whole.")
    print(
        f"{label:<28}{median(wall):>7,.0f} ms{median(cpu):>7,.0f} ms of CPU"
        f"{median(cpu) / median(wall):>6.1f} cores busy"
    )


class SampleCounter:
    """Takes the place of a recognizer, so that `transcribe` only reads, sorts and pads."""

    max_seconds = float("inf")

    def __call__(self, audio: torch.Tensor, lengths: torch.Tensor) -> list[str]:
        return [str(length) for length in lengths.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", nargs="?", default=speech.SHIPPED_MANIFEST)
    parser.add_argument(
        "--files", type=int, default=200, help="the clips are repeated to this many"
    )
    args = parser.parse_args()
    if args.files < 1:
        parser.error("--files must be at least 1")

    clips = list(islice(cycle(speech.read_manifest(args.manifest)), args.files))
    expected = [round(clip.seconds * SAMPLE_RATE) for clip in clips]
    seconds = sum(expected) / SAMPLE_RATE
    print(f"{len(clips)} files, {seconds:,.0f} s of sound, {os.cpu_count()} cores")
    report("load_audio, one at a time", lambda: [len(load_audio(c.path)) for c in clips], expected)
    counter: Any = SampleCounter()
    report(
        "transcribe, with no model",
        lambda: [int(text) for text in speech.transcribe(counter, clips)],
        expected,
    )


if __name__ == "__main__":
    main()
