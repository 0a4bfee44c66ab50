"""Ways round the graphs for which TensorRT is known to build a wrong engine.

`build_engine` applies them to a copy of any ONNX file. `workarounds=False`, or
NBHELPERS_WORKAROUNDS=0, turns them off.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.running.runtime import workarounds_enabled

REVISION = 1  # part of the engine cache's key: raise it with any change here


def respell_grid_sample(node: Any, ir: Any) -> bool:
    """Opset 20 renamed the modes bilinear and bicubic. The parser reads the new names as nearest.

    Affects standard TensorRT, and TensorRT-RTX before 1.6. The old names are read rightly.
    """
    mode = node.attributes.get("mode") if node.op_type == "GridSample" else None
    if mode is None or mode.value not in ("linear", "cubic"):
        return False
    node.attributes["mode"] = ir.AttrString("mode", f"bi{mode.value}")
    return True


def give_a_bias(node: Any, ir: Any) -> bool:
    """An FP16 1x1 convolution with no bias, on one pixel, is wrong once HardSwish is fused to it.

    Seen in TensorRT-RTX 1.4 and 1.6, in MobileNetV3's head. A bias of 6e-8, the smallest number
    in FP16, leads to another kernel.
    """
    if not _is_pointwise(node, ir):
        return False
    data, weight, bias = node.inputs[0], node.inputs[1], [*node.inputs, None][2]
    if any(isinstance(size, int) and size > 1 for size in list(data.shape or ())[2:]):
        return False
    if bias is not None and (bias.const_value is None or bias.const_value.numpy().any()):
        return False
    node.resize_inputs(3)
    node.replace_input_with(2, _constant(node, ir, "bias", np.full(weight.shape[0], 2.0**-24)))
    return True


def part_convolutions(node: Any, ir: Any) -> bool:
    """Two FP16 1x1 convolutions with nothing between are fused into a kernel that is 5% out.

    Seen in TensorRT-RTX 1.4 and 1.6, in EfficientNet-B0's tail. A clamp to FP16's own range
    changes no number, and keeps them apart.
    """
    if not (_is_pointwise(node, ir) and _is_pointwise((between := node.inputs[0]).producer(), ir)):
        return False
    if len(between.uses()) > 1:  # it has to be written out, so nothing is fused
        return False
    limits = [_constant(node, ir, name, n) for name, n in (("low", -65504), ("high", 65504))]
    clamp = ir.node("Clip", [between, *limits], name=f"{between.name}.apart")
    clamp.outputs[0].name = f"{between.name}.clamped"
    node.graph.insert_before(node, clamp)
    node.replace_input_with(0, clamp.outputs[0])
    return True


class Workaround(NamedTuple):
    rewrite: Callable[[Any, Any], bool]
    operator: str
    needed: Callable[[], bool]


WORKAROUNDS = [
    Workaround(respell_grid_sample, "GridSample", lambda: not libraries.is_rtx(at_least="1.6")),
    Workaround(give_a_bias, "Conv", libraries.is_rtx),
    Workaround(part_convolutions, "Conv", libraries.is_rtx),
]


def apply(path: Path, folder: Path) -> tuple[Path, list[str]]:
    """Return the file to build, a copy in `folder` if it changed, and the workarounds used."""
    from onnxscript import ir

    model: Any = ir.load(path)
    nodes = [*model.graph.all_nodes(), *(n for f in model.functions.values() for n in f)]
    wanted = [w for w in WORKAROUNDS if w.needed() and any(n.op_type == w.operator for n in nodes)]
    if any(n.op_type == "Conv" and n.inputs[0].shape is None for n in nodes if n.inputs[0:1]):
        with suppress(Exception):  # the parser gives the better account of a faulty graph
            ir.passes.common.ShapeInferencePass(strict_mode=False)(model)
    used = [w.rewrite.__name__ for w in wanted if sum(w.rewrite(node, ir) for node in nodes)]
    if used:
        ir.save(model, path := folder / path.name, external_data="weights.data")
    return path, used


def opset_for(program: Any, usual: int) -> int:
    """Export a 2-D `grid_sample` under its old names, so that any tool builds the file rightly."""
    samples = [node for node in program.graph.nodes if "grid_sampler" in str(node.target)]
    all_2d = {node.meta["val"].ndim for node in samples} == {4}
    return 18 if all_2d and workarounds_enabled() else usual


def _is_pointwise(node: Any, ir: Any) -> bool:
    if node is None or node.op_type != "Conv" or node.domain:
        return False
    weight, source = node.inputs[1], node.inputs[1].producer()
    plain = weight.dtype == ir.DataType.FLOAT16 and weight.shape is not None
    quantised = source is not None and source.op_type == "DequantizeLinear"
    return plain and not quantised and set(list(weight.shape)[2:]) == {1}


def _constant(node: Any, ir: Any, name: str, values: Any) -> Any:
    tensor = ir.tensor(np.asarray(values, np.float16), name=f"{node.outputs[0].name}.{name}")
    constant = ir.node("Constant", [], {"value": tensor}, name=tensor.name)
    constant.outputs[0].name = tensor.name
    node.graph.insert_before(node, constant)
    return constant.outputs[0]
