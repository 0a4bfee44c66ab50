"""The rule that computes only the rows which are read, such as a transformer's class token."""

import math
from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import fx

from trtkit.export.quantization import is_quantizer
from trtkit.rewrites.graph import Graph
from trtkit.rewrites.nodes import arguments, aten, operand, shape

Axes = dict[int, int]  # for each argument to cut, by its position, the axis to cut it on
HEAVY = (aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default)


class _Row(NamedTuple):
    """One position along one axis."""

    axis: int
    position: int


def push_slices_down(graph: Graph, last: fx.Node) -> bool:
    """Where only one row of a result is read, take that row from its inputs instead.

    Args:
        graph: The graph.
        last: A node. The rule works back through the whole graph when it is offered the output.

    Returns:
        Whether a matmul or an attention now has less to do.
    """
    if last.op != "output":
        return False
    has_saved_work = False
    for node in reversed(graph.nodes):
        row = _only_row_read(node)
        if row is None:
            continue
        axes = _source_axes(node, row.axis)
        if axes is None:
            continue
        _compute_one_row(node, row, axes)
        has_saved_work |= node.target in HEAVY
    return has_saved_work


def _only_row_read(node: fx.Node) -> _Row | None:
    """Return the row that all of a node's users take, if it has others too."""
    rows = {_row_read_by(user) for user in node.users}
    if len(rows) != 1:
        return None
    row = rows.pop()
    if row is None or shape(node)[row.axis] == 1:
        return None
    return row


def _row_read_by(user: fx.Node) -> _Row | None:
    if user.target is aten.select.int:
        given = arguments(user)
        position = given["index"]
    elif user.target is aten.slice.Tensor:
        given = arguments(user)
        position = given["start"]
    else:
        return None
    if not isinstance(position, int):
        return None
    is_slice = user.target is aten.slice.Tensor
    if is_slice and (given["end"] != _end_after(position) or given["step"] != 1):
        return None
    return _Row(given["dim"] % len(shape(operand(user))), position)


def _end_after(position: int) -> int | None:
    """Return the end of a slice of one row. For the row -1 that is not 0, but no end at all."""
    return None if position == -1 else position + 1


def _compute_one_row(node: fx.Node, row: _Row, axes: Axes) -> None:
    """Slice a node's arguments, and have its users take the one row that is left."""
    graph = node.graph
    for place, axis in axes.items():
        source = operand(node, place)
        with graph.inserting_before(node):
            bounds = (axis, row.position, _end_after(row.position))
            sliced = graph.call_function(aten.slice.Tensor, (source, *bounds))
        sliced.meta = _meta_of_one_row(source, axis)
        node.update_arg(place, sliced)

    node.meta = _meta_of_one_row(node, row.axis)
    if node.target is aten.reshape.default:
        sizes = list(cast(list[int], node.args[1]))
        sizes[row.axis] = 1
        node.update_arg(1, sizes)

    for user in list(node.users):
        if user.target is aten.select.int:
            user.update_arg(2, 0)
        else:
            user.replace_all_uses_with(node)
            graph.erase_node(user)


def _meta_of_one_row(node: fx.Node, axis: int) -> dict[str, object]:
    sizes = list(shape(node))
    sizes[axis] = 1
    return node.meta | {"shape": tuple(sizes)}


def _source_axes(node: fx.Node, axis: int) -> Axes | None:
    """Return where a row of `node` comes from. None if it needs the other rows too."""
    target = node.target
    rank = len(shape(node))
    from_end = axis - rank
    if any(isinstance(value, fx.Node) for value in node.kwargs.values()):
        return None
    if _is_elementwise(node):
        return _broadcast_axes(node, from_end, places=range(len(node.args)))
    if is_quantizer(node):
        return _broadcast_axes(node, from_end, places=(0, 1))  # the tensor, and its scales
    if target is aten.linear.default and from_end < -1:
        return {0: axis}
    if target is aten.layer_norm.default and from_end < -len(arguments(node)["normalized_shape"]):
        return {0: axis}
    if target is aten.softmax.int and arguments(node)["dim"] % rank != axis:
        return {0: axis}
    if target is aten.matmul.default and from_end == -2:
        are_matrices = all(len(shape(factor)) >= 2 for factor in node.args)
        return {0: from_end} if are_matrices else None
    if target is aten.scaled_dot_product_attention.default and from_end == -2:
        if arguments(node)["is_causal"]:  # the mask depends on a query's position
            return None
        return _broadcast_axes(node, from_end, places=(0, 3))  # the queries, and the mask
    if target is aten.permute.default:
        return {0: arguments(node)["dims"][axis]}
    if target is aten.transpose.int:
        first = arguments(node)["dim0"] % rank
        second = arguments(node)["dim1"] % rank
        swapped = {first: second, second: first}
        return {0: swapped.get(axis, axis)}
    if target is aten.reshape.default:
        return _axis_before_reshape(node, axis)
    return None


def _is_elementwise(node: fx.Node) -> bool:
    is_cast = node.target is aten._to_copy.default
    return is_cast or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _broadcast_axes(node: fx.Node, from_end: int, places: Iterable[int]) -> Axes:
    """Of these arguments, choose those that have the axis, and are not broadcast along it."""
    axes = {}
    for place in places:
        sizes = shape(node.args[place]) if place < len(node.args) else ()
        if len(sizes) >= -from_end and sizes[from_end] != 1:
            axes[place] = from_end
    return axes


def _axis_before_reshape(node: fx.Node, axis: int) -> Axes | None:
    """An axis survives a reshape if it keeps its size, and as many values stand before it."""
    before = shape(operand(node))
    after = shape(node)
    for place, size in enumerate(before):
        if size == after[axis] and math.prod(before[:place]) == math.prod(after[:axis]):
            return {0: place}
    return None
