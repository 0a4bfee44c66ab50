"""Splitting long dot products into short ones, for batch 1.

With few pixels, a wide convolution is a handful of long sums that leave most of a GPU idle. Each
form here computes the parts of those sums side by side as extra channels, and then adds them.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trtkit.rewrites.layers.convs import conv_with

CHANNEL_PARTS = 4


class _Split(nn.Module):
    """The convolution that gives the parts, and their sum with the original's bias."""

    def __init__(self, original: Any, weight: torch.Tensor, **options: Any) -> None:
        super().__init__()
        self.conv, self.stride = conv_with(weight, **options), original.stride[0]
        self.bias = original.bias
        self.train(original.training)

    def add(self, parts: Iterable[torch.Tensor]) -> torch.Tensor:
        first, *rest = parts
        total = sum(rest, first)
        return total if self.bias is None else total + self.bias[:, None, None]


class SplitTaps(_Split):
    """A 3x3 convolution as a 1x1 one for all nine taps, which are then shifted into place."""

    def __init__(self, conv: Any) -> None:
        super().__init__(conv, conv.weight.permute(2, 3, 0, 1).reshape(-1, conv.in_channels, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        height, width = x.shape[2:]
        taps = F.pad(self.conv(x), (1, 1, 1, 1)).chunk(9, dim=1)
        return self.add(
            tap[:, :, n // 3 : n // 3 + height : self.stride, n % 3 : n % 3 + width : self.stride]
            for n, tap in enumerate(taps)
        )


class SplitRows(_Split):
    """A 3x3 convolution as a 1x3 one for all three rows, which are then shifted into place."""

    def __init__(self, conv: Any) -> None:
        weight = conv.weight.permute(2, 0, 1, 3).reshape(-1, conv.in_channels, 1, 3)
        super().__init__(conv, weight, padding=1, stride=(1, conv.stride[0]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = self.conv(x).chunk(3, dim=1)
        return self.add(row[:, :, n : n + x.shape[2] : self.stride] for n, row in enumerate(rows))


class SplitChannels(_Split):
    """A 1x1 convolution as a grouped one, in which each group reads a share of the channels."""

    def __init__(self, conv: Any) -> None:
        weight = torch.cat(conv.weight.chunk(CHANNEL_PARTS, dim=1))
        super().__init__(conv, weight, groups=CHANNEL_PARTS, stride=conv.stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.add(self.conv(x).chunk(CHANNEL_PARTS, dim=1))
