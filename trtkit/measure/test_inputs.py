"""The calls that a variant is checked on: private copies, and inputs unlike the first.

A changed input has to be one that the model takes. On a GPU an index out of range ends the process,
and a row that is all padding has no right answer. So integers only shrink, and a mask keeps both
ends of a row or loses only its last quarter.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from trtkit.measure.tensors import as_tensor, tensors_in

Call = tuple[Any, ...]  # a model's positional arguments, which may be anything
T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    """Inputs, and the reference's output for them. Neither is ever handed out uncopied.

    Attributes:
        name: What a row calls it.
        inputs: The call.
        expected: The reference's output.
        varied: The inputs that were changed, to make it from the timed call.
        effect: How far that moved the reference's output.
        padded: Whether a mask or lengths that hid nothing now hide something.
    """

    name: str
    inputs: Call
    expected: object
    varied: tuple[str, ...] = ()
    effect: float = 0.0
    padded: bool = False


def copied(value: T) -> T:
    """Copy every tensor and array in a structure.

    Args:
        value: A call or an output.

    Returns:
        The same structure. Each copy keeps its layout and its device, and is pinned if it was.
    """
    return tree_map_only((Tensor, np.ndarray), _copy, value)


def _copy(item: Tensor | np.ndarray) -> Tensor | np.ndarray:
    if isinstance(item, np.ndarray):
        return item.copy("K")
    clone = item.detach().clone()
    if torch.cuda.is_initialized() and item.is_pinned():
        return clone.pin_memory()
    return clone


def like(inputs: Call, given: Call) -> Call:
    """Convert a call for a variant that takes other types or devices.

    Args:
        inputs: The call to convert.
        given: A call that the variant takes.

    Returns:
        Copies of `inputs`, in the types and on the devices of `given`.
    """
    converted = []
    for value, example in zip(inputs, given, strict=True):
        both_are_tensors = isinstance(value, Tensor) and isinstance(example, Tensor)
        converted.append(value.to(example) if both_are_tensors else value)
    return copied(tuple(converted))


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeat a tensor, so that its values stay real ones.

    Args:
        x: An example.
        shape: The shape wanted, of the same rank.

    Returns:
        A new tensor of that shape.
    """
    shrinking = [axis for axis in range(x.ndim) if shape[axis] < x.shape[axis]]
    growing = [axis for axis in range(x.ndim) if shape[axis] > x.shape[axis]]
    for axis in shrinking + growing:  # in this order, it is never larger than at either end
        indices = torch.arange(shape[axis], device=x.device) % x.shape[axis]
        x = x.index_select(axis, indices)
    return x.clone()


def separate_inputs(inputs: Call) -> tuple[list[object], TreeSpec]:
    """Take a call apart into the inputs that can be changed one at a time.

    Args:
        inputs: A call.

    Returns:
        Each tensor, number and list of files or texts; and the structure, for `tree_unflatten`.
    """

    def is_list_without_tensors(value: object) -> bool:
        if value is inputs or not isinstance(value, list | tuple):
            return False
        return not tensors_in(value)

    return tree_flatten(inputs, is_list_without_tensors)


def other_inputs(inputs: Call, only: Container[int] | None = None) -> Iterator[Call]:
    """Make calls of the same shapes, with other values.

    Args:
        inputs: A call.
        only: The places, among `separate_inputs`, of the inputs to change. By default all are.

    Yields:
        Up to three calls, the most natural first. If no input can be changed, `inputs` itself.
    """
    values, structure = separate_inputs(inputs)
    batch = next((len(x) for x in tensors_in(inputs) if x.ndim), 0)
    variations = {}
    for place, value in enumerate(values):
        if only is None or place in only:
            variations[place] = _variations(value, batch)

    turns = max((len(choices) for choices in variations.values()), default=0)
    if turns == 0:
        yield inputs
    for turn in range(turns):
        changed = list(values)
        for place, choices in variations.items():
            if choices:
                changed[place] = choices[turn % len(choices)]
        yield tree_unflatten(changed, structure)


def _variations(value: object, batch: int) -> Sequence[object]:
    """Return other values of one input, in its own Python type."""
    if isinstance(value, Tensor):
        return perturb(value, batch)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return [x.numpy() for x in perturb(as_tensor(value), batch)]
    if type(value) in (int, float):
        return [x.item() for x in perturb(as_tensor(np.array(value)), batch)]
    if (type(value) is list or type(value) is tuple) and len(value) > 1:  # files or texts, perhaps
        rotated = [*value[1:], value[0]]
        return [type(value)(rotated)]
    return []


def perturb(given: Tensor, batch: int) -> list[Tensor]:
    """Tell from its values what kind of input this is, and change it as that kind allows.

    Args:
        given: One input.
        batch: The call's batch size. If the first axis has it, samples change places too.

    Returns:
        Up to three tensors of the same shape and type, each unlike `given`.
    """
    if given.numel() == 0:
        return []
    candidates = [x.to(given.dtype) for x in _candidates(given.detach(), batch)]
    return [x for x in candidates if not torch.equal(x, given)]


def _candidates(given: Tensor, batch: int) -> list[Tensor]:
    if given.is_complex():
        return [0.8 * given]
    if given.is_floating_point():
        x = given.to(torch.promote_types(given.dtype, torch.float32))
    else:
        x = given.long()

    if is_all_ones_or_zeros(x):
        may_be_an_index = not given.is_floating_point() and given.dtype != torch.bool
        return add_padding(x, may_be_an_index)
    moved = _with_samples_moved(x, batch)
    if is_mask(x):
        return [moved, perturb_mask(x)]
    if given.dtype == torch.uint8:  # pixels
        return [moved, moved.flip(-1), _inverted(x)]
    if is_ids(x):
        return [moved, perturb_ids(x)]
    faded = perturb_floats(moved)
    return [faded, faded.flip(-1), _inverted(x)]


def is_all_ones_or_zeros(x: Tensor) -> bool:
    """Say whether this may be a mask that hides nothing, or a flag."""
    return bool((x == 0).all() or (x == 1).all())


def is_mask(x: Tensor) -> bool:
    """Say whether a tensor holds only zeros and one other value, such as 1 or -inf."""
    low = x.min()
    high = x.max()
    if low != 0 and high != 0:
        return False
    return bool(((x == low) | (x == high)).all())


def is_ids(x: Tensor) -> bool:
    """Say whether a tensor may hold ids, lengths or counts, even as floats."""
    if not x.is_floating_point():
        return True
    return bool(x.min() >= 0 and (x == x.round()).all())


def perturb_mask(x: Tensor) -> Tensor:
    """Squeeze each row of a mask into its first half, and fill the rest with its last value.

    A row stays as it was if it would become all one value, which might be all padding.
    """
    length = x.shape[-1]
    every_other = (2 * torch.arange(length)).clamp(max=length - 1)
    squeezed = x[..., every_other]
    has_both_values = (squeezed != squeezed[..., :1]).any(-1, keepdim=True)
    return squeezed.where(has_both_values, x)


def perturb_ids(x: Tensor) -> Tensor:
    """Shrink ids or lengths by a quarter, but for 0 and 1. Equal lengths become unequal."""
    smaller = torch.where(x > 1, x * 3 // 4, x)
    if x.ndim > 0 and x.min() == x.max():
        smaller[1::2] = x.max()
    return smaller


def perturb_floats(x: Tensor) -> Tensor:
    """Fade the two signs unequally, which moves the mean, the spread and both extremes."""
    return x * torch.where(x > 0, 0.8, 0.6)


def add_padding(x: Tensor, may_be_an_index: bool) -> list[Tensor]:
    """Change all ones or all zeros, by flipping the last quarter of every other sample.

    Args:
        x: A tensor of ones, or of zeros.
        may_be_an_index: Whether the model may look its values up in a table.

    Returns:
        Up to two changed tensors. None at all, if no change is safe.
    """
    if may_be_an_index and not x.any() and torch.cuda.is_initialized():
        return []  # a table may have no row 1, and only a CPU survives finding that out
    first_axis = 0 if x.ndim == 1 else 1  # the batch is not padded, unless it is all there is
    long_axes = [axis for axis in range(first_axis, x.ndim) if x.shape[axis] > 1]
    if not long_axes:
        return _perturb_lone_values(x)

    axis = long_axes[-1]
    last_quarter = slice(x.shape[axis] * 3 // 4, None)
    changed = x.clone()
    samples = changed[::2] if x.ndim > 1 else changed
    samples.movedim(axis, 0)[last_quarter] = 1 - x.max()
    if x.is_floating_point():  # it may be a divisor, so offer a change that stays clear of 0
        return [changed, (x + changed) / 2]
    return [changed]


def _perturb_lone_values(x: Tensor) -> list[Tensor]:
    if x.is_floating_point():
        return [0.25 + x / 2]
    if x.ndim < 2:  # a flag
        return [1 - x]
    return []  # a mask of one token, which must stay


def _with_samples_moved(x: Tensor, batch: int) -> Tensor:
    """Put another sample in each place, using only half of them, so batch statistics move too."""
    if x.ndim == 0 or len(x) != batch:
        return x
    samples_used = max(batch // 2, 2)
    sources = (1 + torch.arange(batch) % samples_used) % batch
    return x[sources]


def _inverted(x: Tensor) -> Tensor:
    """Swap the high and low values, within the same range."""
    return x.min() + x.max() - x
