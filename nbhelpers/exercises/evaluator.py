"""Working out in PyTorch what a small TensorRT network computes, so that it needs no GPU."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from trtkit.runtime.libraries import import_tensorrt

TrtObject: TypeAlias = Any  # which TensorRT is installed is known only at run time
TYPES = ("float32", "float16", "bfloat16", "int32", "int64", "bool")  # so named in both libraries
# For other operations, such as TANH, SUB and ABS, PyTorch has TensorRT's name in lower case.
_TORCH_NAMES = {
    "SUM": "add",
    "PROD": "mul",
    "MAX": "maximum",
    "MIN": "minimum",
    "FLOOR_DIV": "floor_divide",
    "EQUAL": "eq",
    "AND": "logical_and",
    "OR": "logical_or",
    "XOR": "logical_xor",
    "NOT": "logical_not",
}


class CannotJudge(Exception):
    """The network has a layer, or a setting of one, that is not known here."""


def evaluate(
    network: TrtObject, outputs: list[TrtObject], inputs: dict[TrtObject, torch.Tensor]
) -> list[torch.Tensor]:
    """Compute a network's outputs. Only the layers that they need are looked at.

    Args:
        network: TensorRT's network.
        outputs: The tensors of it that are wanted.
        inputs: The value of each of its inputs.

    Returns:
        The outputs' values.

    Raises:
        CannotJudge: If a layer that they need cannot be followed exactly.
    """
    values = dict(inputs)
    makers = {layer.get_output(i): layer for layer in network for i in range(layer.num_outputs)}

    def value_of(tensor: TrtObject) -> torch.Tensor:
        if tensor not in values:
            layer = makers[tensor]
            operands = [layer.get_input(i) for i in range(layer.num_inputs)]
            values.update(_run(layer, [value_of(x) for x in operands if x is not None]))
        return values[tensor]

    return [value_of(output) for output in outputs]


def _run(layer: TrtObject, inputs: list[torch.Tensor]) -> dict[TrtObject, torch.Tensor]:
    """Compute a layer in FP32, and round each of its outputs to the type that TensorRT gives it."""
    trt = import_tensorrt()
    kind = trt.ILayer.type.fget(layer).name  # some layers have a `type` that means something else
    outputs = [layer.get_output(i) for i in range(layer.num_outputs)]
    types = {getattr(trt, name): getattr(torch, name) for name in TYPES}
    try:
        # A network hands out plain ILayer objects, which hide their settings.
        classes = {name.upper(): name for name in dir(trt)}
        layer.__class__ = getattr(trt, classes[f"I{kind.replace('_', '')}LAYER"])
        made = _compute(kind, layer, [x.float() if x.is_floating_point() else x for x in inputs])
        results = made if isinstance(made, tuple) else (made,)
        if [result.shape for result in results] != [tuple(output.shape) for output in outputs]:
            raise NotImplementedError
        return {x: y.to(types[x.dtype]) for x, y in zip(outputs, results, strict=True)}
    except Exception as error:  # whatever is not followed exactly must never be called right
        raise CannotJudge(f"The checker cannot follow your {kind} layer.") from error


def _compute(
    kind: str, layer: TrtObject, inputs: list[torch.Tensor]
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    shape = tuple(layer.get_output(0).shape)
    match kind, inputs:
        case "CONSTANT", []:
            return torch.tensor(layer.weights).reshape(shape)
        case (("CAST" | "IDENTITY" | "SQUEEZE" | "UNSQUEEZE"), [x, *_]):
            return x.reshape(shape)
        case "ACTIVATION", [x] if layer.type.name == "CLIP":
            return x.clamp(layer.alpha, layer.beta)
        case "ACTIVATION", [x] if layer.type.name in ("RELU", "SIGMOID", "TANH"):
            return getattr(torch, layer.type.name.lower())(x)
        case (("ELEMENTWISE" | "UNARY"), _):
            return getattr(torch, _TORCH_NAMES.get(layer.op.name, layer.op.name.lower()))(*inputs)
        case "SELECT", [condition, if_true, if_false]:
            return torch.where(condition, if_true, if_false)
        case "CONCATENATION", _:
            return torch.cat(inputs, layer.axis)
        case "SHUFFLE", [x]:
            first = [layer.first_transpose[axis] for axis in range(x.ndim)]
            second = [layer.second_transpose[axis] for axis in range(len(shape))]
            between = [shape[second.index(axis)] for axis in range(len(shape))]
            return x.permute(first).reshape(between).permute(second)
        case "SLICE", [x] if layer.mode.name == "STRICT_BOUNDS":
            for axis, size in enumerate(shape):
                places = layer.start[axis] + layer.stride[axis] * torch.arange(size)
                x = x.index_select(axis, places)
            return x
        case "PADDING", [x]:
            top, left = layer.pre_padding_nd
            bottom, right = layer.post_padding_nd
            return F.pad(x, (left, right, top, bottom))
        case "CONVOLUTION", [x]:
            return _convolve(layer, x)
        case "POOLING", [x] if layer.type.name in ("MAX", "AVERAGE"):
            return _pool(layer, x)
        case "TOPK", [x]:
            return x.topk(layer.k, layer.axes.bit_length() - 1, largest=layer.op.name == "MAX")
        case "GRID_SAMPLE", [x, grid]:
            modes = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}
            edges = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}
            mode = modes[layer.interpolation_mode.name]
            edge = edges[layer.sample_mode.name]
            return F.grid_sample(x, grid, mode, edge, layer.align_corners)
    raise NotImplementedError


def _convolve(layer: TrtObject, x: torch.Tensor) -> torch.Tensor:
    channels = layer.get_output(0).shape[1]
    kernel = torch.tensor(layer.kernel).float().reshape(channels, -1, *layer.kernel_size_nd)
    bias = torch.tensor(layer.bias).float() if layer.bias.size else None
    dilation = tuple(layer.dilation_nd)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel.shape[2:], dilation, strict=True)]
    return F.conv2d(
        _pad(layer, x, spans),
        kernel,
        bias,
        stride=tuple(layer.stride_nd),
        dilation=dilation,
        groups=layer.num_groups,
    )


def _pool(layer: TrtObject, x: torch.Tensor) -> torch.Tensor:
    window = tuple(layer.window_size_nd)
    stride = tuple(layer.stride_nd)
    if layer.type.name == "MAX":
        return F.max_pool2d(_pad(layer, x, window, fill=-torch.inf), window, stride)
    padding_counts = float(not layer.average_count_excludes_padding)
    counted = _pad(layer, torch.ones_like(x), window, fill=padding_counts)
    means = F.avg_pool2d(_pad(layer, x, window), window, stride)
    return means / F.avg_pool2d(counted, window, stride)


def _pad(
    layer: TrtObject, x: torch.Tensor, window: Sequence[int], fill: float = 0.0
) -> torch.Tensor:
    """Pad an image as a convolution or a pool does: to just the size that its output needs."""
    widths = []
    for axis in (1, 0):  # F.pad starts from the last axis
        steps = layer.get_output(0).shape[2 + axis] - 1
        total = steps * layer.stride_nd[axis] + window[axis] - x.shape[2 + axis]
        before = layer.pre_padding[axis]
        if layer.padding_mode.name == "SAME_UPPER":
            before = max(total, 0) // 2
        elif layer.padding_mode.name == "SAME_LOWER":
            before = max(total + 1, 0) // 2
        widths += [before, total - before]
    return F.pad(x, widths, value=fill)
