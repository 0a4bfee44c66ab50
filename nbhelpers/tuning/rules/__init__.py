"""Rewrites that match on a model's graph. Whether one is faster, only a measurement can say."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from nbhelpers.errors import BadInput, NbhelpersError
from nbhelpers.runtimes.advice import explain
from nbhelpers.runtimes.exporting.calls import Inputs
from nbhelpers.runtimes.inputs import Shapes
from nbhelpers.tuning.rules import attention, gates, layouts, products, unread
from nbhelpers.tuning.rules.graph import Graph, Rule

# In the order in which they are applied.
RULES: dict[str, Rule] = {
    "means": gates.means,
    "tanh SiLU": gates.tanh_silu,
    "groups": layouts.groups,
    "patches": products.patches,
    "stem": layouts.stem,
    "unread": unread.unread,
    "tanh GELU": attention.tanh_gelu,
    "attention": attention.attention,
    "added masks": attention.added_masks,
    "shortcuts": layouts.shortcuts,
    "whole input": products.whole_input,
    "pools": layouts.pools,
    "depthwise": products.depthwise,
    "split rows": layouts.split_rows,
    "split channels": layouts.split_channels,
    "split taps": layouts.split_taps,
    "pointwise": products.pointwise,
}
INEXACT = ("tanh GELU", "tanh SiLU", "added masks")


def rewrite(
    model: torch.nn.Module,
    inputs: Inputs,
    rules: Sequence[str],
    shapes: Shapes | None = None,
) -> torch.nn.Module:
    """Return `model` with these rules applied, as a module that takes its tensors by position.

    It serves the example's shapes, or those of `shapes`. Cast the model first, not the result.
    A rule that would change the answers is left out, with a warning.
    """
    if unknown := [name for name in rules if name not in RULES]:
        raise BadInput(f"There is no rule {unknown[0]!r}. The rules are: {', '.join(RULES)}.")
    graph = Graph(model, inputs, shapes)

    def checked(names: Sequence[str]) -> torch.nn.Module:
        module, _ = apply_rules(graph, names)
        graph.trace.require_same(module)
        return module

    with suppress(Exception):  # then find the rules at fault, one at a time
        return checked(rules)
    try:
        module, kept = checked([]), list[str]()
    except NbhelpersError as error:
        raise type(error)(f"This model's graph cannot be rewritten. {error}") from None
    for name in rules:
        try:
            module = checked([*kept, name])
            kept.append(name)
        except Exception as error:
            warnings.warn(f"The rule {name!r} was left out. {explain(error)}", stacklevel=2)
    return module


def apply_rules(graph: Graph, names: Sequence[str]) -> tuple[Any, list[str]]:
    """Return an unchecked module with these rules applied, and those that changed something."""
    return graph.rewritten({name: rule for name, rule in RULES.items() if name in names})


def matching(graph: Graph) -> list[str]:
    """Return the names of the rules that find something to change."""
    return [name for name in RULES if apply_rules(graph, [name])[1]]
