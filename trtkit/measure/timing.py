"""Timing a callable so that the number means what it says."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from trtkit.errors import BadInput
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call
from trtkit.progress import progress

WARM_UP_SECONDS = 0.2
MIN_SAMPLES = 5
MAX_SAMPLES = 100_000
P99_SAMPLES = 100  # with fewer, not even one sample lies in the slowest 1%
NOISY_SPREAD = 0.10
SYNC_COST_MS = 0.05  # what a device-wide synchronization may add to the wall clock


@dataclass(frozen=True, repr=False)
class Timing:
    """The timed calls of one callable.

    Attributes:
        samples_ms: The time of each call.
        first_call_ms: The time of the very first call, which is not a sample.
        clock: "CUDA events" or "wall clock".
        batch: How many inputs one call handles.
        peak_mb: The most GPU memory that PyTorch allocated for a call. None on a CPU.
        output: What the last call returned.
    """

    samples_ms: tuple[float, ...]
    first_call_ms: float
    clock: str
    batch: int
    peak_mb: float | None
    output: Any = field(compare=False)

    @property
    def median_ms(self) -> float:
        """The median, which one slow call does not move."""
        return float(np.median(self.samples_ms))

    @property
    def mean_ms(self) -> float:
        """The mean."""
        return float(np.mean(self.samples_ms))

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        low, high = np.percentile(self.samples_ms, [25, 75])
        return float(high - low) / self.median_ms

    @property
    def p99_ms(self) -> float | None:
        """The 99th percentile, or None where there are too few samples to know it."""
        if len(self.samples_ms) < P99_SAMPLES:
            return None
        return float(np.percentile(self.samples_ms, 99))

    @property
    def per_second(self) -> float:
        """The throughput at the median time, in inputs a second."""
        return 1000 * self.batch / self.median_ms

    def __repr__(self) -> str:
        tail = "withheld" if self.p99_ms is None else f"{self.p99_ms:.3f} ms"
        return (
            f"median {self.median_ms:.3f} ms, mean {self.mean_ms:.3f} ms, p99 {tail}, "
            f"spread {self.spread:.1%} ({len(self.samples_ms)} calls, {self.clock}; "
            f"first call {self.first_call_ms:,.1f} ms)"
        )


def measure(
    fn: Callable[..., object],
    *inputs: object,
    seconds: float = 0.5,
    repetitions: int | None = None,
    batch: int | None = None,
) -> Timing:
    """Time `fn(*inputs)` with autograd off: one first call, a warm-up, then the samples.

    Each sample starts on an idle GPU, and ends when its work does. Scattered samples get a warning.

    Args:
        fn: What to time.
        *inputs: Its arguments.
        seconds: About how long to sample.
        repetitions: An exact number of samples, up to 100,000, in place of `seconds`.
        batch: How many inputs one call handles. By default it is the first tensor's length.

    Returns:
        The `median_ms`, `mean_ms`, `p99_ms`, `spread` and `per_second`, and the last `output`.

    Raises:
        BadInput: If `fn` cannot be called, or `seconds` or `repetitions` is out of range.

    Example:
        ```python
        timing = measure(model, x)
        print(timing.median_ms, timing.per_second)
        ```
    """
    if not callable(fn):
        raise BadInput("measure needs something to call: measure(model, x), not measure(model(x)).")
    (timing,) = interleave([(fn, *inputs)], seconds=seconds, repetitions=repetitions, rounds=1)
    if timing.spread > NOISY_SPREAD:
        warnings.warn(
            f"Noisy timing: the middle half of the samples spans {timing.spread:.0%} of the "
            "median. Close other programs, or sample for longer with seconds=.",
            stacklevel=2,
        )
    return replace(timing, batch=batch or timing.batch)


def interleave(
    calls: Sequence[Call],
    *,
    seconds: float = 0.3,
    repetitions: int | None = None,
    rounds: int = 5,
) -> list[Timing]:
    """Time several callables as `measure` does, but in turns, so that drift hits all alike.

    Args:
        calls: One `(fn, *inputs)` for each.
        seconds: About how long to sample each.
        repetitions: An exact number of samples for each, in place of `seconds`.
        rounds: How many turns each gets.

    Returns:
        A timing for each call.

    Raises:
        BadInput: If `seconds` or `repetitions` is out of range.
    """
    is_valid_count = repetitions is None or 1 <= repetitions <= MAX_SAMPLES
    if not (seconds > 0 and is_valid_count):
        raise BadInput(f"seconds must be positive, and repetitions from 1 to {MAX_SAMPLES:,}.")
    if repetitions is not None:
        rounds = min(rounds, repetitions)
    with torch.no_grad():
        clocks = [_Clock(fn, tuple(inputs)) for fn, *inputs in calls]
        _sample(clocks, seconds, repetitions, rounds)
    return [clock.timing() for clock in clocks]


def _sample(clocks: list["_Clock"], seconds: float, repetitions: int | None, rounds: int) -> None:
    """Warm up and take every sample.

    Only this part needs the machine to itself, so scripts/side_by_side.py wraps it by name.
    """
    deadline = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        for clock in clocks:
            clock.call()

    total = None if repetitions is None else repetitions * len(clocks)
    with progress(None, "Timing", total=total, unit=" calls") as bar:
        for turn in range(rounds):
            most = len(range(turn, repetitions or MAX_SAMPLES, rounds))  # this round's share
            least = most if repetitions else math.ceil(MIN_SAMPLES / rounds)
            for clock in clocks:
                if rounds > 1:  # the last callable has filled the caches with its own data
                    clock.call()
                clock.take_turn(seconds / rounds, least=least, most=most, bar=bar)


class _Sample(NamedTuple):
    wall_ms: float
    event_ms: float


class _Clock:
    """One callable's samples, by the wall clock and by CUDA events. Making it is the first call."""

    def __init__(self, fn: Callable[..., object], inputs: Call) -> None:
        self.fn = fn
        self.inputs = inputs
        self.output: object = None
        self.events: list[torch.cuda.Event] = []
        self.samples: list[_Sample] = []
        self.peak_mb: float | None = None
        tensors = tensors_in(inputs)
        self.batch = len(tensors[0]) if tensors and tensors[0].ndim else 1
        self.first_ms = self.call().wall_ms

        has_gpu_tensors = any(x.is_cuda for x in tensors + tensors_in(self.output))
        is_host_to_host = bool(tensors) and not has_gpu_tensors
        if torch.cuda.is_initialized() and not is_host_to_host:
            self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def call(self) -> _Sample:
        """Call once, from an idle GPU until it is idle again."""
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
        self.output = output  # only now, since this frees the last one
        event_ms = events[0].elapsed_time(events[1]) if events else wall_ms
        return _Sample(wall_ms, event_ms)

    def take_turn(self, seconds: float, least: int, most: int, bar: tqdm) -> None:
        """Sample for about `seconds`, but at least `least` and at most `most` times."""
        deadline = time.perf_counter() + seconds
        held = 0
        if self.events:
            held = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        for count in range(1, most + 1):
            self.samples.append(self.call())
            bar.update()
            if count >= least and time.perf_counter() > deadline:
                break
        if self.events:
            self.peak_mb = (torch.cuda.max_memory_allocated() - held) / 1e6

    def timing(self) -> Timing:
        by_wall = tuple(sample.wall_ms for sample in self.samples)
        by_events = tuple(sample.event_ms for sample in self.samples)
        # Events see only the current stream. Work left on another one shows as a longer wall time.
        saw_all_work = np.median(by_wall) <= 1.05 * np.median(by_events) + SYNC_COST_MS
        use_events = bool(self.events) and saw_all_work
        return Timing(
            samples_ms=by_events if use_events else by_wall,
            first_call_ms=self.first_ms,
            clock="CUDA events" if use_events else "wall clock",
            batch=self.batch,
            peak_mb=self.peak_mb,
            output=self.output,
        )


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
