"""Comparing an output with its reference."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from nbhelpers.errors import BadInput, WrongAnswer
from nbhelpers.measuring.tensors import tensors_in

# FP32 leaves room for TF32, which GPUs use by default and which rounds as FP16 does.
TOLERANCES = {torch.float16: 3e-2, torch.bfloat16: 1e-1}
DEFAULT_TOLERANCE = 1e-2


@dataclass(frozen=True, repr=False)
class Agreement:
    """How far an output is from its reference. True where it is within the tolerance."""

    error: float
    max_abs_error: float
    tolerance: float
    problem: str | None = None

    def __bool__(self) -> bool:
        return self.problem is None and self.error <= self.tolerance

    def require(self) -> Self:
        """Raise WrongAnswer unless the outputs agree."""
        if not self:
            raise WrongAnswer(repr(self))
        return self

    def __repr__(self) -> str:
        if self.problem:
            return f"DIFFERS: {self.problem}"
        return (
            f"{'agrees' if self else 'DIFFERS'}: relative error {self.error:.1e} "
            f"(limit {self.tolerance:g}), largest difference {self.max_abs_error:.1e}"
        )


def compare(actual: Any, expected: Any, tolerance: float | None = None) -> Agreement:
    """Compare tensors, arrays, or tuples and dicts of them; or two lists of strings.

    The error is that of the worst sample, ||actual - expected|| / ||expected||, so one wrong row in
    a large batch is not averaged away. Integers and strings must be equal. NaN never agrees.
    """
    if _is_text(actual) and _is_text(expected):
        return _compare_text(actual, expected)
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return _mismatch(f"keys {list(actual)} where {list(expected)} were expected")
        actual = [actual[key] for key in expected]
    ours, theirs = tensors_in(actual), tensors_in(expected)
    if not any(tensor.numel() for tensor in theirs):
        raise BadInput("There is nothing to compare with: the reference holds no values.")
    if len(ours) != len(theirs):
        return _mismatch(f"{len(ours)} outputs where {len(theirs)} were expected")
    if tolerance is None:
        tolerance = max(TOLERANCES.get(tensor.dtype, DEFAULT_TOLERANCE) for tensor in ours)
    parts = [_compare_pair(a, e, tolerance) for a, e in zip(ours, theirs, strict=True)]
    problem = next((part.problem for part in parts if part.problem), None)
    return Agreement(
        max(p.error for p in parts), max(p.max_abs_error for p in parts), tolerance, problem
    )


def _mismatch(problem: str) -> Agreement:
    return Agreement(math.inf, math.inf, 0.0, problem)


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)


def _compare_text(actual: list[str], expected: list[str]) -> Agreement:
    if len(actual) != len(expected):
        return _mismatch(f"{len(actual)} texts where {len(expected)} were expected")
    wrong = [(a, e) for a, e in zip(actual, expected, strict=True) if a != e]
    if wrong:
        first = "{!r} where {!r} was expected".format(*wrong[0])
        return _mismatch(f"{len(wrong)} of {len(expected)} texts, such as {first}")
    return Agreement(0.0, 0.0, 0.0)


def _compare_pair(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> Agreement:
    if actual.shape != expected.shape:
        return _mismatch(f"shape {tuple(actual.shape)} where {tuple(expected.shape)} was expected")
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        wrong = int((actual != expected).sum())
        if wrong:
            return _mismatch(f"{wrong} of {expected.numel()} whole numbers are not equal")
        return Agreement(0.0, 0.0, tolerance)

    wide = torch.complex128 if expected.is_complex() else torch.float64
    rows = len(expected) if expected.ndim > 1 else 1
    actual, expected = actual.to(wide).reshape(rows, -1), expected.to(wide).reshape(rows, -1)
    same_infinity = expected.isinf() & (actual == expected)  # masked scores, for one
    actual, expected = actual.masked_fill(same_infinity, 0), expected.masked_fill(same_infinity, 0)
    for name, values in (("output", actual), ("reference", expected)):
        if bad := int((~values.isfinite()).sum()):
            return _mismatch(f"{bad} of the {name}'s {values.numel()} values are NaN or infinite")

    difference = actual - expected
    sizes = expected.norm(dim=1)
    # A sample whose reference is near zero is judged against a typical one.
    scale = sizes.clamp(min=max(float(sizes.mean()), 1e-30))
    error = float((difference.norm(dim=1) / scale).max())
    return Agreement(error, float(difference.abs().max()), tolerance)
