"""Rewrites that match on a model's graph. Whether one is faster, only a measurement can say."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import fx

from trtkit.error_hints import explain
from trtkit.errors import BadInput, NbhelpersError
from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes
from trtkit.rewrites import attention, conv_to_matmul, layouts, slice_pushdown, squeeze_excite
from trtkit.rewrites.graph import Graph, Rule

# In the order in which they are applied. Results files store these names.
RULES: dict[str, Rule] = {
    "means": squeeze_excite.means,
    "tanh SiLU": squeeze_excite.tanh_silu,
    "groups": layouts.groups,
    "patches": conv_to_matmul.patches,
    "stem": layouts.stem,
    "unread": slice_pushdown.push_slices_down,
    "tanh GELU": attention.tanh_gelu,
    "attention": attention.attention,
    "added masks": attention.added_masks,
    "shortcuts": layouts.shortcuts,
    "whole input": conv_to_matmul.whole_input,
    "pools": layouts.pools,
    "depthwise": conv_to_matmul.depthwise,
    "split rows": layouts.split_rows,
    "split channels": layouts.split_channels,
    "split taps": layouts.split_taps,
    "pointwise": conv_to_matmul.pointwise,
}
INEXACT = ("tanh GELU", "tanh SiLU", "added masks")


def rewrite(
    model: torch.nn.Module, inputs: Inputs, rules: Sequence[str], shapes: Shapes | None = None
) -> torch.nn.Module:
    """Rewrite a copy of a model, and check it against the model.

    A rule that would change the answers is left out, with a warning.

    Args:
        model: The model, which is not changed. Cast it first, not the result.
        inputs: As for `export_onnx`.
        rules: Names from the manual's table, or a tuned row's `rules`.
        shapes: As for `export_onnx`. The copy serves only these shapes, or else the inputs' own.

    Returns:
        A module that takes the model's tensors by position.

    Raises:
        BadInput: If a rule's name is not known.
        NbhelpersError: If the model cannot be traced, or its graph is wrong with no rule applied.

    Example:
        ```python
        rewritten = rewrite(model, x, ["patches", "unread"])
        export_onnx(rewritten, x, "model.onnx")
        ```
    """
    for name in rules:
        if name not in RULES:
            raise BadInput(f"There is no rule {name!r}. The rules are: {', '.join(RULES)}.")
    graph = Graph(model, inputs, shapes)
    with suppress(Exception):  # then find the rules at fault, one at a time
        return _checked(graph, rules)

    try:
        module = _checked(graph, [])
    except NbhelpersError as error:
        raise type(error)(f"This model's graph cannot be rewritten. {error}") from None
    kept: list[str] = []
    for name in rules:
        try:
            module = _checked(graph, [*kept, name])
        except Exception as error:  # a rule may fail in any way on a graph that it did not expect
            warnings.warn(f"The rule {name!r} was left out. {explain(error)}", stacklevel=2)
        else:
            kept.append(name)
    return module


def _checked(graph: Graph, names: Sequence[str]) -> fx.GraphModule:
    module, _ = apply_rules(graph, names)
    graph.trace.assert_equivalent(module)
    return module


@torch.no_grad()
def apply_rules(graph: Graph, names: Sequence[str]) -> tuple[fx.GraphModule, list[str]]:
    """Apply rules to a copy of a graph, with no check.

    Args:
        graph: The graph, which is not changed.
        names: The rules. They are applied in the order of `RULES`.

    Returns:
        A module that shares the graph's weights, and the rules that changed something.
    """
    graph = graph.copy()
    applied = []
    for name, rule in RULES.items():
        if name not in names:
            continue
        changes = [rule(graph, node) for node in graph.nodes]
        if any(changes):
            applied.append(name)
            graph.module.graph.eliminate_dead_code()
    return graph.to_module().eval(), applied


def matching(graph: Graph) -> list[str]:
    """Find the rules that are worth trying.

    Args:
        graph: The graph, which is not changed.

    Returns:
        The names of the rules that find something to change in it.
    """
    found = []
    for name in RULES:
        _, applied = apply_rules(graph, [name])
        found += applied
    return found
