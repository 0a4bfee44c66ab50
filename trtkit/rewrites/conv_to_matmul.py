"""Rules that turn a convolution into a matmul. See `graph.Rule` for their form."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from trtkit.rewrites.graph import Graph, Step
from trtkit.rewrites.layers.banded_conv import BandedConv
from trtkit.rewrites.layers.convs import MAX_COLORS, frozen, is_plain
from trtkit.rewrites.nodes import arguments, aten, is_fixed, operand, shape

PIECE = 64  # frames
SMALL_MAP = 256  # pixels; a channel's matrix has the square of this many weights
MIN_KERNEL = 5  # a smaller depthwise kernel is left as it is


def patches(graph: Graph, node: fx.Node) -> bool:
    """A convolution whose windows do not overlap is a dense layer on each window."""
    conv = graph.conv(node)
    if conv is None or conv.kernel_size != conv.stride or conv.kernel_size == (1, 1):
        return False
    return _as_dense(graph, node, conv)


def whole_input(graph: Graph, node: fx.Node) -> bool:
    """A convolution whose kernel covers its whole input is a dense layer."""
    conv = graph.conv(node)
    if conv is None or shape(operand(node))[2:] != conv.kernel_size:
        return False
    return _as_dense(graph, node, conv)


def pointwise(graph: Graph, node: fx.Node) -> bool:
    """A 1x1 convolution is a dense layer on each pixel."""
    conv = graph.conv(node)
    if not is_plain(conv, size=1) or conv.stride != (1, 1):
        return False
    return _as_dense(graph, node, conv)


def depthwise(graph: Graph, node: fx.Node) -> bool:
    """Filtering each channel by itself is a matmul with that channel's own banded matrix."""
    if node.target is aten.conv1d.default:
        return _depthwise_1d(graph, node)
    conv = graph.conv(node)
    if conv is None or not _is_depthwise(conv) or conv.kernel_size[0] < MIN_KERNEL:
        return False
    height, width = shape(operand(node))[2:]
    pixels = height * width
    if not is_fixed([height, width]) or pixels > SMALL_MAP:
        return False

    # Row i of a channel's matrix is its response to an image in which only pixel i is lit.
    impulses = torch.eye(pixels).to(conv.weight).view(pixels, 1, height, width)
    responses = F.conv2d(
        impulses.expand(-1, conv.groups, -1, -1),
        conv.weight,
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
        groups=conv.groups,
    )
    band = responses.flatten(2).transpose(0, 1)  # [channels, pixels in, pixels out]
    by_channel = partial(_by_channel, sides=tuple(responses.shape[2:]))
    return graph.put(node, Step(by_channel, band=band, bias=conv.bias), operand(node))


def _is_depthwise(conv: nn.Conv2d) -> bool:
    return conv.groups > 1 and conv.groups == conv.in_channels == conv.out_channels


def _by_channel(x: Tensor, band: Tensor, bias: Tensor, sides: tuple[int, ...]) -> Tensor:
    y = x.flatten(2).transpose(0, 1) @ band  # [channels, batch, pixels out]
    return y.transpose(0, 1).unflatten(2, sides) + bias[:, None, None]


def _depthwise_1d(graph: Graph, node: fx.Node) -> bool:
    given = arguments(node)
    x = given["input"]
    weight = graph.constant(given["weight"])
    (stride,) = given["stride"]
    (padding,) = given["padding"]
    centered_depthwise = (given["groups"], 1, 2 * padding + 1)
    if weight is None or weight.shape != centered_depthwise or given["dilation"] != [1]:
        return False
    if len(shape(x)) != 3 or not is_fixed(shape(x)[2:]):
        return False
    if stride > 2 or not MIN_KERNEL // 2 <= padding <= PIECE // 2:
        return False
    return graph.put(node, _AlongTime(weight, stride, frames=shape(node)[2]), x, given["bias"])


class _AlongTime(nn.Module):
    """A `BandedConv` on (batch, channels, frames) of any fixed length, which gives `frames`."""

    def __init__(self, weight: Tensor, stride: int, frames: int) -> None:
        super().__init__()
        channels, _, size = weight.shape
        conv = nn.Conv1d(channels, channels, size, stride, groups=channels, device="meta")
        conv.weight = frozen(weight)
        self.banded = BandedConv(conv, PIECE)
        self.frames = frames

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = F.pad(x, (0, -x.shape[2] % PIECE)).transpose(0, 1)
        y = self.banded(x).transpose(0, 1)[..., : self.frames]
        return y if bias is None else y + bias[:, None]


def _as_dense(graph: Graph, node: fx.Node, conv: nn.Conv2d) -> bool:
    """Replace a convolution, if its windows tile its input exactly."""
    if conv.groups != 1 or conv.padding != (0, 0) or conv.dilation != (1, 1):
        return False
    x = operand(node)
    sides = shape(x)[2:]
    if not is_fixed(sides):
        return False
    if any(side % size for side, size in zip(sides, conv.kernel_size, strict=True)):
        return False
    # An image arrives a plane for each color, and a feature map with its channels last.
    in_planes = conv.in_channels <= MAX_COLORS
    weight = conv.weight if in_planes else conv.weight.permute(0, 2, 3, 1)
    dense = partial(_dense, window=conv.kernel_size, in_planes=in_planes)
    return graph.put(node, Step(dense, weight=weight.flatten(1), bias=conv.bias), x)


def _dense(
    x: Tensor, weight: Tensor, bias: Tensor, window: tuple[int, ...], in_planes: bool
) -> Tensor:
    if window == (1, 1):
        return F.linear(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
    height, width = window
    if in_planes:
        cells = x.unflatten(3, (-1, width)).unflatten(2, (-1, height))
        cells = cells.permute(0, 2, 4, 1, 3, 5)  # [batch, rows, columns, channels, height, width]
    else:
        cells = x.permute(0, 2, 3, 1).unflatten(2, (-1, width)).unflatten(1, (-1, height))
        cells = cells.transpose(2, 3)  # [batch, rows, columns, height, width, channels]
    return F.linear(cells.flatten(3), weight, bias).permute(0, 3, 1, 2)
