"""Rules that turn a convolution into a matrix product."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trtkit.rewrites.graph import Graph, Step, arguments, aten, is_fixed, shape
from trtkit.rewrites.layers.banded_conv import BandedConv
from trtkit.rewrites.layers.convs import is_plain

PIECE = 64  # frames
SMALL_MAP = 256  # pixels; a channel's matrix has the square of this many weights


def patches(graph: Graph, node: Any) -> bool:
    """A convolution whose windows do not overlap is a dense layer on each window."""
    conv = graph.conv(node)
    return bool(conv) and conv.kernel_size == conv.stride != (1, 1) and _as_dense(graph, node)


def whole_input(graph: Graph, node: Any) -> bool:
    """A convolution whose kernel covers its whole input is a dense layer."""
    conv = graph.conv(node)
    return bool(conv) and shape(node.args[0])[2:] == conv.kernel_size and _as_dense(graph, node)


def pointwise(graph: Graph, node: Any) -> bool:
    """A 1x1 convolution is a dense layer on each pixel."""
    conv = graph.conv(node)
    return is_plain(conv, 1) and conv.stride == (1, 1) and _as_dense(graph, node)


def depthwise(graph: Graph, node: Any) -> bool:
    """Filtering each channel by itself is a product with that channel's own banded matrix."""
    if node.target is aten.conv1d.default:
        return _depthwise_1d(graph, node)
    conv = graph.conv(node)
    if not conv or not conv.groups == conv.in_channels == conv.out_channels > 1:
        return False
    sides = shape(node.args[0])[2:]
    pixels = sides[0] * sides[-1]
    if not is_fixed(sides) or pixels > SMALL_MAP or conv.kernel_size[0] < 5:
        return False
    dots = torch.eye(pixels).to(conv.weight).view(pixels, 1, *sides).expand(-1, conv.groups, -1, -1)
    band = F.conv2d(dots, conv.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    step = Step(
        partial(_by_channel, (*band.shape[2:],)),
        band=band.flatten(2).transpose(0, 1),
        bias=conv.bias,
    )
    return graph.put(node, step, *node.args)


def _depthwise_1d(graph: Graph, node: Any) -> bool:
    x, weight, bias, (stride,), (padding,), dilation, groups = arguments(node).values()
    weight = graph.constant(weight)
    if weight is None or weight.shape != (groups, 1, 2 * padding + 1) or dilation != [1]:
        return False
    if len(shape(x)) != 3 or not is_fixed(shape(x)[2:]) or stride > 2:
        return False
    conv = SimpleNamespace(weight=weight, kernel_size=weight.shape[2:], stride=(stride,))
    return 2 <= padding <= PIECE // 2 and graph.put(node, _AlongTime(conv, shape(node)[2]), x, bias)


class _AlongTime(nn.Module):
    def __init__(self, conv: Any, frames: int) -> None:
        super().__init__()
        self.banded, self.frames = BandedConv(conv, PIECE), frames

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = F.pad(x, (0, -x.shape[2] % PIECE)).transpose(0, 1)
        y = self.banded(x).transpose(0, 1)[..., : self.frames]
        return y if bias is None else y + bias[:, None]


def _by_channel(sides: tuple[int, ...], x: Tensor, band: Tensor, bias: Tensor) -> Tensor:
    y = x.flatten(2).transpose(0, 1) @ band
    return y.transpose(0, 1).unflatten(2, sides) + bias[:, None, None]


def _as_dense(graph: Graph, node: Any) -> bool:
    conv, (x,) = graph.conv(node), node.args
    plain = (conv.groups, conv.padding, conv.dilation) == (1, (0, 0), (1, 1))
    if not (plain and is_fixed(shape(x)[2:])):
        return False
    if any(side % size for side, size in zip(shape(x)[2:], conv.kernel_size, strict=True)):
        return False
    # An image arrives a plane for each colour, and a feature map with its channels last.
    planes = conv.in_channels <= 4
    weight = (conv.weight if planes else conv.weight.permute(0, 2, 3, 1)).flatten(1)
    step = Step(partial(_dense, conv.kernel_size, planes), weight=weight, bias=conv.bias)
    return graph.put(node, step, x)


def _dense(size: tuple[int, int], planes: bool, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if size == (1, 1):
        return F.linear(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
    if planes:
        cells = x.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0])).permute(0, 2, 4, 1, 3, 5)
    else:
        cells = x.permute(0, 2, 3, 1).unflatten(2, (-1, size[1])).unflatten(1, (-1, size[0]))
        cells = cells.transpose(2, 3)
    return F.linear(cells.flatten(3), weight, bias).permute(0, 3, 1, 2)
