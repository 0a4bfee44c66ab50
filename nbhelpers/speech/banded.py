"""CitriNet with its depthwise convolutions as matrix products, which tensor cores can run."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from nbhelpers.speech.citrinet import Block, Citrinet, frame_mask, mean_weights


class BandedConv(nn.Module):
    """A depthwise `Conv1d` on (channels, batch, frames), as one banded matrix for each channel.

    Time is cut into pieces of `piece` frames. A piece with a margin on each side, times the
    channel's matrix, gives that piece of the output.
    """

    band: torch.Tensor

    def __init__(self, conv: Any, piece: int) -> None:
        super().__init__()
        (size,), (stride,) = conv.kernel_size, conv.stride
        self.piece = piece
        self.margin = 4 * math.ceil(size // 2 / 4)  # so that a row is a multiple of 16 bytes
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
        channels, batch, _ = x.shape
        pieces = F.pad(x, (self.margin, self.piece - self.margin)).unflatten(2, (-1, self.piece))
        windows = torch.cat([pieces[:, :, :-1], pieces[:, :, 1:, : 2 * self.margin]], dim=-1)
        return (windows.flatten(1, 2) @ self.band).reshape(channels, batch, -1)


def _mix(conv: Any, x: torch.Tensor) -> torch.Tensor:
    """Apply a pointwise convolution to (channels, batch, frames): one plain matrix product."""
    y = conv.weight[..., 0] @ x.flatten(1) + conv.bias[:, None]
    return y.unflatten(1, x.shape[1:])


class BandedBlock(nn.Module):
    def __init__(self, block: Block, piece: int) -> None:
        super().__init__()
        self.depthwise = nn.ModuleList(BandedConv(conv, piece) for conv in block.depthwise)
        self.pointwise, self.excite, self.shortcut = block.pointwise, block.excite, block.shortcut
        self.stride = block.stride

    def forward(
        self, x: torch.Tensor, mask_in: torch.Tensor, mask: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        y = x
        for index, (across, mix) in enumerate(zip(self.depthwise, self.pointwise, strict=True)):
            y = _mix(mix, across(y.relu() * mask_in if index else y))
        gate = self.excite((y * weights).sum(-1).T).sigmoid()
        y = y * gate.T[..., None]
        if self.shortcut is not None:
            y = y + _mix(self.shortcut, x[..., :: self.stride])
        return y.relu() * mask


class BandedCitrinet(nn.Module):
    """The same function as the `Citrinet` that it is made from, whose weights it shares."""

    def __init__(self, plain: Citrinet, piece: int = 64) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(BandedBlock(block, piece) for block in plain.blocks)
        self.decoder = plain.decoder
        self.stride = math.prod(block.stride for block in plain.blocks)
        self.multiple = piece * self.stride  # whole pieces, down to the last block
        self.eval()

    def forward(
        self, features: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        frames = features.shape[-1]
        x = F.pad(features, (0, -frames % self.multiple)).transpose(0, 1)
        mask = frame_mask(lengths, x)
        weights = mean_weights(mask, lengths)
        x = x * mask
        for block in self.blocks:
            mask_in = mask
            if block.stride > 1:
                lengths = (lengths + block.stride - 1) // block.stride
                mask = frame_mask(lengths, mask[:, :: block.stride])
                weights = mean_weights(mask, lengths)
            x = block(x, mask_in, mask, weights)
        scores = x.flatten(1).T @ self.decoder.weight[..., 0].T + self.decoder.bias
        scores = scores.unflatten(0, x.shape[1:])[:, : -(-frames // self.stride)]
        return scores.log_softmax(-1), lengths
