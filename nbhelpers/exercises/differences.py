"""Saying, in a reader's terms, how an answer's value differs from the one that was wanted."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch

Array = torch.Tensor | np.ndarray
TOLERANCE = 2e-3  # relative: a little more than the rounding of FP16


def first_difference(given: object, wanted: object) -> str | None:
    """Say where two values first differ, and how.

    Args:
        given: The reader's value. An array will do for a number or a list.
        wanted: A tensor, a number, a text, or a list, tuple or dict of those.

    Returns:
        The difference in words, or None if they are the same.
    """
    unlike = f"it gave {describe(given)}, not {describe(wanted)}"
    if isinstance(wanted, torch.Tensor):
        if isinstance(given, Array) and _same_form(given, wanted):
            return _first_wrong_value(given, wanted)
        return unlike
    if isinstance(given, Array | np.generic):
        given = given.tolist()
    if isinstance(wanted, dict) and isinstance(given, dict):
        return _in_dicts(given, wanted) if given.keys() == wanted.keys() else unlike
    if isinstance(wanted, list | tuple) and isinstance(given, list | tuple):
        return _in_lists(given, wanted, unlike) if len(given) == len(wanted) else unlike
    if isinstance(wanted, float) and isinstance(given, Real):
        return None if math.isclose(given, wanted, rel_tol=TOLERANCE) else unlike
    return None if (given == wanted) is True else unlike


def _in_dicts(given: dict[str, object], wanted: dict[str, object]) -> str | None:
    for key, item in wanted.items():
        difference = first_difference(given[key], item)
        if difference:
            return f"for {key}, {difference}"
    return None


def _in_lists(given: Sequence[object], wanted: Sequence[object], unlike: str) -> str | None:
    """A list of plain values is clearest when shown whole, as `unlike` shows it."""
    for place, item in enumerate(wanted):
        difference = first_difference(given[place], item)
        if difference:
            return unlike if isinstance(item, Real | str) else f"in item {place}, {difference}"
    return None


def _same_form(given: Array, wanted: torch.Tensor) -> bool:
    """Say whether an array has the right shape and type. Any integer type will do for another."""
    if given.shape != wanted.shape:
        return False
    types = {str(x.dtype).removeprefix("torch.") for x in (given, wanted)}
    return len(types) == 1 or all("int" in name for name in types)


def _first_wrong_value(given: Array, wanted: torch.Tensor) -> str | None:
    close = torch.tensor(given.tolist()).double().isclose(wanted.double(), TOLERANCE, atol=1e-5)
    if close.all():
        return None
    at = tuple((~close).nonzero()[0].tolist())
    return f"at index {list(at)}, it gave {given[at]:.5g}, not {wanted[at]:.5g}"


def describe(value: object) -> str:
    """Give a value in full, but for an array, of which the type and shape are given."""
    if isinstance(value, Array | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Array):
        kind = str(value.dtype).removeprefix("torch.")
        if value.ndim == 1 and "int" in kind:
            return str(value.tolist())
        return f"{kind} values of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(describe, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"a {type(value).__name__}" if " at 0x" in repr(value) else repr(value)
