"""Making one convolution of two whose outputs are only added together."""

from typing import Any

import torch
from torch import nn

from trtkit.rewrites.layers.convs import conv_with


class MergedConvs(nn.Module):
    """A sum of 1x1 convolutions, as one convolution on their inputs side by side.

    That saves writing the first one's output and reading it back.
    """

    def __init__(self, *convs: Any) -> None:
        super().__init__()
        self.strides = [conv.stride[0] for conv in convs]
        biases = [conv.bias for conv in convs if conv.bias is not None]
        weight = torch.cat([conv.weight for conv in convs], dim=1)
        self.conv = conv_with(weight, torch.stack(biases).sum(0) if biases else None)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        pairs = zip(inputs, self.strides, strict=True)
        return self.conv(torch.cat([x[:, :, ::n, ::n] if n > 1 else x for x, n in pairs], dim=1))
