"""Small ImageNet-shaped models with random weights, for studying how structure sets speed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from trtkit.errors import BadInput

WIDTHS = (64, 128, 256)
CLASSES = 1000
PATCH_SIZE = 16


class Residual(nn.Sequential):
    """Layers with a shortcut around them."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def small_cnn(group: int = 1, separable: bool = False, residual: bool = False) -> nn.Module:
    """Make an untrained stem, three stages of two 3x3 convolutions, and a head of 1,000 classes.

    Args:
        group: How many groups each convolution's channels are split into.
        separable: Makes each convolution a depthwise and a pointwise one. `group` then splits
            the pointwise one.
        residual: Adds a shortcut around each stage's second convolution.

    Returns:
        The model, in evaluation mode.

    Raises:
        BadInput: If `group` does not divide the narrowest width.

    Example:
        ```python
        logits = small_cnn(separable=True)(torch.randn(1, 3, 224, 224))
        ```
    """
    if group < 1 or WIDTHS[0] % group:
        raise BadInput(f"group must divide {WIDTHS[0]}, the narrowest width, but is {group}.")

    def unit(in_width: int, out_width: int, stride: int) -> list[nn.Module]:
        if not separable:
            return [nn.Conv2d(in_width, out_width, 3, stride, padding=1, groups=group), nn.ReLU()]
        depthwise = nn.Conv2d(in_width, in_width, 3, stride, padding=1, groups=in_width)
        pointwise = nn.Conv2d(in_width, out_width, 1, groups=group)
        return [depthwise, pointwise, nn.ReLU()]

    join = Residual if residual else nn.Sequential
    layers: list[nn.Module] = [nn.Conv2d(3, WIDTHS[0], 3, stride=2, padding=1), nn.ReLU()]
    for in_width, out_width in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
        second = join(*unit(out_width, out_width, stride=1))
        layers += [*unit(in_width, out_width, stride=2), second]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], CLASSES)]
    model = nn.Sequential(*layers)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):  # by default the signal fades, and any output agrees
            nn.init.kaiming_normal_(module.weight)
    return model.eval().requires_grad_(False)


class Attention(nn.Module):
    """Self-attention over tokens of `width`, whose `heads` are `inner` wide together."""

    def __init__(self, width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * inner)
        self.out = nn.Linear(inner, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.qkv(x).unflatten(2, (3, self.heads, -1))  # [B, S, 3, H, D]
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each [B, H, S, D]
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.out(attended.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    """An untrained classifier: a patch embedding, one attention layer and one MLP.

    Args:
        embed_dim: The width of a token.
        expansion: How many times wider the MLP is.
        patch_size: The side of a patch, in pixels.
        num_heads: The number of attention heads.
        reduction_factor: How many times narrower the attention is.
        layer_norm: Normalizes before the attention and before the MLP.
        residual: Adds a shortcut around each of them.

    Raises:
        BadInput: If a size is under 1, or the heads do not divide the attention's width.

    Example:
        ```python
        logits = TransformerBlock(num_heads=4)(torch.randn(1, 3, 224, 224))
        ```
    """

    def __init__(
        self,
        embed_dim: int = 192,
        expansion: int = 1,
        patch_size: int = PATCH_SIZE,
        num_heads: int = 1,
        reduction_factor: int = 1,
        layer_norm: bool = False,
        residual: bool = False,
    ) -> None:
        super().__init__()
        if min(embed_dim, expansion, patch_size, num_heads, reduction_factor) < 1:
            raise BadInput("Every size of a transformer block must be at least 1.")
        if embed_dim % (reduction_factor * num_heads):
            raise BadInput(
                f"The embedding width ({embed_dim}) must be a multiple of the reduction factor "
                f"({reduction_factor}) times the number of heads ({num_heads})."
            )
        norm = nn.LayerNorm if layer_norm else nn.Identity
        join = Residual if residual else nn.Sequential
        attention_width = embed_dim // reduction_factor
        mlp_width = embed_dim * expansion
        self.patches = nn.Conv2d(3, embed_dim, patch_size, stride=patch_size)
        self.attention = join(norm(embed_dim), Attention(embed_dim, attention_width, num_heads))
        self.mlp = join(
            norm(embed_dim),
            nn.Linear(embed_dim, mlp_width),
            nn.GELU(),
            nn.Linear(mlp_width, embed_dim),
        )
        self.head = nn.Linear(embed_dim, CLASSES)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):  # with random ones, the output barely follows the input
                nn.init.zeros_(parameter)
        self.eval().requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return scores of (batch, 1000) for `images` of (batch, 3, height, width)."""
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        return self.head(self.mlp(self.attention(tokens)).mean(1))


@dataclass(frozen=True)
class Toy:
    """Names one of these models for `load_model`.

    Attributes:
        attention: True for a `TransformerBlock`, and False for a `small_cnn`.
        settings: Its keyword arguments.
    """

    attention: bool = False
    settings: Mapping[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What a results table calls it."""
        kind = "transformer block" if self.attention else "small CNN"
        return kind + "".join(f", {key}={value}" for key, value in self.settings.items())

    def build(self) -> nn.Module:
        """Make the model."""
        make: Callable[..., nn.Module] = TransformerBlock if self.attention else small_cnn
        return make(**self.settings)
