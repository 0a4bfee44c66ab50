"""The calls that a variant is checked on: private copies, and a second input unlike the first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

Call = tuple[Any, ...]


@dataclass(frozen=True)
class Case:
    """Inputs and the reference's output for them. Neither is ever handed out uncopied."""

    name: str
    inputs: Call
    expected: Any


def copied(value: Any) -> Any:
    """Copy every tensor and array in `value`, keeping its layout and its place in memory."""

    def copy(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item.copy("K")
        pinned = torch.cuda.is_initialized() and item.is_pinned()
        return item.detach().clone().pin_memory() if pinned else item.detach().clone()

    return tree_map_only((torch.Tensor, np.ndarray), copy, value)


def like(inputs: Call, given: Call) -> Call:
    """Return copies of `inputs` in the types and on the devices of `given`."""
    pairs = zip(inputs, given, strict=True)
    return copied(
        tuple(x.to(y) if torch.is_tensor(x) and torch.is_tensor(y) else x for x, y in pairs)
    )


def other_inputs(inputs: Call) -> Iterator[Call]:
    """Yield changed inputs of the same shapes, the most natural first."""
    if len(inputs) == 1 and isinstance(inputs[0], list | tuple):  # files or texts, perhaps
        yield (type(inputs[0])([*inputs[0][1:], *inputs[0][:1]]),)
    seeded = torch.Generator().manual_seed(0)

    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand(x.shape, generator=seeded).to(x)

    changes: list[Callable[[torch.Tensor], torch.Tensor]] = [
        lambda x: x.roll(1, 0) if x.ndim else x,  # other samples in each place
        lambda x: x.flip(-1) if x.ndim else x,  # a mirror image
        lambda x: x * (1 - noise(x) / 2) if x.is_floating_point() else x // 2 if _counts(x) else x,
        lambda x: noise(x) - x if x.is_floating_point() else x if _counts(x) else (x == 0).to(x),
    ]
    for change in changes:
        yield tree_map_only((torch.Tensor, np.ndarray), partial(_changed, change), inputs)


def _changed(change: Callable[[torch.Tensor], torch.Tensor], x: Any) -> Any:
    return change(x) if torch.is_tensor(x) else change(torch.tensor(x.copy())).numpy()


def resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Cut or repeat `x` to `shape`, so that its values stay real ones."""
    for axis in sorted(range(x.ndim), key=lambda axis: shape[axis] > x.shape[axis]):
        if shape[axis] != x.shape[axis]:
            x = x.index_select(axis, torch.arange(shape[axis], device=x.device) % x.shape[axis])
    return x.clone()


def _counts(x: torch.Tensor) -> bool:
    """Say whether whole numbers are ids or pixels, not a mask."""
    return not x.is_complex() and x.numel() > 0 and bool(x.max() > 1)
