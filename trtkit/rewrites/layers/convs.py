"""Recognising and making the convolutions that the rewrites work on."""

from typing import Any

import torch
from torch import nn


def is_plain(conv: Any, size: int) -> bool:
    """Say whether `conv` is a dense, square `nn.Conv2d` of this size, padded to keep its sides."""
    if type(conv) is not nn.Conv2d:
        return False
    form = (conv.kernel_size, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
    square = conv.stride[0] == conv.stride[1]
    return square and form == ((size, size), (size // 2, size // 2), (1, 1), 1, "zeros")


def conv_with(
    weight: torch.Tensor, bias: torch.Tensor | None = None, groups: int = 1, **options: Any
) -> nn.Conv2d:
    """Return a frozen convolution with these values, on their device and in their precision."""
    outputs, inputs, height, width = weight.shape
    conv = nn.Conv2d(
        inputs * groups, outputs, (height, width), groups=groups, device="meta", **options
    )
    conv.weight = nn.Parameter(weight.detach().contiguous(), requires_grad=False)
    conv.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
    return conv
