"""What a model and its trace assume about the sizes of dynamic axes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import sympy
import torch
from torch.export import ExportedProgram

from trtkit.export.calls import Model
from trtkit.export.inputs import Axis, ModelInputs, Sizes

MAX_PROBES = 192  # sizes in a row, among which to find a few that a model takes
GUARD_PROBES = 32  # sizes across a range, at which each guard is evaluated
MAX_SUSPECTS = 6  # for each axis


@dataclass(frozen=True)
class Suspects:
    """Where a trace's guards, its assumptions about sizes, do not hold.

    Attributes:
        sizes: For each axis, the first size that each guard rules out.
        largest_shapes: Whether a guard on several axes fails with all of them at their maximum.
    """

    sizes: Mapping[Axis, set[int]] = field(default_factory=dict)
    largest_shapes: bool = False


def multiples(model: Model, inputs: ModelInputs) -> Sizes:
    """Find the axes on which a model, such as a U-Net, takes only multiples of some number.

    Args:
        model: A model that takes its tensors by position.
        inputs: Its examples and their ranges.

    Returns:
        That number for each such axis.
    """
    groups: dict[tuple[int, tuple[int, ...]], list[Axis]] = defaultdict(list)
    for axis, limits in inputs.axes.items():
        groups[axis[1], limits].append(axis)
    found: Sizes = {}
    for (_, (low, _, high)), group in groups.items():
        taken: list[int] = []
        for size in range(low, high + 1)[:MAX_PROBES]:
            with suppress(Exception), torch.no_grad():  # the model's own code
                model(*inputs.at(dict.fromkeys(group, size)))
                taken.append(size)
            if math.gcd(*taken) == 1 or len(taken) == 3:
                break
        step = math.gcd(*taken)
        if len(taken) > 1 and step > 1:
            found |= dict.fromkeys(group, step)
    return found


def traced_sizes(program: ExportedProgram, inputs: ModelInputs) -> dict[Axis, torch.SymInt]:
    """Return the tracer's symbol for each dynamic axis; a plain integer if it fixed the axis."""
    placeholders = program.graph.find_nodes(op="placeholder")  # the weights come first
    nodes = dict(zip(inputs.examples, placeholders[-len(inputs.examples) :], strict=True))
    return {(name, axis): nodes[name].meta["val"].shape[axis] for name, axis in inputs.axes}


def find_suspects(program: ExportedProgram, inputs: ModelInputs) -> Suspects:
    """Evaluate a trace's guards across the ranges, without running anything.

    Args:
        program: The trace.
        inputs: The examples that it was traced on, and their ranges.

    Returns:
        The sizes at which the trace may be wrong.
    """
    sizes = {}
    largest = {}
    guards: set[sympy.Basic] = set()
    for axis, traced in traced_sizes(program, inputs).items():
        low, _, high = inputs.axes[axis]
        if not traced.node.expr.is_Symbol:  # it is derived from another axis
            sizes[axis] = {low, high - 1, high}
            continue
        sizes[axis] = _ruled_out(traced, low, high)
        largest[traced.node.expr] = high
        guards.update(guard.expr for guard in traced.node.shape_env.guards)
    joint_guards = [guard for guard in guards if len(guard.free_symbols) > 1]
    return Suspects(sizes, largest_shapes=any(_fails(guard, largest) for guard in joint_guards))


def _ruled_out(traced: torch.SymInt, low: int, high: int) -> set[int]:
    """Return the first size that each guard rules out, with the other axes as they were traced."""
    symbol = traced.node.expr
    shape_env = traced.node.shape_env
    bounds = shape_env.var_to_range[symbol]
    sizes = {int(edge) for edge in (bounds.lower - 1, bounds.upper + 1) if low <= edge <= high}
    step = (1 + (high - low) // GUARD_PROBES) | 1  # made odd, to meet both odd and even sizes
    probes = [*range(low, high, step), high]
    others = {key: value for key, value in shape_env.backed_var_to_val.items() if key != symbol}
    for guard in {guard.expr for guard in shape_env.guards if symbol in guard.expr.free_symbols}:
        with suppress(ArithmeticError, TypeError, AssertionError):  # not defined at a size
            sizes.add(_first_failure(guard.xreplace(others), symbol, probes) or low)
    return set(sorted(sizes)[-MAX_SUSPECTS:])


def _first_failure(guard: sympy.Basic, symbol: sympy.Symbol, sizes: Iterable[int]) -> int | None:
    for size in sizes:
        if not guard.xreplace({symbol: sympy.Integer(size)}):
            return size
    return None


def _fails(guard: sympy.Basic, sizes: Mapping[sympy.Symbol, int]) -> bool:
    values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    try:
        return not guard.xreplace(values)
    except (ArithmeticError, TypeError, AssertionError):  # not defined at these sizes
        return False
