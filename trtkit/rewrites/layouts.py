"""Rules that give a convolution or a pool a shape which suits the hardware.

See `graph.Rule` for their form.
"""

import copy
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from trtkit.rewrites.graph import Graph, Step
from trtkit.rewrites.layers.convs import MAX_COLORS, conv_with, is_plain
from trtkit.rewrites.layers.shortcuts import MergedConvs
from trtkit.rewrites.layers.splits import CHANNEL_PARTS, SplitChannels, SplitRows, SplitTaps
from trtkit.rewrites.layers.stems import PooledStem, SideBySideConv, SpaceToDepthConv
from trtkit.rewrites.nodes import (
    arguments,
    aten,
    is_fixed,
    is_image_batch,
    only_user,
    operand,
    shape,
)

GROUP_WIDTH = 32  # channels; narrower groups miss the tensor cores, and wider ones waste them
FEW_PIXELS = 1024  # in a whole batch: too few jobs to fill a GPU


class _Window(NamedTuple):
    """The window of a square pool."""

    size: int
    stride: int
    padding: int


def stem(graph: Graph, node: fx.Node) -> bool:
    """Give a convolution on up to 4 channels many more, by taking several pixels as one."""
    conv = graph.conv(node)
    if conv is None or not _is_stem(conv):
        return False
    x = operand(node)
    sides = shape(x)[2:]
    in_fours = is_fixed(sides) and all(side % 4 == 0 for side in sides)
    pool = _resnet_pool(node, conv)
    if in_fours and pool is not None:
        return graph.put(pool, PooledStem(conv), x)
    if conv.stride[0] > 1:
        return graph.put(node, SpaceToDepthConv(conv), x)
    if in_fours and is_plain(conv, size=3):
        return graph.put(node, SideBySideConv(conv), x)
    return False


def _is_stem(conv: nn.Conv2d) -> bool:
    """Say whether this is a square convolution on colors, and not one that cuts patches."""
    if conv.in_channels > MAX_COLORS or conv.groups > 1 or conv.dilation != (1, 1):
        return False
    is_square = all(sizes[0] == sizes[1] for sizes in (conv.kernel_size, conv.stride, conv.padding))
    return is_square and conv.kernel_size != conv.stride


def _resnet_pool(node: fx.Node, conv: nn.Conv2d) -> fx.Node | None:
    """Return the pool that ends a ResNet's stem, if this convolution begins one."""
    if not is_plain(conv, size=7) or conv.stride != (2, 2):
        return None
    relu = only_user(node)
    if relu is None or relu.target is not aten.relu.default:
        return None
    pool = only_user(relu)
    if pool is None or pool.target is not aten.max_pool2d.default:
        return None
    return pool if _window(pool) == _Window(size=3, stride=2, padding=1) else None


def groups(graph: Graph, node: fx.Node) -> bool:
    """Merge narrow groups into wider ones, whose weights are zeros off the diagonal."""
    conv = graph.conv(node)
    if conv is None:
        return False
    width = conv.in_channels // conv.groups
    if width == 1:  # depthwise
        return False
    counts = [n for n in range(2, GROUP_WIDTH // width + 1) if conv.groups % n == 0]
    if not counts:
        return False

    count = max(counts)  # of old groups in each new one
    # [new groups, count, outputs of an old group, width, kernel height, kernel width]
    parts = conv.weight.unflatten(0, (-1, count, conv.out_channels // conv.groups))
    diagonal = torch.eye(count).to(parts)[:, None, :, None, None, None]
    weight = (parts[:, :, :, None] * diagonal).flatten(3, 4).flatten(0, 2)
    merged = conv_with(
        weight,
        conv.bias,
        groups=conv.groups // count,
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
    )
    return graph.put(node, merged, operand(node))


def shortcuts(graph: Graph, node: fx.Node) -> bool:
    """Make one 1x1 convolution of two whose outputs are only added together."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    left, right = node.all_input_nodes
    left_conv = graph.conv(left)
    right_conv = graph.conv(right)
    if not is_plain(left_conv, size=1) or not is_plain(right_conv, size=1):
        return False
    if shape(left) != shape(right) or len(left.users) > 1 or len(right.users) > 1:
        return False
    return graph.put(node, MergedConvs(left_conv, right_conv), operand(left), operand(right))


def pools(graph: Graph, node: fx.Node) -> bool:
    """Pool 2x2 cells as a maximum or a mean of slices, which fuses with its neighbors."""
    if node.target not in (aten.max_pool2d.default, aten.avg_pool2d.default):
        return False
    if _window(node) != _Window(size=2, stride=2, padding=0) or not is_image_batch(node):
        return False
    x = operand(node)
    if node.target is aten.max_pool2d.default:
        return graph.put(node, Step(_max_of_cells), x)
    conv = graph.conv(x)
    if is_plain(conv, size=1) and conv.stride == (1, 1) and len(x.users) == 1:
        # A mean and a 1x1 convolution commute, and this order has a quarter of the work.
        return graph.put(node, nn.Sequential(Step(_mean_of_cells), conv), operand(x))
    return graph.put(node, Step(_mean_of_cells), x)


def _window(pool: fx.Node) -> _Window | None:
    """Return a pool's window, if it is plain and square."""
    given = arguments(pool)
    is_dilated = max(given.get("dilation", [1])) > 1
    if given["ceil_mode"] or given.get("divisor_override") or is_dilated:
        return None
    size = given["kernel_size"]
    stride = given["stride"] or size
    padding = given["padding"]
    if any(sides[0] != sides[-1] for sides in (size, stride, padding)):
        return None
    return _Window(size[0], stride[0], padding[0])


def _corners(x: Tensor) -> list[Tensor]:
    """Return each of the four pixels of every 2x2 cell. An odd last row or column is left out."""
    height = x.shape[2] // 2 * 2
    width = x.shape[3] // 2 * 2
    return [x[:, :, row:height:2, column:width:2] for row in (0, 1) for column in (0, 1)]


def _max_of_cells(x: Tensor) -> Tensor:
    return reduce(torch.maximum, _corners(x))


def _mean_of_cells(x: Tensor) -> Tensor:
    return reduce(torch.add, [corner / 4 for corner in _corners(x)])


def split_rows(graph: Graph, node: fx.Node) -> bool:
    """On few pixels, compute the three rows of a wide 3x3 kernel side by side."""
    return _split(graph, node, SplitRows, size=3, min_channels=128)


def split_channels(graph: Graph, node: fx.Node) -> bool:
    """On few pixels, compute shares of a wide 1x1 convolution's channels side by side."""
    return _split(graph, node, SplitChannels, size=1, min_channels=1024)


def split_taps(graph: Graph, node: fx.Node) -> bool:
    """On few pixels, compute the nine taps of a wide 3x3 kernel side by side."""
    return _split(graph, node, SplitTaps, size=3, min_channels=256)


def _split(
    graph: Graph,
    node: fx.Node,
    form: Callable[[nn.Conv2d], nn.Module],
    size: int,
    min_channels: int,
) -> bool:
    layer = graph.layer(node)
    conv = layer.conv if isinstance(layer, MergedConvs) else layer
    if not is_plain(conv, size):
        return False
    if conv.in_channels < min_channels or conv.in_channels % CHANNEL_PARTS:
        return False
    if not _has_few_pixels(node):
        return False
    if not isinstance(layer, MergedConvs):
        return graph.put(node, form(conv), *node.args)
    merged = copy.deepcopy(layer)
    merged.conv = form(conv)
    return graph.put(node, merged, *node.args)


def _has_few_pixels(node: fx.Node) -> bool:
    if not is_fixed(shape(node)):
        return False
    batch, _, height, width = shape(node)
    return batch <= 1 and 1 < height * width <= FEW_PIXELS
