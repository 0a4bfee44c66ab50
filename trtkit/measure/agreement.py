"""Comparing an output with its reference, whatever structure they have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import torch

from trtkit.errors import BadInput
from trtkit.measure.compare import Comparison, compare_tensors
from trtkit.measure.tensors import tensors_in

COMPARED = (torch.Tensor, str, bytes)  # the outputs that an engine or a pipeline can return
MAX_DEPTH = 20  # of objects inside objects, which may hold themselves


def compare(
    actual: Any, expected: Any, tolerance: float | None = None, *, mismatch: float = 0.0
) -> Comparison:
    """Check an output against its reference. The result is true if they agree.

    Both may be tensors, arrays, numbers or texts, in any tuples, lists and dicts. Each sample may
    differ by 1% of its size in FP32, 3% in FP16 and 10% in BF16, or by `tolerance`. Integers and
    texts must be equal, but for the share `mismatch`. The manual has the whole rule.

    The result has the `error`, says `where` it is, and raises with `require()` if it is too large.

    Example:

        compare(runner(x), model(x)).require()
    """
    if not (tolerance is None or tolerance >= 0) or not 0 <= mismatch <= 1:
        raise BadInput("tolerance must be at least 0, and mismatch a share from 0 to 1.")
    if not any(leaf.numel() if torch.is_tensor(leaf) else 1 for leaf in _leaves(expected)):
        raise BadInput("There is nothing to compare with: the reference holds no values.")
    parts = []
    for path, verdict in _walk(actual, expected, "", tolerance, mismatch):
        where = f"{verdict.where} {'of' if verdict.where else 'in'} output {path}".strip()
        parts.append(replace(verdict, where=where) if path else verdict)
    worst = max(parts, key=lambda part: part.severity)
    largest = max(part.max_abs_error for part in parts)
    return replace(worst, max_abs_error=largest, tiny=any(part.tiny for part in parts))


def _walk(
    actual: Any, expected: Any, path: str, tolerance: float | None, mismatch: float
) -> Iterator[tuple[str, Comparison]]:
    """Yield the place of each output, and its verdict."""
    both = actual, expected = _plain(actual), _plain(expected)
    same_class = type(actual) is type(expected)
    if all(isinstance(side, Mapping) for side in both):
        if actual.keys() != expected.keys():
            yield path, _misshapen(f"keys {list(actual)} where {list(expected)} were expected")
        for key in (key for key in expected if key in actual):
            yield from _walk(actual[key], expected[key], f"{path}[{key!r}]", tolerance, mismatch)
    elif all(map(_is_texts, both)):
        yield path, _texts(actual, expected, mismatch)
    elif all(map(torch.is_tensor, both)):
        yield path, compare_tensors(actual, expected, tolerance, mismatch)
    elif any(isinstance(side, Mapping | list | tuple) for side in both):
        if not (all(isinstance(s, list | tuple) for s in both) and len(actual) == len(expected)):
            # An engine returns a flat tuple, with no None and no objects such as a cache.
            actual, expected = ([v for v in _leaves(s) if isinstance(v, COMPARED)] for s in both)
        if len(actual) != len(expected):
            yield path, _misshapen(f"{len(actual)} outputs where {len(expected)} were expected")
            return
        for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            inner = f"{path}[{place}]" if len(expected) > 1 else path
            yield from _walk(ours, theirs, inner, tolerance, mismatch)
    elif any(map(torch.is_tensor, both)):
        got, wanted = (type(side).__name__ for side in both)
        yield path, _misshapen(f"{got} where {wanted} was expected")
    elif actual is expected or actual == expected:
        yield path, Comparison(0.0, 0.0, 0.0)
    elif same_class and hasattr(expected, "__dict__") and path.count("[") < MAX_DEPTH:
        yield from _walk(vars(actual), vars(expected), path, tolerance, mismatch)
    else:
        problem = f"{actual!r:.80} where {expected!r:.80} was expected"
        yield path, Comparison(1.0, math.inf, 0.0, problem, broken="exact")


def _texts(actual: Sequence[str], expected: Sequence[str], mismatch: float) -> Comparison:
    if len(actual) != len(expected):
        return _misshapen(f"{len(actual)} texts where {len(expected)} were expected")
    wrong = [pair for pair in zip(actual, expected, strict=True) if pair[0] != pair[1]]
    if (share := len(wrong) / len(expected)) <= mismatch:
        return Comparison(share, 0.0, mismatch)
    first = "{!r} where {!r} was expected".format(*wrong[0])
    problem = f"{len(wrong)} of {len(expected)} texts, such as {first}"
    return Comparison(share, math.inf, mismatch, problem, broken="exact")


def _misshapen(problem: str) -> Comparison:
    return Comparison(math.inf, math.inf, 0.0, problem, broken="form")


def _plain(value: Any) -> Any:
    """Turn arrays, numbers and lists of numbers into tensors, and a dataclass into a dict."""
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping | type):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    items = value if isinstance(value, list | tuple) else [value]
    if items and all(isinstance(item, Number | np.bool_) for item in items):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        return tensors_in(value)[0] if value.dtype.kind in "biufc" else value.tolist()
    return value


def _leaves(value: Any) -> list[Any]:
    value = _plain(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [] if value is None else [value]


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and {isinstance(item, str) for item in value} == {True}
