"""The one description of a model's inputs: an example of each, and the shapes that it may take."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral

import torch

from trtkit.errors import BadInput
from trtkit.measure.test_inputs import Call, resized
from trtkit.runtime.engine import InputSpec

Shapes = Mapping[str, Sequence[Sequence[int]]]  # as users state them: {input: (min, opt, max)}
Axis = tuple[str, int]  # an input's name, and the place of one of its axes
Sizes = dict[Axis, int]


@dataclass(frozen=True)
class ModelInputs:
    """Examples by name. One that `shapes` does not name has only its example's shape.

    `multiples` has the axes on which the model takes only multiples of some number.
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
        """What a runner admits."""
        specs = []
        for name, x in self.examples.items():
            low, _, high = map(tuple, self.shapes.get(name, [x.shape] * 3))
            steps = tuple(self.multiples.get((name, axis), 1) for axis in range(x.ndim))
            specs.append(InputSpec(name, x.dtype, low, high, multiple_of=steps))
        return specs

    def at(self, sizes: Sizes) -> Call:
        """Return copies of the examples, with these axes cut or repeated to these sizes."""
        return tuple(
            resized(x, [sizes.get((name, axis), size) for axis, size in enumerate(x.shape)])
            for name, x in self.examples.items()
        )

    def holding(self, call: Sequence[torch.Tensor]) -> "ModelInputs":
        return replace(self, examples=dict(zip(self.examples, call, strict=True)))

    def in_type(self, dtype: torch.dtype) -> "ModelInputs":
        return self.holding([x.to(dtype) if x.is_floating_point() else x for x in self.call])

    def across_the_range(self) -> Iterator[tuple[str, Call]]:
        """Yield named calls at min, opt, max, an odd size and unequal sides, in sizes that fit."""
        picks: dict[str, Sizes] = defaultdict(dict)
        for (name, axis), (low, best, high) in self.axes.items():
            sides = [place for other, place in self.axes if other == name and place > 0]
            step = self.multiples.get((name, axis), 1)
            low, high = math.ceil(low / step), high // step
            best = max(low, best // step)
            counts = {"min": low, "opt": best, "max": high}
            between = "a size between" if self.multiples else "an odd size"
            counts[between] = odd_size(low, best, high)
            counts["unequal sides"] = high if len(sides) > 1 and axis == sides[-1] else low
            for label, count in counts.items():
                picks[label][name, axis] = count * step
        seen = [[x.shape for x in self.examples.values()]]
        for label, sizes in picks.items():
            call = self.at(sizes)
            if (shapes := [x.shape for x in call]) not in seen:
                seen.append(shapes)
                yield f"{label} ({'x'.join(map(str, shapes[0]))})", call


def odd_size(low: int, best: int, high: int) -> int:
    """Return a size inside the range that is none of the three, and odd if it can be."""
    near = [(low + best) // 2 | 1, (best + high) // 2 | 1, best + 1, best - 1]
    return next((size for size in near if low < size < high and size != best), best)


def as_ranges(shapes: Shapes | None) -> dict[str, list[list[int]]]:
    """Check each range by itself, and return plain lists."""
    if not isinstance(shapes, Mapping | None):
        raise BadInput(f"shapes maps each input's name to (min, opt, max), but is {shapes!r}.")
    ranges = {}
    for name, given in (shapes or {}).items():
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
        integers = all(isinstance(size, Integral) for axis in axes for size in axis)
        if not (integers and all(1 <= a <= b <= c < 2**31 for a, b, c in axes)):
            raise BadInput(
                f"shapes[{name!r}] needs integers with 1 <= min <= opt <= max on every axis, "
                f"but is {given!r}."
            )
        ranges[name] = [[int(size) for size in shape] for shape in (low, best, high)]
    return ranges


def follow(ranges: Shapes, examples: Mapping[str, Sequence[int]]) -> Shapes:
    """Add a range for each input that has none, and has a dynamic axis's place and size."""
    shared = {}
    for name, shapes in ranges.items():
        for axis, (size, *limits) in enumerate(zip(examples.get(name, ()), *shapes, strict=False)):
            if limits[0] != limits[2]:
                shared[axis, size] = limits
    followed = dict(ranges)
    for name, shape in examples.items():
        if name not in ranges and any(place in shared for place in enumerate(shape)):
            axes = [shared.get((axis, size), [size] * 3) for axis, size in enumerate(shape)]
            followed[name] = [list(sizes) for sizes in zip(*axes, strict=True)]
    return followed


def check_against(ranges: Shapes, inputs: Mapping[str, Sequence[int]]) -> None:
    """Check the ranges against a model's input shapes, in which -1 is a dynamic axis."""
    if unknown := [name for name in ranges if name not in inputs]:
        raise BadInput(f"shapes names {unknown[0]!r}, but the model's inputs are {list(inputs)}.")
    for name, declared in inputs.items():
        shape = tuple(declared)
        if name in ranges:
            for asked in ranges[name]:
                fits = len(asked) == len(shape) and all(
                    size in (-1, wanted) for size, wanted in zip(shape, asked, strict=True)
                )
                if not fits:
                    raise BadInput(
                        f"Input {name!r} has shape {shape}, so it cannot take {tuple(asked)}. Only "
                        "axes shown as -1 may vary: export the model again with that axis dynamic."
                    )
        elif -1 in shape:
            example = tuple(tuple(n if size == -1 else size for size in shape) for n in (1, 4, 8))
            raise BadInput(
                f"Input {name!r} has the dynamic shape {shape} and needs a (min, opt, max) range, "
                f"such as shapes={{{name!r}: {example}}}."
            )
