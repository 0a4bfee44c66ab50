"""Ways round the graphs for which TensorRT is known to build a wrong engine.

`build_engine` applies them to a copy of any ONNX file. `workarounds=False`, or
NBHELPERS_WORKAROUNDS=0, turns them off.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtkit.errors import BadInput, BuildFailed
from trtkit.export import plain_onnx
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime import libraries
from trtkit.runtime.known_bugs import workarounds_enabled

REVISION = 2  # part of the engine cache's key: raise it with any change here


def respell_grid_sample(node: Any) -> bool:
    """Opset 20 renamed the modes bilinear and bicubic. The parser reads the new names as nearest.

    Affects standard TensorRT, and TensorRT-RTX before 1.6. The old names are read rightly.
    """
    mode = node.attributes.get("mode") if node.op_type == "GridSample" else None
    if mode is None or mode.value not in ("linear", "cubic"):
        return False
    node.attributes["mode"] = ir.AttrString("mode", f"bi{mode.value}")
    return True


def give_a_bias(node: Any) -> bool:
    """An FP16 1x1 convolution with no bias, on one pixel, is wrong once HardSwish is fused to it.

    Seen in TensorRT-RTX 1.4 and 1.6, in MobileNetV3's head. A bias of 6e-8, the smallest number
    in FP16, leads to another kernel.
    """
    if not _is_pointwise(node):
        return False
    data, weight, bias = node.inputs[0], node.inputs[1], [*node.inputs, None][2]
    if any(isinstance(size, int) and size > 1 for size in list(data.shape or ())[2:]):
        return False
    if bias is not None and (bias.const_value is None or bias.const_value.numpy().any()):
        return False
    node.resize_inputs(3)
    node.replace_input_with(2, _constant(node, "bias", np.full(weight.shape[0], 2.0**-24)))
    return True


def part_convolutions(node: Any) -> bool:
    """Two FP16 1x1 convolutions with nothing between are fused into a kernel that is 5% out.

    Seen in TensorRT-RTX 1.4 and 1.6, in EfficientNet-B0's tail. A clamp to FP16's own range
    changes no number, and keeps them apart.
    """
    if not (_is_pointwise(node) and _is_pointwise((between := node.inputs[0]).producer())):
        return False
    if len(between.uses()) > 1:  # it has to be written out, so nothing is fused
        return False
    limits = [_constant(node, name, n) for name, n in (("low", -65504), ("high", 65504))]
    clamp = ir.node("Clip", [between, *limits], name=f"{between.name}.apart")
    clamp.outputs[0].name = f"{between.name}.clamped"
    node.graph.insert_before(node, clamp)
    node.replace_input_with(0, clamp.outputs[0])
    return True


# Each rewrite, and whether the installed TensorRT needs it.
WORKAROUNDS: dict[Callable[[Any], bool], Callable[[], bool]] = {
    respell_grid_sample: lambda: not libraries.is_rtx(at_least="1.6"),
    give_a_bias: libraries.is_rtx,
    part_convolutions: libraries.is_rtx,
}


def apply(path: Path, folder: Path) -> tuple[Path, list[str]]:
    """Return the file to build, a copy in `folder` if it changed, and the workarounds used."""
    try:
        model = plain_onnx.read_plain(file := OnnxFile(path))
    except BadInput:  # the parser gives the better account of a faulty graph
        return path, []
    nodes = list(model.graph.all_nodes())
    if libraries.is_rtx() and any(map(_overflows_before_its_scales, nodes)):
        raise BuildFailed(
            "An 8-bit product in FP16 with a scale for each channel gives NaN in TensorRT-RTX. "
            "Use one scale for each tensor, as `quantize` does, or quantise the FP32 model."
        )
    wanted = [rewrite for rewrite, needed in WORKAROUNDS.items() if needed()]
    used = [rewrite.__name__ for rewrite in wanted if sum(map(rewrite, nodes))]
    axes = [dim.dim_param for value in file.inputs for dim in value.type.tensor_type.shape.dim]
    if used or any(map(plain_onnx.is_placeholder, filter(None, axes))):
        path = plain_onnx.write(model, folder / path.name)
    return path, used


def opset_for(program: Any, usual: int) -> int:
    """Export a 2-D `grid_sample` under its old names, so that any tool builds the file rightly."""
    samples = [node for node in program.graph.nodes if "grid_sampler" in str(node.target)]
    all_2d = {node.meta["val"].ndim for node in samples} == {4}
    return 18 if all_2d and workarounds_enabled() else usual


def _overflows_before_its_scales(node: Any) -> bool:
    if node.op_type != "DequantizeLinear" or (scale := node.inputs[1].const_value) is None:
        return False
    product = any(user.op_type != "Conv" for user in node.successors())
    return product and scale.dtype == ir.DataType.FLOAT16 and scale.size > 1


def _is_pointwise(node: Any) -> bool:
    if node is None or node.op_type != "Conv" or node.domain:
        return False
    weight, source = node.inputs[1], node.inputs[1].producer()
    plain = weight.dtype == ir.DataType.FLOAT16 and weight.shape is not None
    quantised = source is not None and source.op_type == "DequantizeLinear"
    return plain and not quantised and set(list(weight.shape)[2:]) == {1}


def _constant(node: Any, name: str, values: Any) -> Any:
    tensor = ir.tensor(np.asarray(values, np.float16), name=f"{node.outputs[0].name}.{name}")
    constant = ir.node("Constant", [], {"value": tensor}, name=tensor.name)
    constant.outputs[0].name = tensor.name
    node.graph.insert_before(node, constant)
    return constant.outputs[0]
