"""Exact rewrites of image models into forms that suit tensor cores."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from nbhelpers.errors import BadInput


class SpaceToDepthConv(nn.Module):
    """A stride-2 convolution on up to 4 channels, as a stride-1 convolution on 16.

    Each 2x2 cell of pixels becomes one position with four times the channels, and the kernel is
    regrouped to match. Tensor cores take channels 8 or 16 at a time, so 3 leaves them idle.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        size, padding = conv.kernel_size[0], conv.padding[0]
        lead = padding % 2  # a zero tap in front makes the kernel start on a cell's edge
        cells = (lead + size + 1) // 2
        self.size, self.padding, self.cells = size, padding, cells
        self.before, self.spare = padding + lead, 4 - conv.in_channels
        taps = (lead, 2 * cells - lead - size) * 2
        weight = F.pixel_unshuffle(F.pad(conv.weight, (*taps, 0, self.spare)), 2)
        self.conv = nn.Conv2d(16, conv.out_channels, cells, bias=False)
        self.conv.weight = nn.Parameter(weight.detach().contiguous(), conv.weight.requires_grad)
        self.conv.bias = conv.bias
        self.train(conv.training)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        edges = []
        for length in (x.shape[3], x.shape[2]):
            outputs = (length + 2 * self.padding - self.size) // 2 + 1
            edges += [self.before, 2 * (outputs + self.cells - 1) - length - self.before]
        return self.conv(F.pixel_unshuffle(F.pad(x, (*edges, 0, self.spare)), 2))


def find_stem(model: nn.Module) -> str | None:
    """Return the name of the first convolution, if `space_to_depth_stem` can rewrite it."""
    for name, conv in model.named_modules():
        if isinstance(conv, nn.Conv2d):
            plain = type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and conv.groups == 1
            square = len(set(conv.kernel_size)) == len(set(conv.padding)) == 1
            strided = conv.stride == (2, 2) and conv.dilation == (1, 1)
            return name if name and plain and square and strided and conv.in_channels <= 4 else None
    return None


def space_to_depth_stem(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with its first convolution as a `SpaceToDepthConv`."""
    name = find_stem(model)
    if name is None:
        raise BadInput(
            "This rewrite needs a model whose first convolution is a plain, square nn.Conv2d with "
            "stride 2 and at most 4 input channels."
        )
    model = copy.deepcopy(model)
    model.set_submodule(name, SpaceToDepthConv(model.get_submodule(name)))
    return model
