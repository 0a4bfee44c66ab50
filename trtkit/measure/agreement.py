"""Comparing an output with its reference, whatever structure they have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Number
from typing import NamedTuple, TypeGuard

import numpy as np
from torch import Tensor

from trtkit.errors import BadInput
from trtkit.measure.compare import Comparison, compare_tensors
from trtkit.measure.tensors import as_tensor, items_of

MAX_DEPTH = 20  # of objects inside objects, which may hold themselves


def compare(
    actual: object, expected: object, tolerance: float | None = None, *, mismatch: float = 0.0
) -> Comparison:
    """Check an output against its reference.

    Args:
        actual: Tensors, arrays, numbers or texts, in any tuples, lists, dicts and dataclasses.
        expected: The reference's output, in the same structure or in the same order.
        tolerance: The relative error allowed in each sample. By default it is 1% of the sample's
            RMS in FP32, 3% in FP16 and 10% in BF16. The manual has the whole rule.
        mismatch: The share of integers and texts that may differ.

    Returns:
        The outcome for the worst output, which is true if they all agree. It has the `error`,
        says `where` it is, and raises with `require()` if it is too large.

    Raises:
        BadInput: If a limit is out of range, or the reference holds no values.

    Example:
        ```python
        compare(runner(x), model(x)).require()
        ```
    """
    is_valid_tolerance = tolerance is None or tolerance >= 0
    if not is_valid_tolerance or not 0 <= mismatch <= 1:
        raise BadInput("tolerance must be at least 0, and mismatch a share from 0 to 1.")
    if not _has_values(expected):
        raise BadInput("There is nothing to compare with: the reference holds no values.")

    walk = _Walk(tolerance, mismatch)
    parts = [output.placed() for output in walk.any_values(actual, expected, path="")]
    worst = max(parts, key=lambda part: part.severity)
    return replace(
        worst,
        max_abs_error=max(part.max_abs_error for part in parts),
        tiny=any(part.tiny for part in parts),
    )


class _Output(NamedTuple):
    """The outcome for one output, and its place in the structure, such as `[0]['boxes']`."""

    path: str
    outcome: Comparison

    def placed(self) -> Comparison:
        if not self.path:
            return self.outcome
        if self.outcome.where:
            return replace(self.outcome, where=f"{self.outcome.where} of output {self.path}")
        return replace(self.outcome, where=f"in output {self.path}")


@dataclass(frozen=True)
class _Walk:
    """Walks two structures side by side, and yields the outcome for each output."""

    tolerance: float | None
    mismatch: float

    def any_values(self, actual: object, expected: object, path: str) -> Iterator[_Output]:
        actual = _plain(actual)
        expected = _plain(expected)
        if isinstance(actual, Mapping) and isinstance(expected, Mapping):
            yield from self._mappings(actual, expected, path)
        elif _is_texts(actual) and _is_texts(expected):
            yield _Output(path, self._texts(actual, expected))
        elif isinstance(actual, Tensor) and isinstance(expected, Tensor):
            yield _Output(path, compare_tensors(actual, expected, self.tolerance, self.mismatch))
        elif _is_container(actual) or _is_container(expected):
            yield from self._in_order(actual, expected, path)
        elif isinstance(actual, Tensor) or isinstance(expected, Tensor):
            problem = f"{type(actual).__name__} where {type(expected).__name__} was expected"
            yield _Output(path, _misshapen(problem))
        else:
            yield from self._objects(actual, expected, path)

    def _mappings(self, actual: Mapping, expected: Mapping, path: str) -> Iterator[_Output]:
        if actual.keys() != expected.keys():
            problem = f"keys {list(actual)} where {list(expected)} were expected"
            yield _Output(path, _misshapen(problem))
        for key in expected:
            if key in actual:
                yield from self.any_values(actual[key], expected[key], f"{path}[{key!r}]")

    def _in_order(self, actual: object, expected: object, path: str) -> Iterator[_Output]:
        if _is_sequence(actual) and _is_sequence(expected) and len(actual) == len(expected):
            ours = actual
            theirs = expected
        else:
            ours = _as_an_engine_returns(actual)
            theirs = _as_an_engine_returns(expected)
        if len(ours) != len(theirs):
            problem = f"{len(ours)} outputs where {len(theirs)} were expected"
            yield _Output(path, _misshapen(problem))
            return
        for place, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            inner_path = f"{path}[{place}]" if len(theirs) > 1 else path
            yield from self.any_values(one, other, inner_path)

    def _objects(self, actual: object, expected: object, path: str) -> Iterator[_Output]:
        if actual is expected or actual == expected:
            yield _Output(path, Comparison(0.0, 0.0, 0.0))
            return
        can_be_opened = type(actual) is type(expected) and hasattr(expected, "__dict__")
        if can_be_opened and path.count("[") < MAX_DEPTH:
            yield from self.any_values(vars(actual), vars(expected), path)
            return
        problem = f"{actual!r:.80} where {expected!r:.80} was expected"
        yield _Output(path, Comparison(1.0, math.inf, 0.0, problem, broken="exact"))

    def _texts(self, actual: Sequence[str], expected: Sequence[str]) -> Comparison:
        if len(actual) != len(expected):
            return _misshapen(f"{len(actual)} texts where {len(expected)} were expected")
        wrong = [place for place, text in enumerate(expected) if actual[place] != text]
        share = len(wrong) / len(expected)
        if share <= self.mismatch:
            return Comparison(share, 0.0, self.mismatch)
        first = f"{actual[wrong[0]]!r} where {expected[wrong[0]]!r} was expected"
        problem = f"{len(wrong)} of {len(expected)} texts, such as {first}"
        return Comparison(share, math.inf, self.mismatch, problem, broken="exact")


def _misshapen(problem: str) -> Comparison:
    return Comparison(math.inf, math.inf, 0.0, problem, broken="form")


def _plain(value: object) -> object:
    """Turn arrays, numbers and lists of numbers into tensors, and a dataclass into a dict."""
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if _is_numbers(value):
        value = np.asarray(value)
    if not isinstance(value, np.ndarray):
        return value
    return as_tensor(value) if value.dtype.kind in "biufc" else value.tolist()


def _parts(value: object) -> Iterator[object]:
    """Yield all that can be compared: unlike `tensors_in`, texts, numbers and objects too."""
    value = _plain(value)
    items = items_of(value)
    if items is not None:
        for item in items:
            yield from _parts(item)
    elif value is not None:
        yield value


def _has_values(value: object) -> bool:
    return any(not isinstance(part, Tensor) or part.numel() > 0 for part in _parts(value))


def _as_an_engine_returns(value: object) -> Sequence[object]:
    """Flatten an output, leaving out None and objects such as a cache."""
    return [part for part in _parts(value) if isinstance(part, Tensor | str | bytes)]


def _is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, list | tuple)


def _is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _is_numbers(value: object) -> bool:
    items = value if _is_sequence(value) else [value]
    return len(items) > 0 and all(isinstance(item, Number | np.bool_) for item in items)


def _is_texts(value: object) -> TypeGuard[Sequence[str]]:
    return _is_sequence(value) and len(value) > 0 and all(isinstance(item, str) for item in value)
