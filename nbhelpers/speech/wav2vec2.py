"""Pretrained wav2vec 2.0, and a form of it for one engine: a fixed length, and mostly FP16."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from nbhelpers.speech.aliases import CtcNetwork, Layer, Tokenizer, Wav2Vec2Model
from trtkit import hub
from trtkit.errors import BadInput
from trtkit.progress import quietly


def load_wav2vec2() -> tuple[Wav2Vec2Model, Tokenizer]:
    """Load the pretrained `facebook/wav2vec2-base-960h`.

    Returns:
        The model, on the CPU, and its tokenizer.

    Raises:
        Unavailable: If it cannot be downloaded.

    Example:
        ```python
        model, tokenizer = load_wav2vec2()
        ```
    """
    import transformers

    folder = hub.model_folder(hub.WAV2VEC2)
    transformers.logging.disable_progress_bar()
    with quietly():
        model = transformers.AutoModelForCTC.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Weight normalisation is for training; left in, an FP16 copy would redo it in FP16.
    nn.utils.parametrize.remove_parametrizations(
        model.wav2vec2.encoder.pos_conv_embed.conv, "weight"
    )
    return model.eval().requires_grad_(False), tokenizer


class PaddedWav2Vec2(nn.Module):
    """A copy of wav2vec 2.0 that takes lengths and ignores padding.

    Two parts stay in FP32 whatever `dtype` is. The front end magnifies rounding errors, and the
    last layers' attention scores pass 10,000, where FP16 counts in eights.

    Args:
        model: From `load_wav2vec2`.
        dtype: The type of the other parts.

    Example:
        ```python
        export_onnx(PaddedWav2Vec2(model), (audio, lengths), "wav2vec2.onnx")
        ```
    """

    def __init__(self, model: Wav2Vec2Model, dtype: torch.dtype = torch.float16) -> None:
        super().__init__()
        model = copy.deepcopy(model)
        self.front = model.wav2vec2.feature_extractor.conv_layers
        self.projection = model.wav2vec2.feature_projection
        self.encoder = model.wav2vec2.encoder
        self.head = model.lm_head.to(dtype)
        last = [layer.attention for layer in self.encoder.layers[-2:]]
        wide = [(copy.deepcopy(a.q_proj), copy.deepcopy(a.k_proj)) for a in last]
        self.encoder.to(dtype)
        for attention, (query, key) in zip(last, wide, strict=True):
            attention.q_proj = query
            attention.k_proj = key
        self.eval()

    def forward(
        self, audio: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Turn FP32 `audio` (batch, samples) into scores (batch, frames, tokens) and lengths."""
        x = audio[:, None]
        for index, layer in enumerate(self.front):
            x = layer.conv(x)
            lengths = (lengths - layer.conv.kernel_size[0]) // layer.conv.stride[0] + 1
            speech = torch.arange(x.shape[-1], device=x.device) < lengths[:, None, None]
            if index == 0:
                x = _normalize_over_speech(layer.layer_norm, x, speech, lengths)
            x = F.gelu(x)
        x = (self.projection(x.mT)[0] * speech.mT).to(self.head.weight.dtype)
        x = self.encoder.layer_norm(x + self.encoder.pos_conv_embed(x))
        for layer in self.encoder.layers:
            x = layer.layer_norm(x + _attend(layer.attention, x, speech))
            x = layer.final_layer_norm(x + layer.feed_forward(x))
        return self.head(x), lengths


def _normalize_over_speech(
    norm: Layer, x: torch.Tensor, speech: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """Apply a norm over time to (batch, channels, frames), counting no padding."""
    share = speech / lengths[:, None, None]
    x = x - (x * share).sum(-1, keepdim=True)
    x = x * ((x * x * share).sum(-1, keepdim=True) + norm.eps).rsqrt()
    return x * norm.weight[:, None] + norm.bias[:, None]


def _attend(attention: Layer, x: torch.Tensor, speech: torch.Tensor) -> torch.Tensor:
    query, key, value = (
        part(x.to(part.weight.dtype)).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        for part in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    scores = (query * attention.scaling) @ key.mT
    weights = scores.masked_fill(~speech[:, None], -torch.inf).softmax(-1).to(x.dtype)
    return attention.out_proj((weights @ value).transpose(1, 2).flatten(2))


def at_any_length(network: CtcNetwork, samples: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Let a `PaddedWav2Vec2` of one fixed length take any shorter clip.

    Args:
        network: The model, or its engine.
        samples: The length that it takes.

    Returns:
        A function from a clip, (1, samples), to its scores. It raises BadInput for a longer one.

    Example:
        ```python
        recognizer = Wav2Vec2Recognizer(tokenizer, at_any_length(engine, 160_000))
        ```
    """

    def scores_of(clip: torch.Tensor) -> torch.Tensor:
        length = clip.shape[-1]
        if length > samples:
            raise BadInput(f"The clip has {length:,} samples, and the limit here is {samples:,}.")
        scores, frames = network(F.pad(clip, (0, samples - length)), torch.tensor([length]))
        return scores[:, : int(frames)]

    return scores_of
