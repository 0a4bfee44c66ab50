"""The rule that computes only the rows which are read, such as a transformer's class token."""

import math
from typing import Any

import torch

from trtkit.export.quantization import is_quantizer
from trtkit.rewrites.graph import Graph, arguments, aten, shape

Axes = dict[int, int]  # which axis of each argument, by position, becomes the one that is cut
_HEAVY = (aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default)


def unread(graph: Graph, last: Any) -> bool:
    """Where only one row of a result is read, take that row from its inputs instead.

    It works back through the whole graph at once, when it is offered the last node.
    """
    if last.op != "output":
        return False
    nodes, saved = graph.module.graph, False
    for node in reversed(graph.nodes):
        rows = {_row_read(user) for user in node.users}
        if len(rows) != 1 or (row := rows.pop()) is None or shape(node)[row[0]] == 1:
            continue
        (axis, index), users = row, list(node.users)
        if (axes := _sources(node, axis)) is None:
            continue
        for place, source_axis in axes.items():
            source = node.args[place]
            with nodes.inserting_before(node):
                cut = (source, source_axis, index, index + 1 or None)
                node.update_arg(place, nodes.call_function(aten.slice.Tensor, cut))
            node.args[place].meta = _one_row(source, source_axis)
        node.meta = _one_row(node, axis)
        if node.target is aten.reshape.default:
            node.update_arg(1, [1 if i == axis else n for i, n in enumerate(node.args[1])])
        for user in users:
            if user.target is aten.select.int:
                user.update_arg(2, 0)
            else:
                user.replace_all_uses_with(node)
                nodes.erase_node(user)
        saved |= node.target in _HEAVY
    return saved


def _one_row(node: Any, axis: int) -> dict[str, Any]:
    sizes = list(shape(node))
    sizes[axis] = 1
    return node.meta | {"shape": tuple(sizes)}


def _row_read(user: Any) -> tuple[int, int] | None:
    """Return the axis and the index, if this node takes one row of its input."""
    if user.target not in (aten.select.int, aten.slice.Tensor):
        return None
    source, axis, index, *rest = arguments(user).values()
    if not isinstance(index, int) or rest not in ([], [index + 1 or None, 1]):
        return None
    return axis % len(shape(source)), index


def _sources(node: Any, axis: int) -> Axes | None:
    """Return where a row of `node` comes from; None if it needs the other rows too."""
    rank, target = len(shape(node)), node.target
    back = axis - rank

    def broadcast(*places: int) -> Axes:
        sizes = {place: shape(source) for place, source in enumerate(node.args) if place in places}
        return {place: back for place, s in sizes.items() if len(s) >= -back and s[back] != 1}

    if any(isinstance(value, torch.fx.Node) for value in node.kwargs.values()):
        return None
    if torch.Tag.pointwise in getattr(target, "tags", ()) or target is aten._to_copy.default:
        return broadcast(*range(len(node.args)))
    if is_quantizer(node):
        return broadcast(0, 1)
    if target is aten.linear.default and back < -1:
        return {0: axis}
    if target is aten.layer_norm.default and back < -len(node.args[1]):
        return {0: axis}
    if target is aten.softmax.int and node.args[1] % rank != axis:
        return {0: axis}
    if target is aten.matmul.default and back == -2 and all(shape(x)[1:] for x in node.args):
        return {0: back}
    if target is aten.scaled_dot_product_attention.default and back == -2:
        return None if arguments(node)["is_causal"] else broadcast(0, 3)
    if target is aten.permute.default:
        return {0: node.args[1][axis]}
    if target is aten.transpose.int:
        first, second = (dim % rank for dim in node.args[1:])
        return {0: {first: second, second: first}.get(axis, axis)}
    if target is aten.reshape.default:
        before, after = shape(node.args[0]), shape(node)
        for place, size in enumerate(before):
            if (size, math.prod(before[:place])) == (after[axis], math.prod(after[:axis])):
                return {0: place}
    return None
