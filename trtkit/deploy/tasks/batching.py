"""Choosing the shape of each model call. Saved folders carry a copy.

A GPU compiles kernels and captures a CUDA graph for each shape, so it gets few shapes, and
batches are padded to them. A CPU gains nothing from that, and pays for all the padding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...runtime.input_spec import InputSpec

FEW_ROWS = 8  # for a lone request, and for a few long texts among many short ones
CPU_ROWS = 32
LENGTHS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
FEW_ROWS_LENGTHS = (32, 128, 512, 2048)


class Shape(NamedTuple):
    """The size of one call. An image has length 1."""

    rows: int
    length: int

    @property
    def cost(self) -> int:
        return self.rows * self.length


class Batching:
    """Cuts samples into batches that a model takes.

    Args:
        spec: The model's first input, with its range.
        max_length: The most tokens in a sample, or None for images.
        on_gpu: Whether to keep to a few shapes.

    Attributes:
        rows: The most rows of one call.
        shapes: On a GPU, every shape that is used.
    """

    def __init__(self, spec: InputSpec, max_length: int | None, on_gpu: bool) -> None:
        self._spec = spec
        self._max_length = max_length
        self.rows = spec.high[0] if on_gpu else self._allowed(0, CPU_ROWS)
        self._full = self._shapes_of(self.rows, LENGTHS)
        self._few = self._shapes_of(self._allowed(0, FEW_ROWS), FEW_ROWS_LENGTHS)
        if self._few[0].rows == self.rows:
            self._few = self._full
        self.shapes = sorted({*self._full, *self._few}) if on_gpu else []

    def plan(self, lengths: Sequence[int]) -> Iterator[tuple[slice, Shape]]:
        """Yield which samples each call takes, and its shape. `lengths` has the longest first."""
        start = 0
        while start < len(lengths):
            shape = self._next_shape(lengths, start)
            yield slice(start, start + shape.rows), shape
            start += shape.rows

    def _next_shape(self, lengths: Sequence[int], start: int) -> Shape:
        remaining = len(lengths) - start
        if not self.shapes:
            rows = self._allowed(0, min(remaining, self.rows))
            return Shape(rows, self._padded_length(lengths[start]))
        full = _first_that_fits(self._full, lengths[start])
        few = _first_that_fits(self._few, lengths[start])
        if remaining <= few.rows:
            return few
        without_the_longest = _first_that_fits(self._full, lengths[start + few.rows])
        return few if few.cost + without_the_longest.cost < full.cost else full

    def _shapes_of(self, rows: int, lengths: Sequence[int]) -> list[Shape]:
        longest = self._max_length or 1
        wanted = [*(length for length in lengths if length < longest), longest]
        return sorted({Shape(rows, self._padded_length(length)) for length in wanted})

    def _padded_length(self, length: int) -> int:
        return self._allowed(1, length) if self._max_length else 1

    def _allowed(self, axis: int, size: int) -> int:
        """Round `size` up to one that the model takes on this axis, or down to its largest."""
        step = self._spec.multiple_of[axis] if self._spec.multiple_of else 1
        size = max(size, self._spec.low[axis])
        return min(size + -size % step, self._spec.high[axis])


def _first_that_fits(shapes: Sequence[Shape], length: int) -> Shape:
    return next(shape for shape in shapes if shape.length >= length)
