"""Giving a model's first convolution enough channels for tensor cores."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from trtkit.errors import BadInput
from trtkit.rewrites.layers.convs import conv_with


class SpaceToDepthConv(nn.Module):
    """A strided convolution on up to 4 channels, as a stride-1 convolution on many more.

    At stride 2, each 2x2 cell of pixels becomes one position with four times the channels, and the
    kernel is regrouped to match. Tensor cores take channels 8 or 16 at a time, and idle on 3.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        size, padding, self.step = conv.kernel_size[0], conv.padding[0], conv.stride[0]
        lead = -padding % self.step  # zero taps in front make the kernel start on a cell's edge
        cells = math.ceil((lead + size) / self.step)
        self.size, self.padding, self.cells = size, padding, cells
        self.before, self.spare = padding + lead, 4 - conv.in_channels
        taps = (lead, self.step * cells - lead - size) * 2
        weight = F.pixel_unshuffle(F.pad(conv.weight, (*taps, 0, self.spare)), self.step)
        self.conv = conv_with(weight, conv.bias)
        self.train(conv.training)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        edges = []
        for length in (x.shape[3], x.shape[2]):
            outputs = (length + 2 * self.padding - self.size) // self.step + 1
            edges += [self.before, self.step * (outputs + self.cells - 1) - length - self.before]
        return self.conv(F.pixel_unshuffle(F.pad(x, (*edges, 0, self.spare)), self.step))


class SideBySideConv(nn.Module):
    """A stride-1 3x3 convolution on up to 4 channels, on runs of 4 pixels at a time.

    With channels last, a run's outputs side by side are already in an image's order.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.spare = 4 - conv.in_channels
        taps = torch.cat(
            [F.pad(conv.weight, (3 + n, 6 - n, 0, 0, 0, self.spare)) for n in range(4)]
        )
        weight = taps.unflatten(3, (3, 4)).permute(0, 4, 1, 2, 3).flatten(1, 2)
        self.conv = conv_with(weight, conv.bias.repeat(4), padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _four_channels(x, self.spare).permute(0, 2, 3, 1)
        y = self.conv(x.reshape(*x.shape[:2], -1, 16).permute(0, 3, 1, 2))
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:3], -1).permute(0, 3, 1, 2)


class PooledStem(nn.Module):
    """A ResNet's 7x7 convolution, batch norm, ReLU and max pool, on cells of 4x4 pixels.

    A cell holds four outputs of the convolution. One 3x3 convolution gives them as four sets of
    channels, and the pool becomes a maximum over those sets and their neighbours.
    """

    def __init__(self, conv: Any, norm: Any) -> None:
        super().__init__()
        fused: Any = conv if norm is None else fuse_conv_bn_eval(conv, norm)
        self.spare = 4 - conv.in_channels  # four colours make 64 channels, a whole tile
        places = [(x, 5 - x, y, 5 - y, 0, self.spare) for y in (1, 3) for x in (1, 3)]
        weight = F.pixel_unshuffle(torch.cat([F.pad(fused.weight, place) for place in places]), 4)
        self.conv = conv_with(weight, fused.bias.repeat(4), padding=1)
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _require_whole_cells(x)
        y = self.conv(F.pixel_unshuffle(_four_channels(x, self.spare), 4)).relu()
        return _pool(_pool(y, axis=2), axis=3)


def _four_channels(x: torch.Tensor, spare: int) -> torch.Tensor:
    """Fill the spare channels with copies of the first. Their weights are zeros."""
    return torch.cat([x] + [x[:, :1]] * spare, dim=1)


@torch.fx.wrap  # a tracer cannot follow the test, so it keeps the call
def _require_whole_cells(x: torch.Tensor) -> None:
    if x.shape[2] % 4 or x.shape[3] % 4:
        raise BadInput(f"This stem needs sides that 4 divides, not {tuple(x.shape[2:])}.")


def _pool(y: torch.Tensor, axis: int) -> torch.Tensor:
    """Take the maximum of 3 places at stride 2, given even places, then odd, as channels."""
    even, odd = y.chunk(2, dim=1)
    before = torch.cat([odd.narrow(axis, 0, 1), odd.narrow(axis, 0, odd.shape[axis] - 1)], axis)
    return before.maximum(even).maximum(odd)
