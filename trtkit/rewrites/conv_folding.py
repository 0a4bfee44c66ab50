"""Folding a batch norm, a scale or a shift into the convolution before it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from trtkit.rewrites.layers.convs import conv_with
from trtkit.rewrites.nodes import arguments, aten, only_user

Constant = Callable[[object], Tensor | None]  # gives a node's value, if it is a constant


class Folded(NamedTuple):
    """A layer that computes what the node `last` does, from the convolution's input."""

    conv: nn.Conv2d
    last: fx.Node


class _Affine(NamedTuple):
    """A scale and then a shift of each channel, whose result is the node `last`."""

    last: fx.Node
    scale: Tensor | float = 1.0
    shift: Tensor | float = 0.0


def fold_conv(node: fx.Node, constant: Constant) -> Folded | None:
    """Make one layer of a convolution and the steps after it that scale or shift each channel.

    The weights are combined in FP64, so that they are rounded only once.

    Args:
        node: A call of `aten.conv2d`.
        constant: `Graph.constant`.

    Returns:
        The layer, and the last node that it replaces. None if the weights are not constant.
    """
    given = arguments(node)
    weight = constant(given["weight"])
    if weight is None:
        return None
    bias = weight.new_zeros(len(weight)) if given["bias"] is None else constant(given["bias"])
    if bias is None:
        return None

    dtype = weight.dtype
    weight = weight.double()
    bias = bias.double()
    while True:
        affine = _affine_after(node, constant, channels=len(weight), dtype=dtype)
        if affine is None:
            break
        scale = torch.ones_like(bias) * affine.scale
        weight = weight * scale.view(-1, 1, 1, 1)
        bias = bias * scale + affine.shift
        node = affine.last

    conv = conv_with(
        weight.to(dtype),
        bias.to(dtype),
        groups=given["groups"],
        stride=_as_pair(given["stride"]),
        padding=_as_pair(given["padding"]),
        dilation=_as_pair(given["dilation"]),
    )
    return Folded(conv, node)


def _as_pair(sizes: Sequence[int]) -> tuple[int, int]:
    """One size stands for both sides."""
    return sizes[0], sizes[-1]


def _affine_after(
    node: fx.Node, constant: Constant, channels: int, dtype: torch.dtype
) -> _Affine | None:
    user = only_user(node)
    if user is None:
        return None
    if any(source is not node and source.op != "get_attr" for source in user.all_input_nodes):
        return None
    if user.target is aten._native_batch_norm_legit_no_training.default:
        return _batch_norm(user, constant)

    if len(user.args) != 2 or user.kwargs:
        return None
    value = constant(user.args[1])
    if value is None or value.dtype != dtype:
        return None
    if value.shape not in ((channels, 1, 1), (1, channels, 1, 1)):
        return None
    return _arithmetic(user, value.double().flatten())


def _batch_norm(node: fx.Node, constant: Constant) -> _Affine | None:
    given = arguments(node)
    mean = constant(given["running_mean"])
    variance = constant(given["running_var"])
    output = only_user(node)  # it returns a tuple, whose first item this takes
    if mean is None or variance is None or output is None:
        return None
    gamma = constant(given["weight"])
    beta = constant(given["bias"])
    std = (variance.double() + given["eps"]).sqrt()
    scale = 1 / std if gamma is None else gamma.double() / std
    shift = -mean.double() * scale
    if beta is not None:
        shift += beta.double()
    return _Affine(output, scale=scale, shift=shift)


def _arithmetic(node: fx.Node, by: Tensor) -> _Affine | None:
    kind = getattr(node.target, "overloadpacket", None)
    if kind is aten.mul:
        return _Affine(node, scale=by)
    if kind is aten.div:
        return _Affine(node, scale=1 / by)
    if kind is aten.add:
        return _Affine(node, shift=by)
    if kind is aten.sub:
        return _Affine(node, shift=-by)
    return None
