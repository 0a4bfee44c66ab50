"""A depthwise convolution as banded matmuls, which tensor cores can run."""

import math

import torch
from torch import Tensor, nn

from trtkit.errors import BadInput

VECTOR = 8  # FP16 values in 16 bytes, the most that a GPU thread moves at once


class BandedConv(nn.Module):
    """A depthwise convolution along time, as one banded matrix for each channel.

    Time is cut into pieces. A piece with a margin on each side, times the channel's matrix, gives
    that piece of the output. The module takes and returns (channels, batch, frames).

    Args:
        conv: A depthwise `Conv1d` with no bias, padded by half its kernel.
        piece: The frames in a piece. It must divide the input's frames.

    Raises:
        BadInput: If a piece is shorter than its two margins.

    Example:
        ```python
        as_matmul = BandedConv(conv, piece=64)
        compare(as_matmul(x.transpose(0, 1)).transpose(0, 1), conv(x))
        ```
    """

    band: Tensor

    def __init__(self, conv: nn.Conv1d, piece: int) -> None:
        super().__init__()
        size = conv.kernel_size[0]
        self.piece = piece
        self.margin = VECTOR * math.ceil(size // 2 / VECTOR)
        if 2 * self.margin > piece:
            raise BadInput(f"A kernel of {size} needs pieces of {2 * self.margin} frames or more.")
        source = torch.arange(-self.margin, piece + self.margin, device=conv.weight.device)
        target = torch.arange(0, piece, conv.stride[0], device=conv.weight.device)
        tap = source[:, None] - target + size // 2
        is_in_kernel = (tap >= 0) & (tap < size)
        band = conv.weight[:, 0, tap.clamp(0, size - 1)] * is_in_kernel  # [channels, in, out]
        self.register_buffer("band", band.detach().contiguous())

    def forward(self, x: Tensor) -> Tensor:
        channels, batch, _ = x.shape
        zeros = x[..., : self.piece] * 0  # with F.pad, TensorRT would copy single values
        padded = torch.cat([zeros[..., : self.margin], x, zeros[..., self.margin :]], dim=-1)
        pieces = padded.unflatten(2, (-1, self.piece))
        windows = torch.cat([pieces[:, :, :-1], pieces[:, :, 1:, : 2 * self.margin]], dim=-1)
        return (windows.flatten(1, 2) @ self.band).reshape(channels, batch, -1)
