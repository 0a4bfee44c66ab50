"""Rules that give a convolution or a pool a shape which suits the hardware."""

import copy
from functools import partial, reduce
from typing import Any

import torch

from trtkit.rewrites.graph import Graph, Step, arguments, aten, is_fixed, is_image_batch, shape
from trtkit.rewrites.layers.convs import conv_with, is_plain
from trtkit.rewrites.layers.shortcuts import MergedConvs
from trtkit.rewrites.layers.splits import CHANNEL_PARTS
from trtkit.rewrites.layers.stems import PooledStem, SideBySideConv, SpaceToDepthConv

GROUP_WIDTH = 32  # channels; narrower groups miss the tensor cores, and wider ones waste them
FEW_PIXELS = 1024  # in a whole batch: too few jobs to fill a GPU


def stem(graph: Graph, node: Any) -> bool:
    """Give a convolution on up to 4 channels many more, by taking several pixels as one."""
    conv = graph.conv(node)
    if not conv or conv.in_channels > 4 or conv.groups > 1 or conv.dilation != (1, 1):
        return False
    square = all(a == b for a, b in (conv.kernel_size, conv.stride, conv.padding))
    if not square or conv.kernel_size == conv.stride:
        return False
    (x,), relu = node.args, _only_user(node, aten.relu.default)
    pool = _only_user(relu, aten.max_pool2d.default)
    in_fours = is_fixed(shape(x)[2:]) and not any(side % 4 for side in shape(x)[2:])
    like_resnet = pool and _window(pool) == (3, 2, 1) and is_plain(conv, 7) and conv.stride[0] == 2
    if in_fours and like_resnet:
        return graph.put(pool, PooledStem(conv, None), x)
    if conv.stride[0] > 1:
        return graph.put(node, SpaceToDepthConv(conv), x)
    return in_fours and is_plain(conv, 3) and graph.put(node, SideBySideConv(conv), x)


def groups(graph: Graph, node: Any) -> bool:
    """Merge narrow groups into wider ones, whose weights are zeros off the diagonal."""
    if not (conv := graph.conv(node)) or (width := conv.weight.shape[1]) == 1:
        return False
    count = max((n for n in range(1, GROUP_WIDTH // width + 1) if conv.groups % n == 0), default=1)
    if count == 1:
        return False
    parts = conv.weight.unflatten(0, (-1, count, conv.out_channels // conv.groups))
    diagonal = torch.eye(count).to(parts)[:, None, :, None, None, None]
    weight = (parts[:, :, :, None] * diagonal).flatten(3, 4).flatten(0, 2)
    settings = {"stride": conv.stride, "padding": conv.padding, "dilation": conv.dilation}
    return graph.put(
        node, conv_with(weight, conv.bias, conv.groups // count, **settings), *node.args
    )


def shortcuts(graph: Graph, node: Any) -> bool:
    """Make one 1x1 convolution of two whose outputs are only added together."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    convs = [graph.conv(term) for term in node.args]
    if not all(is_plain(conv, 1) for conv in convs) or shape(node.args[0]) != shape(node.args[1]):
        return False
    alone = all(len(term.users) == 1 for term in node.args)
    return alone and graph.put(node, MergedConvs(*convs), *(term.args[0] for term in node.args))


def pools(graph: Graph, node: Any) -> bool:
    """Pool 2x2 cells as a maximum or a mean of slices, which fuses with its neighbours."""
    if node.target not in (aten.max_pool2d.default, aten.avg_pool2d.default):
        return False
    if _window(node) != (2, 2, 0) or not is_image_batch(node):
        return False
    x, is_max = node.args[0], node.target is aten.max_pool2d.default
    step, conv = Step(partial(_pool_cells, is_max)), graph.conv(x)
    if not is_max and is_plain(conv, 1) and conv.stride == (1, 1) and len(x.users) == 1:
        # A mean and a 1x1 convolution commute, and this order has a quarter of the work.
        return graph.put(node, torch.nn.Sequential(step, conv), *x.args)
    return graph.put(node, step, x)


def split(graph: Graph, node: Any, form: Any, size: int, least: int) -> bool:
    """On few pixels, split the long sums of kernels of this `size`, from `least` channels up."""
    called = node.op == "call_module" and getattr(graph.module, node.target)
    conv = called.conv if isinstance(called, MergedConvs) else graph.conv(node)
    if not is_plain(conv, size) or conv.in_channels < least or conv.in_channels % CHANNEL_PARTS:
        return False
    batch, _, height, width = shape(node)
    if not is_fixed(shape(node)) or batch > 1 or not 1 < height * width <= FEW_PIXELS:
        return False
    if isinstance(called, MergedConvs):
        (merged := copy.deepcopy(called)).conv = form(conv)
        return graph.put(node, merged, *node.args)
    return graph.put(node, form(conv), *node.args)


def _only_user(node: Any, target: Any) -> Any:
    users = list(node.users) if node else []
    return users[0] if len(users) == 1 and users[0].target is target else None


def _window(pool: Any) -> tuple[int, ...] | None:
    """Return the size, stride and padding of a plain, square pool."""
    given = arguments(pool)
    sides = [given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]]
    odd = given["ceil_mode"] or given.get("divisor_override") or max(given.get("dilation", [1])) > 1
    return None if odd or any(s[0] != s[-1] for s in sides) else tuple(s[0] for s in sides)


def _pool_cells(is_max: bool, x: torch.Tensor) -> torch.Tensor:
    height, width = (side // 2 * 2 for side in x.shape[2:])
    parts = [x[:, :, row:height:2, column:width:2] for row in (0, 1) for column in (0, 1)]
    return reduce(torch.maximum, parts) if is_max else reduce(torch.add, [p / 4 for p in parts])
