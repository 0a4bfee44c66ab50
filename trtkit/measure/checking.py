"""The checks on one variant's answers, and how much of a difference a task metric can excuse."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from trtkit.errors import BadInput, brief
from trtkit.measure.agreement import compare
from trtkit.measure.compare import Comparison
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, Case, copied, like, other_inputs

# Calls of the timed input. Kernels that overlap on a GPU spoil only some calls.
CALLS_ON_A_GPU = 25
CALLS_ON_A_CPU = 10
EXCUSABLE = 0.5  # the error that a metric excuses on calls that it did not score


class Finding(NamedTuple):
    """How one call's output compared with the reference's."""

    comparison: Comparison
    case: Case


@dataclass
class Check:
    """Collects how one variant does on each case.

    Attributes:
        fn: The variant.
        inputs: The timed call, in the types and on the devices that `fn` takes.
        tolerance: As for `compare`.
        mismatch: As for `compare`.
        first: The timed call's case.
        first_output: A copy of what `fn` returned for it.
        findings: One for each call so far.
        names: What has been checked, in words.
        excused: The cases that passed, but not by being close everywhere.
        stale: How `fn` was seen to give an answer left over from another call, if it was.
    """

    fn: Callable[..., object]
    inputs: Call
    tolerance: float | None
    mismatch: float
    first: Case
    first_output: object
    findings: list[Finding] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)
    stale: str | None = None

    def repeated_calls(self) -> None:
        """Check the timed input, a stated number of times."""
        on_a_gpu = any(x.is_cuda for x in tensors_in(self.first_output))
        calls = CALLS_ON_A_GPU if on_a_gpu else CALLS_ON_A_CPU
        first_comparison = self._record(self.first, self.first_output)
        for _ in range(calls - 1):
            output = self.fn(*copied(self.inputs))
            if _is_identical(output, self.first_output):  # far quicker than comparing again
                self.findings.append(Finding(first_comparison, self.first))
            else:
                self._record(self.first, output)
        self.names.append(self.first.name)

    def another_case(self, case: Case) -> None:
        """Check one more call, and tell a wrong answer from one left over from the timed input."""
        try:
            output = self.fn(*like(case.inputs, self.inputs))
        except Exception as error:  # any backend may raise anything
            # An engine may refuse, by name, a made-up value outside the range that it was given.
            is_fair_refusal = bool(case.varied) and isinstance(error, BadInput)
            if not is_fair_refusal:
                failed = Comparison(math.inf, math.inf, 0, brief(error), broken="form")
                self.findings.append(Finding(failed, case))
            return

        self.names.append(case.name)
        if self._record(case, output):
            return
        if self._is_the_first_output(output):
            self.stale = f"on {case.name} it gives its answer to the first"
            return
        if not case.padded or self.fatal:
            return
        unpadded = self._outside_padding(case, output)
        if unpadded:
            self.findings[-1] = Finding(unpadded, case)
            self.excused.append(case.name)

    def follows_its_input(self) -> None:
        """With no reference to ask, check that the output changes with the input, and back."""
        has_run = False
        has_changed = False
        for other in other_inputs(self.inputs):
            if other is self.inputs or has_changed:
                break
            with suppress(Exception):  # the changed input may not be a valid one
                self.fn(*copied(other))  # an answer that lags one call behind catches up
                has_changed = not self._is_the_first_output(self.fn(*copied(other)))
                has_run = True

        if not has_changed:
            if has_run:
                self.stale = "its output does not follow its input"
            return
        self.names.append("that a second input changes its output")
        was_right = bool(self.findings[-1].comparison)
        if was_right and not self._record(self.first, self.fn(*copied(self.inputs))):
            self.stale = "it is wrong after another input"

    def excuse(self) -> None:
        """Once a metric has passed, let pass each call that is not far worse than the timed one."""
        limit = max(EXCUSABLE, 2 * self.findings[0].comparison.error)
        differing = [finding for finding in self.findings if not finding.comparison]
        too_far = {case.name for comparison, case in differing if comparison.error > limit}
        for name in dict.fromkeys(finding.case.name for finding in differing):
            if name not in too_far:
                self.excused.append(name)

    @property
    def worst(self) -> Finding:
        """The largest error that counts against the variant, or else the largest of all."""
        failures = [finding for finding in self.findings if self._counts_against(finding)]
        return max(failures or self.findings, key=lambda finding: finding.comparison.severity)

    @property
    def fatal(self) -> bool:
        """Whether it gave a stale answer, NaN, a wrong shape or an error, which nothing excuses."""
        if self.stale:
            return True
        return any(math.isinf(finding.comparison.error) for finding in self.findings)

    @property
    def failure(self) -> str | None:
        """Why the variant fails, if it does."""
        worst = self.worst
        comparison = worst.comparison
        if self.stale and not math.isinf(comparison.error):
            return f"DIFFERS: {self.stale}. Look for a buffer or a constant that is kept"
        if not self._counts_against(worst):
            return None
        if worst.case is self.first:
            return repr(comparison)
        return repr(replace(comparison, where=f"{comparison.where} on {worst.case.name}".strip()))

    def _counts_against(self, finding: Finding) -> bool:
        return not finding.comparison and finding.case.name not in self.excused

    def _record(self, case: Case, output: object) -> Comparison:
        comparison = self._compare(output, case.expected)
        self.findings.append(Finding(comparison, case))
        return comparison

    def _compare(self, output: object, expected: object) -> Comparison:
        return compare(output, expected, self.tolerance, mismatch=self.mismatch)

    def _is_the_first_output(self, output: object) -> bool:
        return bool(compare(output, self.first_output, tolerance=0))

    def _outside_padding(self, case: Case, output: object) -> Comparison | None:
        """Compare only where there is no padding, since two right models may differ in it.

        Returns:
            The worst comparison, if every output that differs followed the change and agrees on
            the first half of one of its axes. Otherwise None.
        """
        halves = []
        outputs = zip(
            tensors_in(output),
            tensors_in(self.first_output),
            tensors_in(case.expected),
            strict=False,
        )
        for actual, before, expected in outputs:
            if expected.numel() == 0 or self._compare(actual, expected):
                continue
            if compare(actual, before):
                return None
            half = self._agreeing_half(actual, expected)
            if half is None:
                return None
            halves.append(half)
        return max(halves, key=lambda half: half.severity, default=None)

    def _agreeing_half(self, actual: Tensor, expected: Tensor) -> Comparison | None:
        for axis in range(1, expected.ndim):
            half = self._compare(actual.chunk(2, axis)[0], expected.chunk(2, axis)[0])
            if half:
                return half
        return None


def _is_identical(output: object, earlier: object) -> bool:
    """Say whether two outputs surely have the same structure, types and values."""
    values, structure = tree_flatten(output)
    earlier_values, earlier_structure = tree_flatten(earlier)
    if structure != earlier_structure:
        return False
    return all(map(_is_same_value, values, earlier_values))


def _is_same_value(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        is_comparable = one.dtype == other.dtype and one.device == other.device
        return is_comparable and torch.equal(one, other)
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        is_comparable = one.dtype == other.dtype and not one.dtype.hasobject
        return is_comparable and np.array_equal(one, other)
    # Any other object is not copied, so it may have changed in place.
    is_immutable = one is None or isinstance(one, str | bytes | int | float)
    return is_immutable and type(one) is type(other) and one == other
