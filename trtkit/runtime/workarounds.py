"""Workarounds for the graphs that TensorRT is known to build wrongly.

`build_engine` applies them to a copy of any ONNX file. `workarounds=False`, or
NBHELPERS_WORKAROUNDS=0, turns them off. A plan's metadata lists those used, by function name.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from torch.export import ExportedProgram

from trtkit.errors import BadInput, BuildFailed
from trtkit.export import plain_onnx
from trtkit.export.onnx_file import OnnxFile, is_placeholder
from trtkit.runtime import libraries
from trtkit.runtime.known_bugs import workarounds_enabled

REVISION = 2  # part of the engine cache's key: raise it with any change to what is built
FP16_MAX = 65504
FP16_SMALLEST = 2.0**-24
OPSET_WITH_OLD_GRID_SAMPLE_NAMES = 18


def respell_grid_sample(node: ir.Node) -> bool:
    """Give a GridSample node's mode its old name.

    Opset 20 renamed the modes bilinear and bicubic, and the parser reads the new names as nearest.
    That affects standard TensorRT, and TensorRT-RTX before 1.6.

    Args:
        node: Any node.

    Returns:
        Whether it was changed.
    """
    if node.op_type != "GridSample":
        return False
    mode = node.attributes.get("mode")
    if mode is None or mode.value not in ("linear", "cubic"):
        return False
    node.attributes["mode"] = ir.AttrString("mode", f"bi{mode.value}")
    return True


def give_a_bias(node: ir.Node) -> bool:
    """Give an FP16 1x1 convolution on one pixel a bias of 6e-8, the smallest number in FP16.

    With no bias it is wrong once HardSwish is fused to it, and a bias leads to another kernel.
    Seen in TensorRT-RTX 1.4 and 1.6, in MobileNetV3's head.

    Args:
        node: Any node.

    Returns:
        Whether it was changed.
    """
    if not _is_fp16_pointwise_conv(node):
        return False
    if _has_several_pixels(_input(node, 0)) or _has_bias(node):
        return False
    channels = _dims(_input(node, 1))[0]
    assert isinstance(channels, int)  # a weight's shape is fixed
    node.resize_inputs(3)
    node.replace_input_with(2, _add_constant(node, "bias", np.full(channels, FP16_SMALLEST)))
    return True


def part_convolutions(node: ir.Node) -> bool:
    """Put a clamp between two FP16 1x1 convolutions. It is to FP16's range, so changes no number.

    With nothing between them they are fused into a kernel that is 5% out. Seen in TensorRT-RTX 1.4
    and 1.6, in EfficientNet-B0's tail.

    Args:
        node: Any node. It is changed if it is the second of such a pair.

    Returns:
        Whether it was changed.
    """
    if not _is_fp16_pointwise_conv(node):
        return False
    between = _input(node, 0)
    first = between.producer()
    if first is None or not _is_fp16_pointwise_conv(first):
        return False
    if len(between.uses()) > 1:  # it has to be written out, so nothing is fused
        return False
    low = _add_constant(node, "low", -FP16_MAX)
    high = _add_constant(node, "high", FP16_MAX)
    clamp = ir.node("Clip", [between, low, high], name=f"{between.name}.apart")
    clamp.outputs[0].name = f"{between.name}.clamped"
    node.prepend(clamp)
    node.replace_input_with(0, clamp.outputs[0])
    return True


# Each workaround, and whether the installed TensorRT needs it.
WORKAROUNDS: dict[Callable[[ir.Node], bool], Callable[[], bool]] = {
    respell_grid_sample: lambda: not libraries.is_rtx(at_least="1.6"),
    give_a_bias: libraries.is_rtx,
    part_convolutions: libraries.is_rtx,
}


def apply_workarounds(path: Path, folder: Path) -> tuple[Path, list[str]]:
    """Apply the workarounds that the installed TensorRT needs. The file itself is never changed.

    Args:
        path: An ONNX file.
        folder: Where to write a changed copy.

    Returns:
        The file to build, and the names of the workarounds that changed it.

    Raises:
        BuildFailed: TensorRT would build the graph wrongly, and there is no workaround.
    """
    try:
        file = OnnxFile(path)
        model = plain_onnx.read_plain(file)
    except BadInput:  # the parser gives the better account of a faulty graph
        return path, []
    nodes = list(model.graph.all_nodes())
    if libraries.is_rtx() and any(_overflows_before_its_scales(node) for node in nodes):
        raise BuildFailed(
            "A quantized matmul in FP16 with a scale for each channel gives NaN in TensorRT-RTX. "
            "Use one scale for each tensor, as `quantize` does, or quantize the FP32 model."
        )

    used = []
    for workaround, is_needed in WORKAROUNDS.items():
        if not is_needed():
            continue
        changed_nodes = [node for node in nodes if workaround(node)]
        if changed_nodes:
            used.append(workaround.__name__)
    if used or _has_placeholder_axis(file):
        path = plain_onnx.write(model, folder / path.name)
    return path, used


def opset_for(program: ExportedProgram, usual: int) -> int:
    """Choose an opset in which any tool builds a 2-D `grid_sample` rightly.

    Args:
        program: The traced model.
        usual: The opset for any other model.

    Returns:
        The opset to export with.
    """
    samplers = [node for node in program.graph.nodes if "grid_sampler" in str(node.target)]
    ranks = {node.meta["val"].ndim for node in samplers}
    if ranks == {4} and workarounds_enabled():
        return OPSET_WITH_OLD_GRID_SAMPLE_NAMES
    return usual


def _has_placeholder_axis(file: OnnxFile) -> bool:
    """TensorRT takes axes of one name to be equal, even if the name only means "any size"."""
    names = [dim.dim_param for value in file.inputs for dim in value.type.tensor_type.shape.dim]
    return any(is_placeholder(name) for name in names if name)


def _overflows_before_its_scales(node: ir.Node) -> bool:
    if node.op_type != "DequantizeLinear":
        return False
    scale = _input(node, 1).const_value
    if scale is None:
        return False
    feeds_a_matmul = any(user.op_type != "Conv" for user in node.successors())
    is_per_channel_fp16 = scale.dtype == ir.DataType.FLOAT16 and scale.size > 1
    return feeds_a_matmul and is_per_channel_fp16


def _is_fp16_pointwise_conv(node: ir.Node) -> bool:
    if node.op_type != "Conv" or node.domain:
        return False
    weight = _input(node, 1)
    if weight.dtype != ir.DataType.FLOAT16:
        return False
    source = weight.producer()
    if source is not None and source.op_type == "DequantizeLinear":
        return False
    kernel_sizes = set(_dims(weight)[2:])
    return kernel_sizes == {1}


def _has_several_pixels(data: ir.Value) -> bool:
    return any(isinstance(size, int) and size > 1 for size in _dims(data)[2:])


def _has_bias(conv: ir.Node) -> bool:
    """A bias of zeros counts as none, since TensorRT drops it."""
    bias = conv.inputs[2] if len(conv.inputs) > 2 else None
    if bias is None:
        return False
    return bias.const_value is None or bool(bias.const_value.numpy().any())


def _input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None  # only an optional input can be left out
    return value


def _dims(value: ir.Value) -> list[int | ir.SymbolicDim]:
    return list(value.shape or ())


def _add_constant(node: ir.Node, name: str, values: ArrayLike) -> ir.Value:
    """Insert an FP16 constant just before `node`."""
    tensor = ir.tensor(np.asarray(values, np.float16), name=f"{node.outputs[0].name}.{name}")
    constant = ir.node("Constant", [], {"value": tensor}, name=tensor.name)
    constant.outputs[0].name = tensor.name
    node.prepend(constant)
    return constant.outputs[0]
