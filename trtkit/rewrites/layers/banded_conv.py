"""A depthwise convolution as banded matrix products, which tensor cores can run."""

import math
from typing import Any

import torch
from torch import nn

VECTOR = 8  # FP16 values in 16 bytes, the most that a GPU thread moves at once


class BandedConv(nn.Module):
    """`conv`, a depthwise `Conv1d` with no bias, as one banded matrix for each channel.

    Time is cut into pieces of `piece` frames. A piece with a margin on each side, times the
    channel's matrix, gives that piece of the output.
    """

    band: torch.Tensor

    def __init__(self, conv: Any, piece: int) -> None:
        super().__init__()
        (size,), (stride,) = conv.kernel_size, conv.stride
        self.piece = piece
        self.margin = VECTOR * math.ceil(size // 2 / VECTOR)
        if 2 * self.margin > piece:
            raise ValueError(
                f"A kernel of {size} needs pieces of {2 * self.margin} frames or more."
            )
        source = torch.arange(-self.margin, piece + self.margin, device=conv.weight.device)
        target = torch.arange(0, piece, stride, device=conv.weight.device)
        tap = source[:, None] - target + size // 2
        band = conv.weight[:, 0, tap.clamp(0, size - 1)] * ((tap >= 0) & (tap < size))
        self.register_buffer("band", band.detach().contiguous())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Convolve `x`, which is (channels, batch, frames). `piece` must divide its frames."""
        channels, batch, _ = x.shape
        zeros = x[..., : self.piece] * 0  # with F.pad, TensorRT would copy single values
        padded = torch.cat([zeros[..., : self.margin], x, zeros[..., self.margin :]], dim=-1)
        pieces = padded.unflatten(2, (-1, self.piece))
        windows = torch.cat([pieces[:, :, :-1], pieces[:, :, 1:, : 2 * self.margin]], dim=-1)
        return (windows.flatten(1, 2) @ self.band).reshape(channels, batch, -1)
