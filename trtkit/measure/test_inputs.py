"""The calls that a variant is checked on: private copies, and inputs unlike the first.

A changed input has to be one that the model takes. On a GPU an index out of range ends the process,
and a row that is all padding has no right answer. So integers only shrink, and a mask keeps both
ends of a row or loses only its last quarter.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from trtkit.measure.tensors import tensors_in

Call = tuple[Any, ...]


@dataclass(frozen=True)
class Case:
    """Inputs and the reference's output for them. Neither is ever handed out uncopied."""

    name: str
    inputs: Call
    expected: Any
    varied: tuple[str, ...] = ()  # the inputs that were changed, to make it from the timed one
    effect: float = 0.0  # how far that moved the reference's answer
    padded: bool = False  # a mask or lengths that hid nothing now hide something


def copied(value: Any) -> Any:
    """Copy every tensor and array in `value`, keeping its layout and its place in memory."""

    def copy(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item.copy("K")
        pinned = torch.cuda.is_initialized() and item.is_pinned()
        return item.detach().clone().pin_memory() if pinned else item.detach().clone()

    return tree_map_only((Tensor, np.ndarray), copy, value)


def like(inputs: Call, given: Call) -> Call:
    """Return copies of `inputs` in the types and on the devices of `given`."""
    pairs = zip(inputs, given, strict=True)
    return copied(
        tuple(x.to(y) if torch.is_tensor(x) and torch.is_tensor(y) else x for x, y in pairs)
    )


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeat `x` to `shape`, so that its values stay real ones."""
    for axis in sorted(range(x.ndim), key=lambda axis: shape[axis] > x.shape[axis]):
        if shape[axis] != x.shape[axis]:
            x = x.index_select(axis, torch.arange(shape[axis], device=x.device) % x.shape[axis])
    return x.clone()


def separate_inputs(inputs: Call) -> tuple[list[Any], Callable[[list[Any]], Call]]:
    """List each tensor, number and list of files, with a function that puts such a list back."""

    def is_plain_list(value: Any) -> bool:
        return value is not inputs and isinstance(value, list | tuple) and not tensors_in(value)

    values, structure = tree_flatten(inputs, is_plain_list)
    return values, lambda changed: tree_unflatten(changed, structure)


def other_inputs(inputs: Call, only: Container[int] | None = None) -> Iterator[Call]:
    """Yield up to three calls of the same shapes with other values, the most natural first.

    `only` gives the places of the inputs to change. If none can be, it yields `inputs` itself.
    """
    values, assemble = separate_inputs(inputs)
    batch = next((len(x) for x in tensors_in(inputs) if x.ndim), 0)
    choices = [
        _variations(value, batch) if only is None or place in only else []
        for place, value in enumerate(values)
    ]
    if not any(choices):
        yield inputs
    for turn in range(max(map(len, choices), default=0)):
        pairs = zip(choices, values, strict=True)
        yield assemble([each[turn % len(each)] if each else value for each, value in pairs])


def _variations(value: Any, batch: int) -> list[Any]:
    if type(value) in (list, tuple) and value[1:]:  # files or texts, perhaps
        return [value[1:] + value[:1]]
    if type(value) in (int, float):
        return [x.item() for x in _variations(np.array(value), batch)]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return [x.numpy() for x in _variations(tensors_in(value)[0], batch)]
    if not torch.is_tensor(value) or not value.numel():
        return []
    changed = [0.8 * value] if value.is_complex() else _other_values(value.detach(), batch)
    return [x.to(value.dtype) for x in changed if not torch.equal(x.to(value.dtype), value)]


def _other_values(given: Tensor, batch: int) -> list[Tensor]:
    """Tell from its values what kind of input this is, and change it as that kind allows."""
    is_float = given.is_floating_point()
    x = given.to(torch.promote_types(given.dtype, torch.float32)) if is_float else given.long()
    low, high = x.min(), x.max()
    if low == high and low in (0, 1):
        return _with_padding(x, is_index=not is_float and given.dtype != torch.bool)
    moved = x
    if x.ndim and len(x) == batch:  # other samples in each place, and only half of them
        moved = x[(1 + torch.arange(batch) % max(batch // 2, 2)) % batch]
    if 0 in (low, high) and ((x == low) | (x == high)).all():  # a mask
        narrow = x[..., (2 * torch.arange(x.shape[-1])).clamp(max=x.shape[-1] - 1)]
        return [moved, narrow.where((narrow != narrow[..., :1]).any(-1, keepdim=True), x)]
    if given.dtype == torch.uint8:  # pixels
        return [moved, moved.flip(-1), low + high - x]
    if not is_float or (low >= 0 and (x == x.round()).all()):  # ids, lengths or counts
        smaller = torch.where(x > 1, x * 3 // 4, x)
        if low == high and x.ndim:
            smaller[1::2] = high
        return [moved, smaller]
    faded = moved * torch.where(moved > 0, 0.8, 0.6)  # moves the mean, the spread and both ends
    return [faded, faded.flip(-1), low + high - x]


def _with_padding(x: Tensor, is_index: bool) -> list[Tensor]:
    """Change all ones or all zeros: flip the last quarter of every other sample."""
    if is_index and not x.any() and torch.cuda.is_initialized():
        return []  # a table may have no row 1, and only a CPU survives finding that out
    axes = [axis for axis, size in enumerate(x.shape) if size > 1 and (axis or x.ndim == 1)]
    if not axes and x.is_floating_point():
        return [0.25 + x / 2]
    if not axes:
        return [1 - x] if x.ndim < 2 else []  # a flag; or a mask of one token, which must stay
    changed = x.clone()
    samples = changed[::2] if x.ndim > 1 else changed
    samples.movedim(axes[-1], 0)[x.shape[axes[-1]] * 3 // 4 :] = 1 - x.max()
    return [changed, (x + changed) / 2] if x.is_floating_point() else [changed]
