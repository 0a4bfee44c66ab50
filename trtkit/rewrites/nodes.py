"""Reading the nodes of a graph: their arguments, shapes and users."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import fx

aten = torch.ops.aten

# Each size is an integer or, on a dynamic axis, a SymPy expression.
Shape = tuple[Any, ...]


def arguments(node: fx.Node) -> dict[str, Any]:
    """Name the arguments of an operator.

    Args:
        node: A node that calls an ATen operator.

    Returns:
        Every argument by its name in the operator's schema, in order, and with the defaults.
    """
    operator = cast(torch._ops.OpOverload, node.target)
    found = {}
    for place, parameter in enumerate(operator._schema.arguments):
        if place < len(node.args):
            found[parameter.name] = node.args[place]
        else:
            found[parameter.name] = node.kwargs.get(parameter.name, parameter.default_value)
    return found


def operand(node: fx.Node, place: int = 0) -> fx.Node:
    """Return the argument at this place, which the caller knows to be a tensor."""
    return cast(fx.Node, node.args[place])


def only_user(node: fx.Node) -> fx.Node | None:
    """Return the node that reads this one's result, if there is exactly one."""
    if len(node.users) != 1:
        return None
    return next(iter(node.users))


def shape(value: object) -> Shape:
    """Return the shape of a node's result. It is empty for anything that is not a tensor."""
    if not isinstance(value, fx.Node):
        return ()
    return value.meta.get("shape", ())


def is_fixed(sizes: Sequence[object]) -> bool:
    """Say whether none of these sizes is dynamic."""
    return all(isinstance(size, int) for size in sizes)


def is_image_batch(node: fx.Node) -> bool:
    """Say whether a node gives floats of shape (batch, channels, height, width)."""
    return len(shape(node)) == 4 and node.meta["dtype"].is_floating_point
