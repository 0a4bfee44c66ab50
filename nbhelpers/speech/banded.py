"""CitriNet with its depthwise convolutions as matmuls, which tensor cores can run."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from nbhelpers.speech.aliases import Layer
from nbhelpers.speech.citrinet import Block, Citrinet, frame_mask, log_probabilities
from trtkit.rewrites.layers.banded_conv import VECTOR, BandedConv


def _mix(conv: Layer, x: torch.Tensor) -> torch.Tensor:
    """Apply a pointwise convolution to (channels, batch, frames): one plain matmul."""
    y = conv.weight[..., 0] @ x.flatten(1) + conv.bias[:, None]
    return y.unflatten(1, x.shape[1:])


class BandedBlock(nn.Module):
    """A `Block` that works on (channels, batch, frames), so that nothing is transposed."""

    every_other: torch.Tensor

    def __init__(self, block: Block, piece: int) -> None:
        super().__init__()
        self.depthwise = nn.ModuleList(BandedConv(conv, piece) for conv in block.depthwise)
        self.pointwise = block.pointwise
        self.excite = block.excite
        self.shortcut = block.shortcut
        self.stride = block.stride
        every_other = torch.eye(piece).to(next(block.parameters()))[:, :: self.stride]
        self.register_buffer("every_other", every_other.contiguous())

    def forward(
        self, x: torch.Tensor, mask_in: torch.Tensor, mask: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        y = x  # [C, B, T]
        for index, (across, mix) in enumerate(zip(self.depthwise, self.pointwise, strict=True)):
            if index > 0:  # the block's input has had both already
                y = y.relu() * mask_in
            y = _mix(mix, across(y))
        # The gate is fused into the next copy, which moves whole vectors only if the gate is one
        # too. So it is computed VECTOR times over, with channels first.
        squeeze, _, expand = self.excite
        mean = ((y * mask).float().sum(-1) / lengths.clamp(min=1)).to(y.dtype)  # [C, B]
        hidden = (squeeze.weight @ mean).relu()[..., None].expand(-1, -1, VECTOR)
        gate = (expand.weight @ hidden.flatten(1)).sigmoid().unflatten(1, (-1, 1, VECTOR))
        y = (y.unflatten(2, (-1, VECTOR)) * gate).flatten(2)
        if self.shortcut is not None:
            if self.stride > 1:  # a matmul, because a strided slice would slow that copy as well
                x = (x.reshape(-1, len(self.every_other)) @ self.every_other).view(*x.shape[:2], -1)
            y = y + _mix(self.shortcut, x)
        return y.relu() * mask


class BandedCitrinet(nn.Module):
    """The same function as a `Citrinet`, with each depthwise layer as a `BandedConv`.

    Args:
        plain: The `Citrinet`, whose other weights are shared.
        piece: How many frames each banded matrix gives.

    Example:
        ```python
        scores, frames = BandedCitrinet(Citrinet(nemo))(features, lengths)
        ```
    """

    def __init__(self, plain: Citrinet, piece: int = 64) -> None:
        super().__init__()
        self.blocks: Layer = nn.ModuleList(BandedBlock(block, piece) for block in plain.blocks)
        self.decoder = plain.decoder
        self.stride = math.prod(block.stride for block in plain.blocks)
        self.multiple = piece * self.stride  # whole pieces, down to the last block
        self.eval()

    def forward(
        self, features: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Take and return the same tensors as `Citrinet.forward`."""
        frames = features.shape[-1]
        x = F.pad(features, (0, -frames % self.multiple)).transpose(0, 1)
        mask = frame_mask(lengths, x)
        x = x * mask
        for block in self.blocks:
            mask_in = mask
            if block.stride > 1:
                lengths = (lengths + block.stride - 1) // block.stride
                mask = mask[:, :: block.stride]
            x = block(x, mask_in, mask, lengths)
        scores = x.flatten(1).T @ self.decoder.weight[..., 0].T + self.decoder.bias
        output_frames = (frames + self.stride - 1) // self.stride
        scores = scores.unflatten(0, x.shape[1:])[:, :output_frames]
        return log_probabilities(scores), lengths
