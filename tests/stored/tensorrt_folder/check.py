"""The check: five rules by which one tensor agrees with its reference.

A size is a root mean square. One rounding step of the output's type is free, and places that both
sides mask are skipped. This file needs only PyTorch, so saved folders carry a copy, as check.py.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# FP32 leaves room for TF32, which GPUs use by default and which rounds as FP16 does.
TOLERANCES = {torch.float16: 3e-2, torch.bfloat16: 1e-1}
DEFAULT_TOLERANCE = 1e-2
PART_TOLERANCE = 0.5
TINY, LARGEST_FLOOR = 1e-4, 0.1
MASKED = -1e4
FEW = 8  # fewer values than this have no standard deviation to speak of
BLOCK = 1 << 17  # values in memory at once; a GPU takes 16 times as many, to launch fewer kernels

Rule = Literal["sample", "part", "winner", "exact", "finite", "form"]
_IF_HARMLESS = (
    "Try more bits, or find_fault. If your task can bear it, judge by score= or give --tolerance"
)
ADVICE: dict[Rule, str] = {
    "sample": _IF_HARMLESS,
    "part": _IF_HARMLESS,
    "winner": "Try more bits, or find_fault. If your task can bear it, judge by score=",
    "exact": "If rounding may tip a few, allow that share with --mismatch, or judge by score=",
    "finite": "Look for an overflow or a division by 0: keep that step in FP32, or try BF16",
    "form": "See that both sides get the same inputs, and return the same outputs in one order",
}


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the outputs agree. `error` is the worst sample's, or the share of unequal integers.

    It is infinite for NaN or a wrong shape. `broken` is the rule that failed, and `problem` says
    how, unless the error shows it. `tiny` marks a reference too small for agreeing to prove much.
    """

    error: float
    max_abs_error: float
    tolerance: float
    problem: str | None = None
    where: str = ""
    broken: Rule | None = None
    tiny: bool = False

    def __bool__(self) -> bool:
        return self.broken is None

    @property
    def finding(self) -> str:
        measured = f"relative error {self.error:.1e} (limit {self.tolerance:g})"
        text = f"{'DIFFERS' if self.broken else 'agrees'}: {self.problem or measured} {self.where}"
        largest = "" if self.problem else f"; largest difference {self.max_abs_error:.1e}"
        return text.strip() + largest

    def __repr__(self) -> str:
        if self.broken:
            return f"{self.finding}. {ADVICE[self.broken]}"
        return self.finding + (f"; a reference under {TINY} proves little" if self.tiny else "")


def limit_for(dtype: torch.dtype) -> float:
    return TOLERANCES.get(dtype, DEFAULT_TOLERANCE)


def judge(
    actual: Tensor, expected: Tensor, tolerance: float | None = None, mismatch: float = 0.0
) -> Verdict:
    """Apply the rules to one output. `mismatch` is the share of integers that may differ."""
    if actual.shape != expected.shape:
        problem = f"shape {tuple(actual.shape)} where {tuple(expected.shape)} was expected"
        return Verdict(math.inf, math.inf, 0.0, problem, broken="form")
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return _exact(actual, expected, mismatch)
    pair = _Pair(actual, expected)
    limit = limit_for(pair.actual.dtype) if tolerance is None else tolerance
    (whole,) = pair.slices(0, 0)
    largest, size = float(whole.largest), float(whole.size)
    if not math.isfinite(largest):
        side = "reference" if pair.actual.isfinite().all() else "output"
        problem = f"the {side} is NaN or infinite"
        return Verdict(math.inf, math.inf, limit, problem, _first_nan(pair), "finite")
    if not largest:
        return Verdict(0.0, 0.0, limit, tiny=size < TINY)

    floor = _floor(size)
    error, where = _worst_sample(pair, floor)
    if error > limit:
        return Verdict(error, largest, limit, None, where, "sample")
    share, part = max(_parts(pair, floor))
    if share > max(PART_TOLERANCE, limit):
        problem = f"a difference of {share:.0%} of its size"
        return Verdict(error, largest, limit, problem, part, "part")
    lead, sample = _lost_lead(pair, floor)
    if lead > max(1, limit):
        return Verdict(error, largest, limit, "a clear winner changed", sample, "winner")
    return Verdict(error, largest, limit, None, where, tiny=size < TINY)


def _worst_sample(pair: "_Pair", floor: float) -> tuple[float, str]:
    """Rule 1. A sample's error is its difference over its size, or over 3 standard deviations."""
    found = []
    for samples in pair.slices(0, 1):
        scale = samples.size
        if pair.expected[0].numel() >= FEW:
            scale = scale.minimum(3 * samples.spread)
        found.append(samples.worst(samples.miss / scale.clamp(min=floor)))
    error, sample = max(found)
    return error, f"in sample {sample}" if error else ""


def _parts(pair: "_Pair", floor: float) -> Iterator[tuple[float, str]]:
    """Rule 2. Yield the differences of channels and tokens, each over its own size."""
    last = pair.expected.ndim - 1
    for axis in range(1, last + 1):
        for channels in pair.slices(axis, axis + 1):
            share, index = channels.worst(channels.miss / channels.size.clamp(min=floor))
            yield share, f"in channel {index}" if last == 1 else f"at index {index} of axis {axis}"
    if last > 1:  # a token is a row along the last axis, and counts as no smaller than its sample
        rows = pair.expected.shape[1:last].numel()
        sizes = torch.cat([samples.size for samples in pair.slices(0, 1)]).clamp(min=floor)
        for tokens in pair.slices(0, last):
            places = torch.arange(len(tokens.size), device=sizes.device) + tokens.start
            share, index = tokens.worst(tokens.miss / tokens.size.maximum(sizes[places // rows]))
            yield share, f"in token {index % rows} of sample {index // rows}"


def _lost_lead(pair: "_Pair", floor: float) -> tuple[float, str]:
    """Rule 3. In a table of scores, find the largest lead, in standard deviations, that is lost."""
    if pair.expected.ndim != 2 or pair.expected.shape[1] < FEW:
        return 0.0, ""
    chosen = pair.actual.argmax(1, keepdim=True).to(pair.expected.device)
    leads = pair.expected.amax(1).double() - pair.expected.gather(1, chosen)[:, 0].double()
    spreads = torch.cat([samples.spread for samples in pair.slices(0, 1)]).clamp(min=floor)
    lead, sample = (leads.to(spreads.device) / spreads).nan_to_num(0).max(0)
    return float(lead), f"in sample {int(sample)}"


def _floor(size_of_the_whole: float) -> float:
    """Rule 4. Nothing counts as smaller than this, so a dead channel and an empty mask pass."""
    return min(max(size_of_the_whole, TINY), LARGEST_FLOOR)


def _exact(actual: Tensor, expected: Tensor, mismatch: float) -> Verdict:
    """Rule 5. Integers must be equal, but for the share `mismatch`."""
    if actual.dtype != expected.dtype:  # PyTorch would compare FP16 with int64 in FP16
        wide = torch.float64 if actual.is_floating_point() else torch.int64
        actual, expected = actual.to(wide), expected.to(wide)
    if actual.isnan().any():
        return Verdict(math.inf, math.inf, mismatch, "the output is NaN", broken="finite")
    unequal = torch.atleast_2d(actual.to(expected.device) != expected)
    wrong, count = int(unequal.count_nonzero()), unequal.numel()
    if wrong / max(count, 1) <= mismatch:
        return Verdict(wrong / max(count, 1), 0.0, mismatch)
    problem = f"{wrong} of {count} integers are not equal, the first"
    where = f"in sample {int(unequal.flatten(1).any(1).nonzero()[0])}"
    return Verdict(wrong / count, math.inf, mismatch, problem, where, "exact")


def _first_nan(pair: "_Pair") -> str:
    finite = torch.cat([samples.largest.isfinite() for samples in pair.slices(0, 1)])
    return f"in sample {int((~finite).nonzero()[0])}"


class _Slices(NamedTuple):
    """Measures of some neighbouring slices, of which the first has the index `start`."""

    start: int
    size: Tensor  # of the reference
    spread: Tensor  # the reference's standard deviation
    miss: Tensor  # the size of the difference, beyond one rounding step
    largest: Tensor  # the largest plain difference

    def worst(self, errors: Tensor) -> tuple[float, int]:
        error, index = errors.max(0)
        return float(error), self.start + int(index)


class _Pair:
    """An output and its reference, measured a block at a time so that memory stays small."""

    def __init__(self, actual: Tensor, expected: Tensor) -> None:
        sides = list(torch.atleast_2d(actual.detach(), expected.detach()))
        if actual.is_complex() or expected.is_complex():
            sides = [torch.view_as_real(side + 0j) for side in sides]
        sides = [side if side.is_floating_point() else side.float() for side in sides]
        self.actual, self.expected = (side.contiguous() for side in sides)
        self.step = max(torch.finfo(side.dtype).eps for side in sides)

    def slices(self, first: int, stop: int) -> Iterator[_Slices]:
        """Measure one slice for each index of the axes from `first` up to `stop`."""
        shape = self.expected.shape
        before, count, after = (s.numel() for s in (shape[:first], shape[first:stop], shape[stop:]))
        sides = [side.view(before, count, after) for side in (self.actual, self.expected)]
        room = 16 * BLOCK if self.actual.is_cuda else BLOCK
        width = min(after, room)
        height = min(count, room // width)
        depth = room // (height * width)
        for start in range(0, count, height):
            sums = largest = torch.zeros((), dtype=torch.float64, device=self.actual.device)
            for front, left in product(range(0, before, depth), range(0, after, width)):
                block = slice(front, front + depth), slice(start, start + height)
                ours, theirs = (side[block][..., left : left + width] for side in sides)
                more, difference = self._sums(ours, theirs)
                sums, largest = sums + more, largest.maximum(difference)
            mean, square, miss = sums[1:] / sums[0].clamp(min=1)
            spread = (square - mean**2).clamp(min=0).sqrt()
            yield _Slices(start, square.sqrt(), spread, miss.sqrt(), largest)

    def _sums(self, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """Sum a block's count, reference, its squares and squared misses; and find the largest."""
        ours, theirs = ours.double(), theirs.to(ours.device).double()
        masked = (theirs <= MASKED) & (ours <= MASKED * (1 - self.step))
        skipped = masked | (theirs.isposinf() & ours.isposinf())
        ours, theirs = ours.masked_fill(skipped, 0), theirs.masked_fill(skipped, 0)
        difference = (ours - theirs).abs()
        miss = (difference - self.step * theirs.abs()).clamp(min=0)
        sums = [values.sum((0, 2)) for values in (~skipped, theirs, theirs**2, miss**2)]
        return torch.stack(sums), difference.amax((0, 2))
