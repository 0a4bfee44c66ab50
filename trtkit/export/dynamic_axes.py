"""Finding out whether a traced graph is right over the whole of a range of shapes.

The tracer notes its assumptions about sizes as guards, which say where to look. Some operators
assume in silence, so the verdict comes from running the graph beside the model.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

import sympy
import torch

from trtkit.error_hints import explain
from trtkit.errors import BadInput
from trtkit.export.inputs import Axis, ModelInputs, Sizes, odd_size

CHEAP_VALUES = 1_200_000  # larger inputs are tried only where a guard points to them
MAPPING_SECONDS = 10  # spent, after a failure, on finding the sizes that hold
MAX_PROBES = 192  # sizes in a row, among which to find a few that a model takes


def multiples(model: Callable[..., Any], inputs: ModelInputs) -> Sizes:
    """Find the axes on which a model, such as a U-Net, takes only multiples of some number."""
    axes, found = inputs.axes, Sizes()
    for place, limits in dict.fromkeys((axis[1], limits) for axis, limits in axes.items()):
        group = [axis for axis in axes if (axis[1], axes[axis]) == (place, limits)]
        taken: list[int] = []
        for size in range(limits[0], limits[2] + 1)[:MAX_PROBES]:
            with suppress(Exception), torch.no_grad():  # the model's own code
                model(*inputs.at(dict.fromkeys(group, size)))
                taken.append(size)
            if math.gcd(*taken) == 1 or len(taken) == 3:
                break
        if len(taken) > 1 and math.gcd(*taken) > 1:
            found |= dict.fromkeys(group, math.gcd(*taken))
    return found


def traced_sizes(program: Any, inputs: ModelInputs) -> dict[Axis, Any]:
    """Return the tracer's symbol for each axis that varies, or an integer if it fixed the axis."""
    nodes = program.graph.find_nodes(op="placeholder")[-len(inputs.examples) :]
    traced = dict(zip(inputs.examples, nodes, strict=True))
    return {(name, axis): traced[name].meta["val"].shape[axis] for name, axis in inputs.axes}


def suspects(program: Any, inputs: ModelInputs) -> dict[Axis, set[int]]:
    """Return, for each axis, the first size that each of the tracer's guards rules out."""
    found: dict[Axis, set[int]] = {}
    for axis, size in traced_sizes(program, inputs).items():
        low, _, high = inputs.axes[axis]
        if not size.node.expr.is_Symbol:
            found[axis] = {low, high, high - 1}
            continue
        symbol, known = size.node.expr, size.node.shape_env
        bounds = known.var_to_range[symbol]
        sizes = [int(edge) for edge in (bounds.lower - 1, bounds.upper + 1) if low <= edge <= high]
        others = {key: value for key, value in known.backed_var_to_val.items() if key != symbol}
        step = (1 + (high - low) // 32) | 1  # made odd, to meet both odd and even sizes
        tried = [*range(low, high, step), high]
        for guard in {guard.expr for guard in known.guards if symbol in guard.expr.free_symbols}:
            with suppress(ArithmeticError, TypeError, AssertionError):  # not defined at a size
                rule = guard.xreplace(others)
                broken = (n for n in tried if not rule.xreplace({symbol: sympy.Integer(n)}))
                sizes.append(next(broken, low))
        found[axis] = set(sorted(set(sizes))[-6:])
    return found


class RangeCheck:
    """Compares a `before_after.Pair` on `inputs` at other sizes, moving out from `base`."""

    def __init__(self, pair: Any, inputs: ModelInputs, base: Sizes) -> None:
        self.pair, self.inputs, self.axes, self.base = pair, inputs, inputs.axes, base

    def require(self, suspected: Mapping[Axis, set[int]]) -> None:
        """Raise an error that names the input, the axis and the sizes that hold."""
        allowed = max(CHEAP_VALUES, 4 * self._values(self.base))
        for group, alone in self._groups():
            low, best, high = self.axes[group[0]]
            sizes = {low, low + 1, odd_size(low, best, high), best + 1, high - 1, high}
            sizes = {n for n in sizes if self._values(self._moved(group, n)) <= allowed}
            sizes = sizes.union(*(suspected.get(axis, ()) for axis in group))
            found = {n: self._problem(group, n, alone) for n in sorted(sizes) if low <= n <= high}
            if any(found.values()):
                raise BadInput(self._report(group, found, alone))

    def _groups(self) -> Iterator[tuple[list[Axis], bool]]:
        """Yield axes to move together, and whether others of the same range stay behind."""
        for limits in dict.fromkeys(self.axes.values()):
            alike = [axis for axis in self.axes if self.axes[axis] == limits]
            places = sorted({place for _, place in alike})
            if len(places) > 1:
                for place in places:
                    yield [axis for axis in alike if axis[1] == place], True
            yield alike, False

    def _problem(self, group: list[Axis], size: int, alone: bool) -> str | None:
        """Return what is wrong at this size, "" for nothing, or None if the model refuses it."""
        try:
            return self.pair.problem(self.inputs.at(self._moved(group, size)))
        except Exception as error:  # the model's own code
            # A model may want, say, multiples of 8. But it must take the largest shapes.
            largest = {axis: limits[2] for axis, limits in self.axes.items()}
            if alone or size < largest[group[0]]:
                return None
            with suppress(Exception):
                self.pair.before(*self.inputs.at(largest))
                return None
            return f"the model itself fails. {explain(error)}"

    def _report(self, group: list[Axis], found: dict[int, str | None], alone: bool) -> str:
        low, best, high = self.axes[group[0]]
        size, problem = next((n, problem) for n, problem in found.items() if problem)
        ends = time.perf_counter() + MAPPING_SECONDS
        waiting = [best, *(range(low, high + 1) if high - low <= 64 else ())]
        while waiting and time.perf_counter() < ends:
            if (n := waiting.pop()) not in found:
                found[n] = self._problem(group, n, alone)
            if not waiting:  # bisect each gap between a size that holds and one that does not
                gaps = [(a, b) for a, b in pairwise(sorted(found)) if b - a > 1]
                waiting = [(a + b) // 2 for a, b in gaps if (found[a] == "") != (found[b] == "")]
        runs = [list(run) for ok, run in groupby(sorted(found), lambda n: found[n] == "") if ok]
        held = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
        where = " and ".join(f"axis {axis} of input {name!r}" for name, axis in group)
        return (
            f"The export is not right for {where} from {low} to {high}. Of the sizes tried, it "
            f"holds at {held or 'none'}. At {size}, {problem} Narrow `shapes`, or make the model "
            "take the same steps at every size."
        )

    def _moved(self, group: list[Axis], size: int) -> Sizes:
        return self.base | dict.fromkeys(group, size)

    def _values(self, sizes: Sizes) -> int:
        return sum(
            math.prod(sizes.get((name, axis), size) for axis, size in enumerate(x.shape))
            for name, x in self.inputs.examples.items()
        )
