"""Making one convolution of two whose outputs are only added together."""

import torch
from torch import Tensor, nn

from trtkit.rewrites.layers.convs import conv_with


class MergedConvs(nn.Module):
    """A sum of 1x1 convolutions, as one convolution on their inputs side by side.

    That saves writing the first one's output and reading it back.

    Args:
        *convs: Plain 1x1 convolutions whose outputs have one shape. Call the module with the
            input of each, in this order.
    """

    def __init__(self, *convs: nn.Conv2d) -> None:
        super().__init__()
        self.strides = [conv.stride[0] for conv in convs]
        weight = torch.cat([conv.weight for conv in convs], dim=1)
        biases: list[Tensor] = [conv.bias for conv in convs if conv.bias is not None]
        bias = torch.stack(biases).sum(0) if biases else None
        self.conv: nn.Module = conv_with(weight, bias)

    def forward(self, *inputs: Tensor) -> Tensor:
        pixels_read = []
        for x, stride in zip(inputs, self.strides, strict=True):
            pixels_read.append(x[:, :, ::stride, ::stride] if stride > 1 else x)
        return self.conv(torch.cat(pixels_read, dim=1))
