"""CitriNet for inference: NeMo's weights in a module that exports."""

import copy

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from nbhelpers.speech.aliases import Layer, NemoModel
from trtkit.errors import BadInput


def frame_mask(lengths: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return (batch, frames) in the type of `like`: 1 for speech and 0 for padding."""
    frames = torch.arange(like.shape[-1], device=like.device)
    return (frames < lengths[:, None]).to(like.dtype)


def mean_weights(mask: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return weights that average over speech alone. Summing first could overflow FP16."""
    return mask * (1 / lengths.clamp(min=1).float()).to(mask.dtype)[:, None]


def log_probabilities(scores: torch.Tensor) -> torch.Tensor:
    """Return `log_softmax(-1)`. TensorRT takes the log of a softmax, which in FP16 can be -inf."""
    scores = scores - scores.amax(-1, keepdim=True)
    return scores - scores.exp().sum(-1, keepdim=True).log()


class Block(nn.Module):
    """Separable convolutions, squeeze-and-excitation and a shortcut, with batch norm folded in."""

    def __init__(self, block: Layer) -> None:
        super().__init__()
        convolutions = [layer.conv for layer in block.mconv if hasattr(layer, "conv")]
        norms = [layer for layer in block.mconv if isinstance(layer, nn.BatchNorm1d)]
        self.depthwise: Layer = nn.ModuleList(copy.deepcopy(convolutions[::2]))
        self.pointwise = nn.ModuleList(map(fuse_conv_bn_eval, convolutions[1::2], norms))
        self.excite = copy.deepcopy(block.mconv[-1].fc)
        self.stride: int = convolutions[-2].stride[0]
        self.shortcut = None
        if block.res is not None:
            self.shortcut = fuse_conv_bn_eval(block.res[0][0].conv, block.res[0][1])

    def forward(
        self, x: torch.Tensor, mask_in: torch.Tensor, mask: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        y = x  # [B, C, T]
        for index, (across, mix) in enumerate(zip(self.depthwise, self.pointwise, strict=True)):
            if index > 0:  # the block's input has had both already
                y = y.relu() * mask_in[:, None]
            y = mix(across(y))
        gate = self.excite((y * weights[:, None]).sum(-1)).sigmoid()
        y = y * gate[..., None]
        if self.shortcut is not None:
            y = y + self.shortcut(x)
        return y.relu() * mask[:, None]


class Citrinet(nn.Module):
    """A copy of a NeMo CitriNet in plain layers, which exports with any lengths.

    Args:
        model: NeMo's model, in evaluation mode.

    Raises:
        BadInput: If it uses an option of NeMo's that this copy would not reproduce.

    Example:
        ```python
        scores, frames = Citrinet(load_citrinet())(features, lengths)
        ```
    """

    def __init__(self, model: NemoModel) -> None:
        super().__init__()
        _require_citrinet(model)
        self.blocks: Layer = nn.ModuleList(Block(block) for block in model.encoder.encoder)
        self.decoder = copy.deepcopy(model.decoder.decoder_layers[0])
        self.eval().requires_grad_(False)

    def forward(
        self, features: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Score each token at every eighth frame.

        Args:
            features: (batch, 80, frames).
            lengths: Each clip's frames.

        Returns:
            Log-probabilities, (batch, frames / 8, tokens), and each clip's length in those.
            Scores past a clip's length mean nothing.
        """
        mask = frame_mask(lengths, features)
        weights = mean_weights(mask, lengths)
        x = features * mask[:, None]
        for block in self.blocks:
            mask_in = mask
            if block.stride > 1:  # the mask changes three times in all, not once a layer
                lengths = (lengths + block.stride - 1) // block.stride
                mask = frame_mask(lengths, mask[:, :: block.stride])
                weights = mean_weights(mask, lengths)
            x = block(x, mask_in, mask, weights)
        return log_probabilities(self.decoder(x).transpose(1, 2)), lengths


def _require_citrinet(model: NemoModel) -> None:
    """Refuse every NeMo option that `Block` does not reproduce."""
    kinds = [type(getattr(model, part, None)).__name__ for part in ("encoder", "decoder")]
    if kinds != ["ConvASREncoder", "ConvASRDecoder"]:
        raise BadInput(f"This is no CitriNet: its encoder and decoder are {' and '.join(kinds)}.")
    if any(module.training for module in model.encoder.modules()):
        raise BadInput("The NeMo model is in training mode. Call model.eval() first.")
    known = {"MaskedConv1d", "BatchNorm1d", "ReLU", "Dropout", "SqueezeExcite"}
    for number, block in enumerate(model.encoder.encoder):
        masked = [layer for layer in block.mconv if type(layer).__name__ == "MaskedConv1d"]
        needs = {
            "masked, separable convolutions": block.conv_mask and block.separable,
            "batch norm and ReLU": {type(m).__name__ for m in [*block.mconv, *block.mout]} <= known,
            "squeeze-and-excitation over the whole utterance": (
                block.se and block.mconv[-1].context_window < 0
            ),
            "symmetric, undilated kernels with no shared heads": all(
                m.pad_layer is None and m.heads == -1 and m.conv.dilation == (1,) for m in masked
            ),
            "a stride in its last repeat only": all(m.conv.stride == (1,) for m in masked[:-2]),
            "one added shortcut at most": (
                block.res is None or (not block.dense_residual and "add" in block.residual_mode)
            ),
            "no adapters": not block.is_adapter_available(),
        }
        for need, met in needs.items():
            if not met:
                raise BadInput(f"Block {number} is not a CitriNet block, which has {need}.")
