"""Running a graph beside its model at sizes across their ranges.

The tracer's guards say where to look. Some operators assume a size in silence, so the verdict comes
from running both.
"""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from trtkit.errors import BadInput
from trtkit.export.dynamic_axes import Suspects
from trtkit.export.inputs import Axis, ModelInputs, Sizes, odd_size
from trtkit.export.model_pair import Mismatch, ModelFails, ModelPair

MAX_VALUES = 1_200_000  # larger inputs are tried only where a guard points to them
CHEAP_JOINT_SIZE = 1024  # while one axis moves, the others shrink until batch x length is this
MAPPING_SECONDS = 10  # spent, after a mismatch, on finding the sizes that hold
MAX_MAPPED_WHOLE = 64  # a wider range is mapped by bisection
ADVICE = "Narrow `shapes`, or make the model take the same steps at every size."


@dataclass
class _Sweep:
    """Axes that move together, and the sizes at which they have been tried."""

    axes: list[Axis]
    limits: tuple[int, ...]  # (min, opt, max)
    is_partial: bool  # other axes with the same range stay behind, which the model may refuse
    right_at: dict[int, bool] = field(default_factory=dict)


class RangeCheck:
    """Compares a model and its graph along each dynamic axis.

    Args:
        pair: The model and its graph.
        inputs: The examples and their ranges.
        base: The sizes at which the pair is known to agree, and from which each axis moves.
    """

    def __init__(self, pair: ModelPair, inputs: ModelInputs, base: Sizes) -> None:
        self.pair = pair
        self.inputs = inputs
        self.base = {axis: inputs.examples[axis[0]].shape[axis[1]] for axis in inputs.axes} | base
        self.largest = {axis: high for axis, (_, _, high) in inputs.axes.items()}
        self._passed = [self.base]
        self._wrong_when_small: list[Sizes] = []

    def assert_right(self, suspects: Suspects) -> None:
        """Raise at the first size at which the graph does not give the model's answer.

        Args:
            suspects: The sizes that the tracer's guards rule out.

        Raises:
            BadInput: Naming the input, the axis and the sizes that hold.
        """
        for sweep in self._sweeps():
            suspected = {size for axis in sweep.axes for size in suspects.sizes.get(axis, ())}
            low, _, high = sweep.limits
            for size in sorted(self._routine_sizes(sweep) | suspected):
                if not low <= size <= high:
                    continue
                # A guard points to its size with the other axes as they were traced.
                if size not in suspected and self._is_right_when_small(sweep, size):
                    sweep.right_at[size] = True
                    continue
                try:
                    self._try_size(sweep, size)
                except Mismatch as mismatch:
                    raise BadInput(self._report(sweep, size, mismatch)) from None
        # These mismatches need two axes to move at once.
        for sizes in self._wrong_when_small:
            self._assert_right_at(sizes)
        if suspects.largest_shapes:
            self._assert_right_at(self.largest)

    def _sweeps(self) -> Iterator[_Sweep]:
        """Yield the axes of each range: those at each position apart, and then all together."""
        axes = self.inputs.axes
        for limits in dict.fromkeys(axes.values()):
            alike = [axis for axis in axes if axes[axis] == limits]
            positions = sorted({position for _, position in alike})
            if len(positions) > 1:
                for position in positions:
                    group = [axis for axis in alike if axis[1] == position]
                    yield _Sweep(group, limits, is_partial=True)
            yield _Sweep(alike, limits, is_partial=False)

    def _routine_sizes(self, sweep: _Sweep) -> set[int]:
        low, best, high = sweep.limits
        sizes = {low, low + 1, odd_size(low, best, high), best + 1, high - 1, high}
        allowed = max(MAX_VALUES, 4 * self._count_values(self.base))
        return {size for size in sizes if self._count_values(self._moved(sweep, size)) <= allowed}

    def _is_right_when_small(self, sweep: _Sweep, size: int) -> bool:
        """Try a size cheaply, with the other axes halved. False means that it is not settled."""
        moved = self._moved(sweep, size)
        sizes = self._shrunk(moved, keep=sweep.axes)
        if sizes == moved:
            return False
        try:
            self._assert_same(sizes)
        except ModelFails:
            return False
        except Mismatch:  # perhaps the fault of another axis, whose own sweep will name it
            self._wrong_when_small.append(sizes)
            return False
        return True

    def _shrunk(self, sizes: Sizes, keep: list[Axis]) -> Sizes:
        while self.inputs.joint_size(sizes) > CHEAP_JOINT_SIZE:
            halved = dict(sizes)
            for axis, (low, _, _) in self.inputs.axes.items():
                if axis not in keep and sizes[axis] // 2 >= max(low, 2):  # 1 would broadcast
                    halved[axis] //= 2
            if halved == sizes:
                break
            sizes = halved
        return sizes

    def _try_size(self, sweep: _Sweep, size: int) -> None:
        """Note in `sweep` whether a size holds, and raise Mismatch if the graph is wrong there."""
        sweep.right_at[size] = False
        try:
            self._assert_same(self._moved(sweep, size))
        except ModelFails as error:
            # A model may want, say, multiples of 8. But it must take the largest shapes.
            is_largest = size == sweep.limits[2] and not sweep.is_partial
            if is_largest and not self._model_takes(self.largest):
                raise Mismatch(f"the model itself fails. {error}") from error
        else:
            sweep.right_at[size] = True

    def _assert_same(self, sizes: Sizes) -> None:
        if sizes not in self._passed:
            self.pair.assert_same(self.inputs.at(sizes))
            self._passed.append(sizes)

    def _assert_right_at(self, sizes: Sizes) -> None:
        try:
            self._assert_same(sizes)
        except ModelFails:
            return
        except Mismatch as mismatch:
            call = zip(self.inputs.examples, self.inputs.at(sizes), strict=True)
            shapes = {name: tuple(x.shape) for name, x in call}
            raise BadInput(
                f"The export is not right for the shapes {shapes}: {mismatch} {ADVICE}"
            ) from None

    def _model_takes(self, sizes: Sizes) -> bool:
        try:
            self.pair.before(*self.inputs.at(sizes))
        except Exception:  # the model's own code
            return False
        return True

    def _report(self, sweep: _Sweep, size: int, mismatch: Mismatch) -> str:
        self._map_sizes(sweep)
        low, _, high = sweep.limits
        where = " and ".join(f"axis {position} of input {name!r}" for name, position in sweep.axes)
        return (
            f"The export is not right for {where} from {low} to {high}. Of the sizes tried, it "
            f"holds at {_describe_runs(sweep.right_at)}. At {size}, {mismatch} {ADVICE}"
        )

    def _map_sizes(self, sweep: _Sweep) -> None:
        """Try more sizes, for as long as time allows, so that the error can say which hold."""
        low, best, high = sweep.limits
        deadline = time.perf_counter() + MAPPING_SECONDS
        waiting = {best, *self._routine_sizes(sweep)}
        if high - low <= MAX_MAPPED_WHOLE:
            waiting.update(range(low, high + 1))
        waiting -= sweep.right_at.keys()
        while time.perf_counter() < deadline:
            waiting = waiting or _midpoints(sweep.right_at)
            if not waiting:
                return
            size = min(waiting)
            waiting.remove(size)
            with suppress(Mismatch):
                self._try_size(sweep, size)

    def _moved(self, sweep: _Sweep, size: int) -> Sizes:
        return self.base | dict.fromkeys(sweep.axes, size)

    def _count_values(self, sizes: Sizes) -> int:
        return sum(math.prod(shape) for shape in self.inputs.shapes_at(sizes))


def _midpoints(right_at: dict[int, bool]) -> set[int]:
    """Return the middle of each gap between a size that holds and one that does not."""
    return {
        (lower + upper) // 2
        for lower, upper in pairwise(sorted(right_at))
        if upper - lower > 1 and right_at[lower] != right_at[upper]
    }


def _describe_runs(right_at: dict[int, bool]) -> str:
    """Write the sizes that hold as, for instance, "2 to 40, 48"."""
    runs = []
    for is_right, group in groupby(sorted(right_at), key=right_at.get):
        sizes = list(group)
        if is_right:
            runs.append(f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else str(sizes[0]))
    return ", ".join(runs) or "none"
