"""Splitting long dot products into short ones, for batch 1.

With few pixels, a wide convolution is a handful of long sums that leave most of a GPU idle. Each
form here computes the parts of those sums side by side as extra channels, and then adds them.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trtkit.rewrites.layers.convs import conv_with

CHANNEL_PARTS = 4


class _Split(nn.Module):
    """The convolution that gives the parts, and their sum with the original's bias."""

    def __init__(self, original: nn.Conv2d, gives_parts: nn.Conv2d) -> None:
        super().__init__()
        self.conv = gives_parts
        self.stride = original.stride[0]
        self.bias = original.bias
        self.train(original.training)

    def _add(self, parts: Sequence[Tensor]) -> Tensor:
        total = sum(parts[1:], start=parts[0])
        if self.bias is None:
            return total
        return total + self.bias[:, None, None]


class SplitTaps(_Split):
    """A 3x3 convolution as a 1x1 one for all nine taps, which are then shifted into place.

    Args:
        conv: A plain 3x3 convolution.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        weight = conv.weight.permute(2, 3, 0, 1).reshape(-1, conv.in_channels, 1, 1)
        super().__init__(conv, conv_with(weight))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        taps = F.pad(self.conv(x), (1, 1, 1, 1)).chunk(9, dim=1)
        shifted = []
        for number, tap in enumerate(taps):
            top = number // 3
            left = number % 3
            rows = slice(top, top + height, self.stride)
            columns = slice(left, left + width, self.stride)
            shifted.append(tap[:, :, rows, columns])
        return self._add(shifted)


class SplitRows(_Split):
    """A 3x3 convolution as a 1x3 one for all three rows, which are then shifted into place.

    Args:
        conv: A plain 3x3 convolution.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        weight = conv.weight.permute(2, 0, 1, 3).reshape(-1, conv.in_channels, 1, 3)
        super().__init__(conv, conv_with(weight, padding=1, stride=(1, conv.stride[0])))

    def forward(self, x: Tensor) -> Tensor:
        height = x.shape[2]
        rows = self.conv(x).chunk(3, dim=1)
        shifted = [row[:, :, top : top + height : self.stride] for top, row in enumerate(rows)]
        return self._add(shifted)


class SplitChannels(_Split):
    """A 1x1 convolution as a grouped one, in which each group reads a share of the channels.

    Args:
        conv: A plain 1x1 convolution, whose input channels `CHANNEL_PARTS` divides.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        weight = torch.cat(conv.weight.chunk(CHANNEL_PARTS, dim=1))
        super().__init__(conv, conv_with(weight, groups=CHANNEL_PARTS, stride=conv.stride))

    def forward(self, x: Tensor) -> Tensor:
        return self._add(self.conv(x).chunk(CHANNEL_PARTS, dim=1))
