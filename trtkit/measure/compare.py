"""The check: the rules by which one tensor agrees with its reference.

Sizes are RMS values, and one rounding step of the output's type is free.
Saved folders carry a copy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from ..errors import WrongAnswer

# FP32 leaves room for TF32, which GPUs use by default and which rounds as FP16 does.
TOLERANCES = {torch.float16: 3e-2, torch.bfloat16: 1e-1}
DEFAULT_TOLERANCE = 1e-2
PART_TOLERANCE = 0.5  # for a channel or a token
VALUE_TOLERANCE = 4.0  # for one value; the worst seen in a right FP16 output is 0.84
MIN_FLOOR = 1e-4
MAX_FLOOR = 0.1
MASK_LEVEL = -1e4  # values this low are compared as a group of their own
FP16 = torch.finfo(torch.float16)
MIN_VALUES_FOR_STD = 8
BLOCK = 1 << 17  # values in memory at once; a GPU takes 16 times as many, to launch fewer kernels

Rule = Literal["sample", "part", "value", "winner", "exact", "finite", "form"]
_IF_HARMLESS = (
    "Try a higher precision, or find_fault. If the error is harmless, give score= or --tolerance"
)
HINTS: dict[Rule, str] = {
    "sample": _IF_HARMLESS,
    "part": _IF_HARMLESS,
    "value": _IF_HARMLESS,
    "winner": "Try a higher precision, or find_fault. If the error is harmless, judge by score=",
    "exact": "If rounding may tip a few, allow that share with --mismatch, or judge by score=",
    "finite": "Look for an overflow or a division by 0: keep that step in FP32, or try BF16",
    "form": "See that both sides get the same inputs, and return the same outputs in one order",
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """The outcome of a check. It is true if the outputs agree.

    Attributes:
        error: The worst sample's relative error, or the share of unequal integers. It is infinite
            for NaN or a wrong shape.
        max_abs_error: The largest absolute difference.
        tolerance: The limit that `error` was held to.
        problem: What is wrong, where `error` does not show it.
        where: The sample, channel or output that did worst.
        broken: The rule that failed, if any.
        tiny: Whether the reference is so near 0 that agreeing proves little.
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

    def require(self) -> Self:
        """Insist that the outputs agree.

        Returns:
            This outcome, so that a notebook shows it.

        Raises:
            WrongAnswer: If they do not.
        """
        if not self:
            raise WrongAnswer(repr(self))
        return self

    @property
    def severity(self) -> tuple[bool, float, float]:
        """A key that sorts the worst last. Errors that pass are set against their own limits."""
        share_of_limit = self.error / self.tolerance if self and self.tolerance else 0.0
        return not self, share_of_limit, self.error

    @property
    def finding(self) -> str:
        """The outcome in one line, without the hint that follows a failure."""
        outcome = "DIFFERS" if self.broken else "agrees"
        if self.problem:
            return f"{outcome}: {self.problem} {self.where}".strip()
        measured = f"relative error {self.error:.1e} (limit {self.tolerance:g}) {self.where}"
        return f"{outcome}: {measured.strip()}; largest difference {self.max_abs_error:.1e}"

    def __repr__(self) -> str:
        if self.broken:
            return f"{self.finding}. {HINTS[self.broken]}"
        if self.tiny:
            return f"{self.finding}; a reference under {MIN_FLOOR} proves little"
        return self.finding


def limit_for(dtype: torch.dtype) -> float:
    """Return the relative error that a sample may have by default.

    Args:
        dtype: The type of the output under test.

    Returns:
        3% for FP16, 10% for BF16, and 1% for any other type.
    """
    return TOLERANCES.get(dtype, DEFAULT_TOLERANCE)


def compare_tensors(
    actual: Tensor, expected: Tensor, tolerance: float | None = None, mismatch: float = 0.0
) -> Comparison:
    """Apply the rules to one output.

    Args:
        actual: The output under test.
        expected: Its reference.
        tolerance: The relative error allowed in a sample. By default the type of `actual` sets it.
        mismatch: The share of integers that may differ.

    Returns:
        The outcome, which is true if the tensors agree.
    """
    if actual.shape != expected.shape:
        problem = f"shape {tuple(actual.shape)} where {tuple(expected.shape)} was expected"
        return Comparison(math.inf, math.inf, 0.0, problem, broken="form")
    is_real_or_complex = expected.is_floating_point() or expected.is_complex()
    if not is_real_or_complex or expected.numel() == 0:
        return _compare_integers(actual, expected, mismatch)

    is_complex = actual.is_complex() or expected.is_complex()
    actual = _as_samples(actual, is_complex)
    expected = _as_samples(expected, is_complex)
    limit = limit_for(actual.dtype) if tolerance is None else tolerance
    outcomes = [_compare_group(group, limit) for group in _Group.split(actual, expected)]
    return max(outcomes, key=lambda outcome: outcome.severity)


def _as_samples(x: Tensor, is_complex: bool) -> Tensor:
    """Return real, contiguous values with a sample on axis 0 and at least one more axis."""
    x = x.detach()
    if is_complex:
        x = torch.view_as_real(torch.atleast_2d(x) + 0j)
    elif x.ndim < 2:
        x = x.reshape(-1, 1)
    if not x.is_floating_point():
        x = x.float()
    return x.contiguous()


def _compare_group(group: "_Group", limit: float) -> Comparison:
    largest = float(group.whole.largest)
    if not math.isfinite(largest):
        return _non_finite(group, limit)
    tiny = group.rms < MIN_FLOOR and not group.is_low
    if largest == 0:
        return Comparison(0.0, 0.0, limit, tiny=tiny)

    error, where = _worst_sample(group)
    if error > limit:
        return Comparison(error, largest, limit, None, where, "sample")

    share, part = max(_part_errors(group))
    if share > max(PART_TOLERANCE, limit):
        problem = f"a difference of {share:.0%} of its size"
        return Comparison(error, largest, limit, problem, part, "part")

    ratio, sample = _worst_value(group)
    if ratio > VALUE_TOLERANCE * max(1, limit / limit_for(group.actual.dtype)):
        problem = f"one value is out by {ratio:.1f} times its size plus the output's RMS"
        return Comparison(error, largest, limit, problem, f"in sample {sample}", "value")

    lead, sample = _largest_lost_lead(group)
    if lead > max(1, limit):
        problem = "a clear winner changed"
        return Comparison(error, largest, limit, problem, f"in sample {sample}", "winner")
    return Comparison(error, largest, limit, None, where, tiny=tiny)


def _worst_sample(group: "_Group") -> tuple[float, str]:
    """Rule 1. A sample's error is its RMS difference over its RMS, or over 3 standard deviations.

    A sample of one value has no RMS to speak of, so it is measured as rule 3 measures a value.
    """
    values_in_a_sample = group.expected[0].numel()
    if values_in_a_sample == 1:
        error, sample = _worst_value(group)
    else:
        samples = group.samples
        count = samples.values if group.is_low else torch.full_like(samples.rms, values_in_a_sample)
        without_offset = samples.rms.minimum(3 * samples.std)
        scale = torch.where(count >= MIN_VALUES_FOR_STD, without_offset, samples.rms)
        error, sample = samples.worst(samples.miss / scale.clamp(min=group.floor))
    return error, f"in sample {sample}" if error else ""


def _part_errors(group: "_Group") -> Iterator[tuple[float, str]]:
    """Rule 2. Yield the RMS differences of channels and tokens, each over its own RMS."""
    last_axis = group.expected.ndim - 1
    for axis in range(1, last_axis + 1):
        for channels in group.slices(axis, axis + 1):
            share, index = channels.worst(channels.miss / channels.rms.clamp(min=group.floor))
            if last_axis == 1:
                yield share, f"in channel {index}"
            else:
                yield share, f"at index {index} of axis {axis}"
    if last_axis == 1:
        return

    # A token is a row along the last axis, and counts as no smaller than its sample.
    tokens_in_a_sample = group.expected.shape[1:last_axis].numel()
    sample_rms = group.samples.rms.clamp(min=group.floor)
    for tokens in group.slices(0, last_axis):
        places = tokens.start + torch.arange(len(tokens.rms), device=sample_rms.device)
        scale = tokens.rms.maximum(sample_rms[places // tokens_in_a_sample])
        share, index = tokens.worst(tokens.miss / scale)
        sample, token = divmod(index, tokens_in_a_sample)
        yield share, f"in token {token} of sample {sample}"


def _worst_value(group: "_Group") -> tuple[float, int]:
    """Rule 3. Return the largest difference over (|expected| + RMS), and the sample it is in."""
    rms = max(group.rms, MIN_FLOOR)
    worst = (0.0, 0)
    blocks = _blocks(group.actual, group.block), _blocks(group.expected, group.block)
    for number, (actual, expected) in enumerate(zip(*blocks, strict=True)):
        block = group.measure(actual, expected)
        ratio, index = (block.miss / (block.expected.abs() + rms)).max(0)
        worst = max(worst, (float(ratio), number * group.block + int(index)))
    ratio_found, position = worst
    return ratio_found, position // group.expected[0].numel()


def _largest_lost_lead(group: "_Group") -> tuple[float, int]:
    """Rule 4. In a table of scores, find the largest lead that is lost, in standard deviations."""
    expected = group.expected
    if expected.ndim != 2:
        return 0.0, 0
    chosen = group.actual.argmax(1, keepdim=True).to(expected.device)
    best = expected.amax(1).double()
    leads = best - expected.gather(1, chosen)[:, 0].double()
    std = group.samples.std.to(expected.device)
    if expected.shape[1] < MIN_VALUES_FOR_STD:
        # Of two scores, the winner always leads by two standard deviations, however close they
        # are. So a lead must outlast rounding, and is set against a typical sample's spread too.
        leads = leads - 2 * max(group.step, FP16.eps) * best.abs()
        std = std.maximum(std.median())
    in_this_group = (best <= MASK_LEVEL) == group.is_low
    leads = leads.where(in_this_group, 0) / std.clamp(min=group.floor)
    lead, sample = leads.nan_to_num(0).max(0)
    return float(lead), int(sample)


def _compare_integers(actual: Tensor, expected: Tensor, mismatch: float) -> Comparison:
    """Rule 5. Integers must be equal, but for the share `mismatch`."""
    if actual.dtype != expected.dtype:  # PyTorch would compare FP16 with int64 in FP16
        wide = torch.float64 if actual.is_floating_point() else torch.int64
        actual = actual.to(wide)
        expected = expected.to(wide)
    if actual.isnan().any():
        return Comparison(math.inf, math.inf, mismatch, "the output is NaN", broken="finite")
    unequal = torch.atleast_1d(actual.to(expected.device) != expected)
    wrong = int(unequal.count_nonzero())
    share = wrong / max(unequal.numel(), 1)
    if share <= mismatch:
        return Comparison(share, 0.0, mismatch)
    problem = f"{wrong} of {unequal.numel()} integers are not equal, the first"
    first_sample = int(unequal.reshape(len(unequal), -1).any(1).nonzero()[0])
    return Comparison(share, math.inf, mismatch, problem, f"in sample {first_sample}", "exact")


def _non_finite(group: "_Group", limit: float) -> Comparison:
    side = "reference" if group.actual.isfinite().all() else "output"
    first_sample = int((~group.samples.largest.isfinite()).nonzero()[0])
    problem = f"the {side} is NaN or infinite"
    return Comparison(math.inf, math.inf, limit, problem, f"in sample {first_sample}", "finite")


def _blocks(x: Tensor, size: int) -> tuple[Tensor, ...]:
    return x.view(-1).split(size)


class _Block(NamedTuple):
    """Some values in FP64, with zeros in the places that are not compared."""

    compared: Tensor
    expected: Tensor
    difference: Tensor
    miss: Tensor  # the difference beyond one rounding step


class _Slices(NamedTuple):
    """Statistics of some neighboring slices, of which the first has the index `start`."""

    start: int
    values: Tensor  # how many are compared
    rms: Tensor  # of the reference
    std: Tensor  # of the reference
    miss: Tensor  # the RMS difference, beyond one rounding step
    largest: Tensor  # the largest absolute difference

    def worst(self, errors: Tensor) -> tuple[float, int]:
        error, index = errors.max(0)
        return float(error), self.start + int(index)


@dataclass
class _Group:
    """The ordinary values of an output, or its very low ones, beside their reference.

    They are measured a block at a time, so that memory stays small.
    """

    actual: Tensor
    expected: Tensor
    is_low: bool
    is_mask: bool = False  # the low values are one constant, beside values that are not masked

    @classmethod
    def split(cls, actual: Tensor, expected: Tensor) -> list[Self]:
        """Return the groups that the reference has. A mask would swamp the others' RMS."""
        ordinary = cls(actual, expected, is_low=False)
        lowest = math.inf
        highest = -math.inf
        low_count = 0
        for block in _blocks(expected, ordinary.block):
            low = block[block <= MASK_LEVEL]
            low_count += len(low)
            finite = low[low.isfinite()]
            if len(finite):
                lowest = min(lowest, float(finite.min()))
                highest = max(highest, float(finite.max()))
        if low_count == 0:
            return [ordinary]
        if low_count == expected.numel():
            return [cls(actual, expected, is_low=True)]
        # Adding a mask of -1e9 to scores leaves a trace of them in its last bits.
        is_constant = lowest > highest or math.isclose(lowest, highest, rel_tol=1e-5)
        return [ordinary, cls(actual, expected, is_low=True, is_mask=is_constant)]

    @property
    def block(self) -> int:
        return 16 * BLOCK if self.actual.is_cuda else BLOCK

    @cached_property
    def step(self) -> float:
        """One rounding step of the narrower type, as a share of a value."""
        return max(torch.finfo(self.actual.dtype).eps, torch.finfo(self.expected.dtype).eps)

    @cached_property
    def whole(self) -> _Slices:
        return next(self.slices(0, 0))

    @cached_property
    def samples(self) -> _Slices:
        _, *statistics = zip(*self.slices(0, 1), strict=True)
        return _Slices(0, *map(torch.cat, statistics))

    @property
    def rms(self) -> float:
        return float(self.whole.rms)

    @property
    def floor(self) -> float:
        """No denominator is smaller than this, so a dead channel and an empty mask pass."""
        return min(max(self.rms, MIN_FLOOR), MAX_FLOOR)

    def measure(self, actual: Tensor, expected: Tensor) -> _Block:
        """Compare some values with their reference, leaving out those of the other group."""
        actual = actual.double()
        expected = expected.to(actual.device).double()
        skipped = (expected <= MASK_LEVEL) != self.is_low
        skipped |= expected.isinf() & (actual == expected)
        if self.is_mask:
            skipped |= actual.isneginf()
            # A mask past FP16's range saturates, at whichever low number the backend has.
            skipped |= (expected <= FP16.min) & (actual <= MASK_LEVEL * (1 - self.step))
        actual = actual.masked_fill(skipped, 0)
        expected = expected.masked_fill(skipped, 0)
        difference = (actual - expected).abs()
        miss = (difference - self.step * expected.abs()).clamp(min=0)
        return _Block(~skipped, expected, difference, miss)

    def slices(self, first_axis: int, stop_axis: int) -> Iterator[_Slices]:
        """Measure one slice for each index of the axes from `first_axis` up to `stop_axis`."""
        shape = self.expected.shape
        outer = shape[:first_axis].numel()
        slices = shape[first_axis:stop_axis].numel()
        inner = shape[stop_axis:].numel()
        actual = self.actual.view(outer, slices, inner)
        expected = self.expected.view(outer, slices, inner)

        width = min(inner, self.block)
        height = min(slices, self.block // width)
        depth = self.block // (height * width)
        for top in range(0, slices, height):
            sums = torch.zeros((), dtype=torch.float64, device=actual.device)
            largest = torch.zeros_like(sums)
            for front, left in product(range(0, outer, depth), range(0, inner, width)):
                index = (
                    slice(front, front + depth),
                    slice(top, top + height),
                    slice(left, left + width),
                )
                block = self.measure(actual[index], expected[index])
                terms = [block.compared, block.expected, block.expected**2, block.miss**2]
                sums = sums + torch.stack([term.sum((0, 2)) for term in terms])
                largest = largest.maximum(block.difference.amax((0, 2)))
            mean, mean_square, mean_square_miss = sums[1:] / sums[0].clamp(min=1)
            std = (mean_square - mean**2).clamp(min=0).sqrt()
            yield _Slices(top, sums[0], mean_square.sqrt(), std, mean_square_miss.sqrt(), largest)
