"""Rewrites that match on a model's graph. Whether one is faster, only a measurement can say."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import fx

from trtkit.error_hints import explain
from trtkit.errors import BadInput, NbhelpersError
from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes
from trtkit.rewrites import attention, layouts
from trtkit.rewrites import conv_to_matmul as products
from trtkit.rewrites import slice_pushdown as unread
from trtkit.rewrites import squeeze_excite as gates
from trtkit.rewrites.graph import Graph, Rule
from trtkit.rewrites.layers.splits import SplitChannels, SplitRows, SplitTaps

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
    "split rows": partial(layouts.split, form=SplitRows, size=3, least=128),
    "split channels": partial(layouts.split, form=SplitChannels, size=1, least=1024),
    "split taps": partial(layouts.split, form=SplitTaps, size=3, least=256),
    "pointwise": products.pointwise,
}
INEXACT = ("tanh GELU", "tanh SiLU", "added masks")


def rewrite(
    model: torch.nn.Module, inputs: Inputs, rules: Sequence[str], shapes: Shapes | None = None
) -> torch.nn.Module:
    """Return a rewritten copy of `model`, as a module that takes its tensors by position.

    `inputs` and `shapes` are as for `export_onnx`, and the copy serves only those shapes. `rules`
    are names from the manual's table, or a tuned row's `rules`. One that would change the answers
    is left out, with a warning. Cast the model first, not the result.

    Example:

        rewritten = rewrite(model, x, ["patches", "unread"])
        export_onnx(rewritten, x, "model.onnx")
    """
    if unknown := [name for name in rules if name not in RULES]:
        raise BadInput(f"There is no rule {unknown[0]!r}. The rules are: {', '.join(RULES)}.")
    graph = Graph(model, inputs, shapes)

    def checked(names: Sequence[str]) -> torch.nn.Module:
        module, _ = apply_rules(graph, names)
        graph.trace.assert_equivalent(module)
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


@torch.no_grad()
def apply_rules(graph: Graph, names: Sequence[str]) -> tuple[Any, list[str]]:
    """Return an unchecked module that shares the weights, and the rules that changed something."""
    graph, applied = copy.copy(graph), []
    graph.module = fx.GraphModule(graph.module, copy.deepcopy(graph.module.graph))
    for name in (name for name in RULES if name in names):
        changes = [RULES[name](graph, node) for node in graph.nodes]
        if any(changes):
            applied.append(name)
            graph.module.graph.eliminate_dead_code()
    return fx.GraphModule(graph.module, graph.module.graph).eval(), applied


def matching(graph: Graph) -> list[str]:
    """Return the names of the rules that find something to change."""
    return [name for name in RULES if apply_rules(graph, [name])[1]]
