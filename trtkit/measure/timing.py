"""Timing a callable so that the number means what it says."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from trtkit.errors import BadInput
from trtkit.measure.tensors import tensors_in
from trtkit.progress import progress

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
    The result has `median_ms`, `mean_ms`, `p99_ms`, `spread`, `per_second` and the last `output`.

    Example:

        timing = measure(model, x)
        print(timing.median_ms, timing.per_second)
    """
    if not callable(fn):
        raise BadInput("measure needs something to call: measure(model, x), not measure(model(x)).")
    (timing,) = interleave([(fn, *inputs)], seconds=seconds, repetitions=repetitions, rounds=1)
    timing = replace(timing, batch=batch or timing.batch)
    if timing.spread > NOISY_SPREAD:
        warnings.warn(
            f"Noisy timing: the middle half of the samples spans {timing.spread:.0%} of the "
            "median. Close other programs, or sample for longer with seconds=.",
            stacklevel=2,
        )
    return timing


def interleave(
    calls: Sequence[tuple[Any, ...]],
    *,
    seconds: float = 0.3,
    repetitions: int | None = None,
    rounds: int = 5,
) -> list[Timing]:
    """Time each `(fn, *inputs)` as `measure` does, but in turns, so that drift hits all alike."""
    if not seconds > 0 or not (repetitions is None or 1 <= repetitions <= MAX_SAMPLES):
        raise BadInput(f"seconds must be positive, and repetitions from 1 to {MAX_SAMPLES:,}.")
    with torch.no_grad():
        clocks = [_Clock(fn, tuple(inputs)) for fn, *inputs in calls]
        _sample(clocks, seconds, repetitions, min(rounds, repetitions or rounds))
    return [clock.timing() for clock in clocks]


def _sample(clocks: list["_Clock"], seconds: float, repetitions: int | None, rounds: int) -> None:
    """Warm up and take every sample. Only this part needs the machine to itself."""
    deadline = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        for clock in clocks:
            clock.call()
    total = repetitions and repetitions * len(clocks)
    with progress(None, "Timing", total=total, unit=" calls") as bar:
        for turn, clock in product(range(rounds), clocks):
            if rounds > 1:  # the last callable has filled the caches with its own data
                clock.call()
            deadline = time.perf_counter() + seconds / rounds
            held = clock.events and torch.cuda.memory_allocated()
            if clock.events:
                torch.cuda.reset_peak_memory_stats()
            for count, _ in enumerate(range(turn, repetitions or MAX_SAMPLES, rounds), 1):
                clock.samples.append(clock.call())
                bar.update()
                enough = repetitions is None and count * rounds >= MIN_SAMPLES
                if enough and time.perf_counter() > deadline:
                    break
            if clock.events:
                clock.peak_mb = (torch.cuda.max_memory_allocated() - (held or 0)) / 1e6


class _Clock:
    """One callable's samples, by the wall clock and by CUDA events. Making it is the first call."""

    def __init__(self, fn: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        self.fn, self.inputs, tensors = fn, inputs, tensors_in(inputs)
        self.batch = len(tensors[0]) if tensors and tensors[0].ndim else 1
        self.events: list[Any] = []
        self.samples: list[tuple[float, float]] = []
        self.peak_mb: float | None = None
        self.first_ms, _ = self.call()
        on_host = bool(tensors) and not any(t.is_cuda for t in tensors + tensors_in(self.output))
        if torch.cuda.is_initialized() and not on_host:
            self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def call(self) -> tuple[float, float]:
        """Call once from an idle GPU; return wall milliseconds and event milliseconds."""
        _synchronize()
        events = self.events
        stream = torch.cuda.current_stream() if events else None
        started = time.perf_counter()
        if events:
            events[0].record(stream)
        output = self.fn(*self.inputs)
        if events:
            events[1].record(stream)
        _synchronize()
        wall_ms = 1000 * (time.perf_counter() - started)
        self.output = output
        return wall_ms, events[0].elapsed_time(events[1]) if events else wall_ms

    def timing(self) -> Timing:
        wall, device = zip(*self.samples, strict=True)
        # Events see only the current stream. Work left on another one shows as a longer wall time.
        trusted = self.events and np.median(wall) <= 1.05 * np.median(device) + SYNC_COST_MS
        samples, clock = (device, "CUDA events") if trusted else (wall, "wall clock")
        return Timing(samples, self.first_ms, clock, self.batch, self.peak_mb, self.output)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
