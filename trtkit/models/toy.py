"""Small ImageNet-shaped models with random weights, for studying how structure sets speed."""

import torch
import torch.nn.functional as F
from torch import nn

from trtkit.errors import BadInput

WIDTHS = (64, 128, 256)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def small_cnn(group: int = 1, separable: bool = False, residual: bool = False) -> nn.Module:
    """Return an untrained stem, three stages of two 3x3 convolutions, and a head of 1,000 classes.

    `group` splits each convolution's channels. `separable` makes each a depthwise and a pointwise
    one, of which `group` splits the second. `residual` adds a skip round each stage's second.
    """
    if group < 1 or WIDTHS[0] % group:
        raise BadInput(f"group must divide {WIDTHS[0]}, the narrowest width, but is {group}.")

    def unit(before: int, after: int, stride: int) -> list[nn.Module]:
        if separable:
            across = nn.Conv2d(before, before, 3, stride, 1, groups=before)
            return [across, nn.Conv2d(before, after, 1, groups=group), nn.ReLU()]
        return [nn.Conv2d(before, after, 3, stride, 1, groups=group), nn.ReLU()]

    layers: list[nn.Module] = [nn.Conv2d(3, WIDTHS[0], 3, 2, 1), nn.ReLU()]
    for before, after in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
        second = (Residual if residual else nn.Sequential)(*unit(after, after, 1))
        layers += [*unit(before, after, 2), second]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], 1000)
    model = nn.Sequential(*layers, *head)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):  # by default the signal fades, and any output agrees
            nn.init.kaiming_normal_(module.weight)
    return model.eval().requires_grad_(False)


class Attention(nn.Module):
    def __init__(self, width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * inner), nn.Linear(inner, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.out(attended.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    """An untrained classifier: patches of `patch_size` pixels, one attention layer and one MLP.

    Tokens are `embed_dim` wide. Attention has `num_heads` and is `reduction_factor` times narrower,
    and the MLP is `expansion` times wider. `layer_norm` and `residual` add those to both.
    """

    def __init__(
        self,
        embed_dim: int = 192,
        expansion: int = 1,
        patch_size: int = 16,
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
        inner, wide = embed_dim // reduction_factor, embed_dim * expansion
        self.patches = nn.Conv2d(3, embed_dim, patch_size, patch_size)
        self.attention = join(norm(embed_dim), Attention(embed_dim, inner, num_heads))
        mlp = nn.Linear(embed_dim, wide), nn.GELU(), nn.Linear(wide, embed_dim)
        self.mlp = join(norm(embed_dim), *mlp)
        self.head = nn.Linear(embed_dim, 1000)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):  # with random ones, the output barely follows the input
                nn.init.zeros_(parameter)
        self.eval().requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return scores of (batch, 1000) for `images` of (batch, 3, height, width)."""
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        return self.head(self.mlp(self.attention(tokens)).mean(1))
