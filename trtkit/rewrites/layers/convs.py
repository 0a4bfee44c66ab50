"""Recognizing and making the convolutions that the rewrites work on."""

from typing import TypeGuard

from torch import Tensor, nn

MAX_COLORS = 4  # a convolution on so few channels reads an image, and not a feature map

Sides = int | tuple[int, ...]  # one size for both sides, or the height's and the width's


def is_plain(layer: object, size: int) -> TypeGuard[nn.Conv2d]:
    """Recognize the usual convolution.

    Args:
        layer: Anything.
        size: The side of the kernel.

    Returns:
        Whether it is a dense, square `nn.Conv2d` of this size, padded with zeros to keep its sides.
    """
    if type(layer) is not nn.Conv2d:
        return False
    is_square = layer.kernel_size == (size, size) and layer.stride[0] == layer.stride[1]
    is_dense = layer.groups == 1 and layer.dilation == (1, 1)
    keeps_its_sides = layer.padding == (size // 2, size // 2) and layer.padding_mode == "zeros"
    return is_square and is_dense and keeps_its_sides


def conv_with(
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int = 1,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
) -> nn.Conv2d:
    """Make a frozen convolution from its values, on their device and in their precision.

    Args:
        weight: Shape (outputs, inputs in a group, height, width).
        bias: One value for each output, or None.
        groups: As for `nn.Conv2d`.
        stride: As for `nn.Conv2d`.
        padding: As for `nn.Conv2d`.
        dilation: As for `nn.Conv2d`.

    Returns:
        The layer.
    """
    outputs, inputs, height, width = weight.shape
    conv = nn.Conv2d(
        in_channels=inputs * groups,
        out_channels=outputs,
        kernel_size=(height, width),
        stride=stride,  # type: ignore[arg-type]
        padding=padding,  # type: ignore[arg-type]
        dilation=dilation,  # type: ignore[arg-type]
        groups=groups,
        device="meta",
    )
    conv.weight = frozen(weight)
    conv.bias = None if bias is None else frozen(bias)
    return conv


def frozen(tensor: Tensor) -> nn.Parameter:
    """Return a tensor as a contiguous parameter that needs no gradient."""
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)
