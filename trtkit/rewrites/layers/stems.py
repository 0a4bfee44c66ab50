"""Giving a model's first convolution enough channels for tensor cores.

`F.pad` takes its sizes from the last axis backwards: left, right, top, bottom, and then channels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trtkit.errors import BadInput
from trtkit.rewrites.layers.convs import MAX_COLORS, conv_with


class SpaceToDepthConv(nn.Module):
    """A strided convolution on up to 4 channels, as a stride-1 convolution on many more.

    At stride 2, each 2x2 cell of pixels becomes one position with four times the channels, and the
    kernel is regrouped to match. Tensor cores take channels 8 or 16 at a time, and idle on 3.

    Args:
        conv: A dense convolution with a square kernel, stride and padding.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.size = conv.kernel_size[0]
        self.padding = int(conv.padding[0])
        self.step = conv.stride[0]
        self.spare = MAX_COLORS - conv.in_channels
        # Zero taps around the kernel make it start and end on a cell's edge.
        leading = -self.padding % self.step
        self.cells = math.ceil((leading + self.size) / self.step)
        trailing = self.step * self.cells - leading - self.size
        self.before = self.padding + leading
        weight = F.pad(conv.weight, (leading, trailing, leading, trailing, 0, self.spare))
        self.conv = conv_with(F.pixel_unshuffle(weight, self.step), conv.bias)
        self.train(conv.training)

    def forward(self, x: Tensor) -> Tensor:
        right = self._padding_after(x.shape[3])
        bottom = self._padding_after(x.shape[2])
        x = F.pad(x, (self.before, right, self.before, bottom, 0, self.spare))
        return self.conv(F.pixel_unshuffle(x, self.step))

    def _padding_after(self, length: int) -> int:
        """Return what makes a side end with the last cell that is read. It may be negative."""
        outputs = (length + 2 * self.padding - self.size) // self.step + 1
        return self.step * (outputs + self.cells - 1) - length - self.before


class SideBySideConv(nn.Module):
    """A stride-1 3x3 convolution on up to 4 channels, on runs of 4 pixels at a time.

    With channels last, a run's outputs side by side are already in an image's order.

    Args:
        conv: A plain 3x3 convolution. The width of its input must be a multiple of 4.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.spare = MAX_COLORS - conv.in_channels
        # Three runs are 12 pixels wide. Each pixel of the middle one gets the kernel at its place.
        kernels = [F.pad(conv.weight, (3 + n, 6 - n, 0, 0, 0, self.spare)) for n in range(4)]
        by_run = torch.cat(kernels).unflatten(3, (3, 4))  # [outputs, colors, rows, runs, pixels]
        weight = by_run.permute(0, 4, 1, 2, 3).flatten(1, 2)
        self.conv = conv_with(weight, _four_times(conv.bias), padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = _four_channels(x, self.spare).permute(0, 2, 3, 1)
        batch, height, width, _ = x.shape
        runs = x.reshape(batch, height, -1, 16)
        y = self.conv(runs.permute(0, 3, 1, 2))
        return y.permute(0, 2, 3, 1).reshape(batch, height, width, -1).permute(0, 3, 1, 2)


class PooledStem(nn.Module):
    """A ResNet's 7x7 convolution, ReLU and max pool, on cells of 4x4 pixels.

    A cell holds four outputs of the convolution. One 3x3 convolution gives them as four sets of
    channels, and the pool becomes a maximum over those sets and their neighbors.

    Args:
        conv: A plain 7x7 convolution of stride 2, with its batch norm folded in.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.spare = MAX_COLORS - conv.in_channels  # four colors make 64 channels, a whole tile
        kernels = []  # of 12x12 pixels, which is 3x3 cells
        for top in (1, 3):
            for left in (1, 3):
                kernels.append(F.pad(conv.weight, (left, 5 - left, top, 5 - top, 0, self.spare)))
        weight = F.pixel_unshuffle(torch.cat(kernels), 4)
        self.conv = conv_with(weight, _four_times(conv.bias), padding=1)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] % 4 or x.shape[3] % 4:
            raise BadInput(f"This stem needs sides that 4 divides, not {tuple(x.shape[2:])}.")
        y = self.conv(F.pixel_unshuffle(_four_channels(x, self.spare), 4)).relu()
        return _pool(_pool(y, axis=2), axis=3)


def _four_times(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.repeat(4)


def _four_channels(x: Tensor, spare: int) -> Tensor:
    """Fill the spare channels with copies of the first. Their weights are zeros."""
    return torch.cat([x] + [x[:, :1]] * spare, dim=1)


def _pool(y: Tensor, axis: int) -> Tensor:
    """Take the maximum of 3 places at stride 2, given even places, then odd, as channels."""
    even, odd = y.chunk(2, dim=1)
    first = odd.narrow(axis, 0, 1)  # repeated in place of padding, which changes no maximum
    all_but_last = odd.narrow(axis, 0, odd.shape[axis] - 1)
    previous = torch.cat([first, all_but_last], axis)
    return previous.maximum(even).maximum(odd)
