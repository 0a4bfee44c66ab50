"""The one description of a model's inputs: an example of each, and the shapes that it may take."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Self

import torch

from trtkit.errors import BadInput
from trtkit.measure.test_inputs import Call, resized
from trtkit.runtime.input_spec import InputSpec

Shapes = Mapping[str, Sequence[Sequence[int]]]  # as users state them: {input: (min, opt, max)}
Axis = tuple[str, int]  # an input's name, and the position of one of its axes
Sizes = dict[Axis, int]

# On a CPU, several dynamic axes are large at once only up to this product of their sizes.
MAX_JOINT_SIZE = 4096


@dataclass(frozen=True)
class ModelInputs:
    """A model's example inputs, and the shapes that they may take.

    Attributes:
        examples: A tensor for each input, by name.
        shapes: The (min, opt, max) shapes. An input that is not named has only its example's.
        multiples: The axes on which the model takes only multiples of some number.
    """

    examples: dict[str, torch.Tensor]
    shapes: Shapes = field(default_factory=dict)
    multiples: Sizes = field(default_factory=dict)

    @property
    def call(self) -> Call:
        """Copies of the examples, since a model may change its input."""
        return self.at({})

    @cached_property
    def axes(self) -> dict[Axis, tuple[int, ...]]:
        """The (min, opt, max) of each axis that varies."""
        return {
            (name, axis): limits
            for name, shapes in self.shapes.items()
            for axis, limits in enumerate(zip(*shapes, strict=True))
            if limits[0] != limits[2]
        }

    @property
    def specs(self) -> list[InputSpec]:
        """What a runner accepts."""
        specs = []
        for name, x in self.examples.items():
            low, _, high = self.shapes.get(name, [x.shape] * 3)
            steps = tuple(self.multiples.get((name, axis), 1) for axis in range(x.ndim))
            specs.append(InputSpec(name, x.dtype, tuple(low), tuple(high), multiple_of=steps))
        return specs

    def shapes_at(self, sizes: Sizes) -> list[list[int]]:
        """Return the examples' shapes, with these axes at these sizes."""
        return [
            [sizes.get((name, axis), size) for axis, size in enumerate(x.shape)]
            for name, x in self.examples.items()
        ]

    def at(self, sizes: Sizes) -> Call:
        """Return copies of the examples, with these axes cut or repeated to these sizes."""
        pairs = zip(self.examples.values(), self.shapes_at(sizes), strict=True)
        return tuple(resized(x, shape) for x, shape in pairs)

    def holding(self, call: Sequence[torch.Tensor]) -> Self:
        """Return the same inputs with other examples."""
        return replace(self, examples=dict(zip(self.examples, call, strict=True)))

    def in_type(self, dtype: torch.dtype) -> Self:
        """Return the same inputs with their floating-point examples in another type."""
        return self.holding([x.to(dtype) if x.is_floating_point() else x for x in self.call])

    def across_the_range(self) -> Iterator[tuple[str, Call]]:
        """Yield named calls at min, opt, max, an odd size and unequal sides, in sizes that fit."""
        picks: dict[str, Sizes] = defaultdict(dict)
        for axis in self.axes:
            for label, size in self._sizes_to_try(axis).items():
                picks[label][axis] = size
        on_a_gpu = any(x.is_cuda for x in self.examples.values())
        if picks and not on_a_gpu:
            picks = self._with_maxima_apart(picks)
        seen = [self.shapes_at({})]
        for label, sizes in picks.items():
            shapes = self.shapes_at(sizes)
            if shapes not in seen:
                seen.append(shapes)
                first_shape = "x".join(str(size) for size in shapes[0])
                yield f"{label} ({first_shape})", self.at(sizes)

    def _sizes_to_try(self, axis: Axis) -> dict[str, int]:
        """Return the size of one axis in each call of `across_the_range`."""
        low, best, high = self.axes[axis]
        step = self.multiples.get(axis, 1)
        # From here on, sizes are counted in steps.
        low = math.ceil(low / step)
        best = max(low, best // step)
        high //= step
        sides = [other for other in self.axes if other[0] == axis[0] and other[1] > 0]
        is_last_of_several = len(sides) > 1 and axis == sides[-1]
        between = "a size between" if self.multiples else "an odd size"
        counts = {
            "min": low,
            "opt": best,
            "max": high,
            between: odd_size(low, best, high),
            "unequal sides": high if is_last_of_several else low,
        }
        return {label: count * step for label, count in counts.items()}

    def joint_size(self, sizes: Sizes) -> int:
        """Return the largest product of one input's dynamic sizes, such as batch times length."""
        products = dict.fromkeys(self.examples, 1)
        for name, axis in self.axes:
            products[name] *= sizes.get((name, axis), self.examples[name].shape[axis])
        return max(products.values(), default=1)

    def _with_maxima_apart(self, picks: dict[str, Sizes]) -> dict[str, Sizes]:
        """Replace a large "max" by two picks: the batch at its maximum, and the other axes."""
        batch_axes = self._batch_axes()
        is_large = self.joint_size(picks["max"]) > MAX_JOINT_SIZE
        if not is_large or len(batch_axes) in (0, len(self.axes)):
            return picks
        low = picks["min"]
        high = picks["max"]
        apart = {label: sizes for label, sizes in picks.items() if label != "max"}
        apart["max batch"] = low | {axis: high[axis] for axis in batch_axes}
        apart["max size"] = high | {axis: low[axis] for axis in batch_axes}
        return apart

    def _batch_axes(self) -> list[Axis]:
        """Return, for each input, its first axis with the range of the first dynamic axis 0."""
        batch_range = next((limits for axis, limits in self.axes.items() if axis[1] == 0), None)
        found: dict[str, Axis] = {}
        for axis, limits in self.axes.items():
            if limits == batch_range:
                found.setdefault(axis[0], axis)
        return list(found.values())


def odd_size(low: int, best: int, high: int) -> int:
    """Return a size inside the range that is none of the three, and odd if it can be."""
    near = [(low + best) // 2 | 1, (best + high) // 2 | 1, best + 1, best - 1]
    return next((size for size in near if low < size < high and size != best), best)


def as_ranges(shapes: Shapes | None) -> dict[str, list[list[int]]]:
    """Check each range by itself.

    Args:
        shapes: What the user gave as the (min, opt, max) shapes of each input.

    Returns:
        The same ranges, as plain lists of integers.

    Raises:
        BadInput: If a range is not three shapes of one rank, with 1 <= min <= opt <= max.
    """
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise BadInput(f"shapes maps each input's name to (min, opt, max), but is {shapes!r}.")
    return {name: _as_range(name, given) for name, given in shapes.items()}


def _as_range(name: str, given: Sequence[Sequence[int]]) -> list[list[int]]:
    try:
        low, best, high = (list(shape) for shape in given)
        axes = list(zip(low, best, high, strict=True))
    except (TypeError, ValueError):
        raise BadInput(
            f"shapes[{name!r}] must be three shapes of one rank (min, opt, max), not {given!r}."
        ) from None
    if 0 in low:
        raise BadInput(
            f"shapes[{name!r}] starts at 0, but the runners take no empty tensors. Start at 1. "
            "For a cache that begins empty, pass one position and mask it out."
        )
    if not all(_is_valid_axis(*limits) for limits in axes):
        raise BadInput(
            f"shapes[{name!r}] needs integers with 1 <= min <= opt <= max on every axis, "
            f"but is {given!r}."
        )
    return [[int(size) for size in shape] for shape in (low, best, high)]


def _is_valid_axis(low: int, best: int, high: int) -> bool:
    if not all(isinstance(size, Integral) for size in (low, best, high)):
        return False
    return 1 <= low <= best <= high < 2**31


def check_against(ranges: Shapes, inputs: Mapping[str, Sequence[int]]) -> None:
    """Check ranges against a model's inputs.

    Args:
        ranges: The (min, opt, max) shapes, by input name.
        inputs: The shape that the model declares for each input, with -1 for a dynamic axis.

    Raises:
        BadInput: If a range names no input or does not fit it, or a dynamic input has no range.
    """
    for name in ranges:
        if name not in inputs:
            raise BadInput(f"shapes names {name!r}, but the model's inputs are {list(inputs)}.")
    for name, declared in inputs.items():
        shape = tuple(declared)
        if name not in ranges and -1 in shape:
            example = tuple(tuple(n if size == -1 else size for size in shape) for n in (1, 4, 8))
            raise BadInput(
                f"Input {name!r} has the dynamic shape {shape} and needs a (min, opt, max) range, "
                f"such as shapes={{{name!r}: {example}}}."
            )
        for asked in ranges.get(name, ()):
            if not _fits(asked, shape):
                raise BadInput(
                    f"Input {name!r} has shape {shape}, so it cannot take {tuple(asked)}. Only "
                    "axes shown as -1 may vary: export the model again with that axis dynamic."
                )


def _fits(asked: Sequence[int], declared: Sequence[int]) -> bool:
    if len(asked) != len(declared):
        return False
    return all(size in (-1, wanted) for size, wanted in zip(declared, asked, strict=True))
