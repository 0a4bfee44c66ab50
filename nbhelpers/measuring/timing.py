"""Timing a callable so that the number means what it says."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from nbhelpers.errors import BadInput
from nbhelpers.measuring.tensors import tensors_in
from nbhelpers.progress import progress

WARM_UP_SECONDS = 0.2
MIN_SAMPLES = 5
MAX_SAMPLES = 100_000
P99_SAMPLES = 100  # with fewer, not even one sample lies in the slowest 1%
NOISY_SPREAD = 0.10
SYNC_COST_MS = 0.05  # what a device-wide synchronise may add to the wall clock


@dataclass(frozen=True, repr=False)
class Timing:
    """The timed calls of one callable. `output` is what the last of them returned."""

    samples_ms: tuple[float, ...]
    first_call_ms: float
    clock: str
    batch: int
    peak_mb: float | None
    output: Any = field(compare=False)

    @property
    def median_ms(self) -> float:
        return float(np.median(self.samples_ms))

    @property
    def mean_ms(self) -> float:
        return float(np.mean(self.samples_ms))

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        low, high = np.percentile(self.samples_ms, [25, 75])
        return float(high - low) / self.median_ms

    @property
    def p99_ms(self) -> float | None:
        """The 99th percentile, or None where there are too few samples to know it."""
        enough = len(self.samples_ms) >= P99_SAMPLES
        return float(np.percentile(self.samples_ms, 99)) if enough else None

    @property
    def per_second(self) -> float:
        return 1000 * self.batch / self.median_ms

    def __repr__(self) -> str:
        tail = "withheld" if self.p99_ms is None else f"{self.p99_ms:.3f} ms"
        return (
            f"median {self.median_ms:.3f} ms, mean {self.mean_ms:.3f} ms, p99 {tail}, "
            f"spread {self.spread:.1%} ({len(self.samples_ms)} calls, {self.clock}; "
            f"first call {self.first_call_ms:,.1f} ms)"
        )


def measure(
    fn: Callable[..., Any],
    *inputs: Any,
    seconds: float = 0.5,
    repetitions: int | None = None,
    batch: int | None = None,
) -> Timing:
    """Time `fn(*inputs)` with autograd off: one first call, a warm-up, then the samples.

    Sampling lasts about `seconds`, or for exactly `repetitions` calls. Each sample starts on an
    idle GPU and ends when its work does. `batch` defaults to the length of the first input.
    """
    if not callable(fn):
        raise BadInput("measure needs something to call: measure(model, x), not measure(model(x)).")
    if not seconds > 0 or not (repetitions is None or 1 <= repetitions <= MAX_SAMPLES):
        raise BadInput(f"seconds must be positive, and repetitions from 1 to {MAX_SAMPLES:,}.")
    tensors = tensors_in(inputs)
    with torch.no_grad():
        first_ms, _, output = _call(fn, inputs, events=None)
        on_host = bool(tensors) and not any(t.is_cuda for t in tensors + tensors_in(output))
        use_events = torch.cuda.is_initialized() and not on_host
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if use_events else None
        with _take_turns():
            deadline = time.perf_counter() + WARM_UP_SECONDS
            while time.perf_counter() < deadline:
                _call(fn, inputs, events)
            if use_events:
                held = torch.cuda.memory_allocated()
                torch.cuda.reset_peak_memory_stats()
            wall, device, output = _sample(fn, inputs, events, seconds, repetitions)

    # Events see only the current stream. Work left on another one shows as a longer wall time.
    trusted = use_events and np.median(wall) <= 1.05 * np.median(device) + SYNC_COST_MS
    timing = Timing(
        samples_ms=tuple(device if trusted else wall),
        first_call_ms=first_ms,
        clock="CUDA events" if trusted else "wall clock",
        batch=batch or (len(tensors[0]) if tensors and tensors[0].ndim else 1),
        peak_mb=(torch.cuda.max_memory_allocated() - held) / 1e6 if use_events else None,
        output=output,
    )
    if timing.spread > NOISY_SPREAD:
        warnings.warn(
            f"Noisy timing: the middle half of the samples spans {timing.spread:.0%} of the "
            "median. Close other programs, or sample for longer with seconds=.",
            stacklevel=2,
        )
    return timing


def _call(
    fn: Callable[..., Any], inputs: tuple[Any, ...], events: list[Any] | None
) -> tuple[float, float, Any]:
    """Call once from an idle GPU; return wall milliseconds, event milliseconds and the output."""
    _synchronize()
    stream = torch.cuda.current_stream() if events else None
    started = time.perf_counter()
    if events:
        events[0].record(stream)
    output = fn(*inputs)
    if events:
        events[1].record(stream)
    _synchronize()
    wall_ms = 1000 * (time.perf_counter() - started)
    return wall_ms, events[0].elapsed_time(events[1]) if events else wall_ms, output


def _sample(
    fn: Callable[..., Any],
    inputs: tuple[Any, ...],
    events: list[Any] | None,
    seconds: float,
    repetitions: int | None,
) -> tuple[list[float], list[float], Any]:
    wall, device = [], []
    deadline = time.perf_counter() + seconds
    with progress(None, "Timing", total=repetitions, unit=" calls") as bar:
        for count in range(1, (repetitions or MAX_SAMPLES) + 1):
            wall_ms, device_ms, output = _call(fn, inputs, events)
            wall.append(wall_ms)
            device.append(device_ms)
            bar.update()
            if repetitions is None and count >= MIN_SAMPLES and time.perf_counter() > deadline:
                break
    return wall, device, output


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def _take_turns() -> Iterator[None]:
    """Under scripts/side_by_side.py, ask for the machine and wait until the others are stopped."""
    name = os.environ.get("NBHELPERS_TURN_FILE")
    if not name:
        yield
        return
    with FileLock(f"{name}.lock"):
        Path(name).write_text(str(os.getpid()))
        try:
            asked = time.monotonic()
            while Path(name).read_text() != f"{os.getpid()} go":
                if time.monotonic() > asked + 60:
                    raise BadInput(f"Nothing answers in {name}. Unset NBHELPERS_TURN_FILE.")
                time.sleep(0.002)
            yield
        finally:
            Path(name).write_text("")
