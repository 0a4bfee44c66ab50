"""ModelOpt's quantizers as ONNX's QuantizeLinear and DequantizeLinear (Q/DQ) nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset21
from torch import fx
from torch.export import ExportedProgram

from trtkit.errors import BadInput
from trtkit.export.calls import Model
from trtkit.export.quantization import is_quantizer

OPSET = 21
MAX_INT8 = 127.0
MAX_FP8 = 448.0
MIN_SCALE = 2.0**-24  # the smallest FP16 number above 0
op: Any = opset21  # its annotations describe eager evaluation, not the values of a graph


def translations(program: ExportedProgram) -> dict[Callable[..., object], Model]:
    """Return how to write a program's quantizers.

    Args:
        program: A traced model.

    Returns:
        A `custom_translation_table` for `torch.onnx.export`; empty if there are no quantizers.

    Raises:
        BadInput: For a kind of quantizer that this export does not support.
    """
    if "dynamic_block_quantize_op" in program.graph_module.code:
        raise BadInput("Scales for blocks, as in INT4 and FP4, need ModelOpt's own export.")
    quantizers = [node for node in program.graph.nodes if is_quantizer(node)]
    if not all(_is_supported(node) for node in quantizers):
        raise BadInput("Only signed INT8 and FP8 export, with a scale a tensor or a channel.")
    return {node.target: _q_dq for node in quantizers}


def _is_supported(node: fx.Node) -> bool:
    names = ("x", "amax", "num_bits", "exponent_bits", "unsigned")
    given = dict(zip(names, node.args, strict=False))  # defaults are left off
    if given.get("num_bits") not in (8, None) or given.get("unsigned"):
        return False
    amax = given["amax"]
    assert isinstance(amax, fx.Node)
    return sum(size > 1 for size in amax.meta["val"].shape) <= 1


def _q_dq(
    x: Any, amax: Any, num_bits: int = 8, exponent_bits: int = 0, *_: object, **__: object
) -> ir.Value:
    """Write a quantizer as a Q and a DQ node, with its scale in the type of `x`."""
    is_fp8 = exponent_bits > 0
    dtype = ir.DataType.FLOAT8E4M3FN if is_fp8 else ir.DataType.INT8
    channel_axes = [axis for axis, size in enumerate(amax.shape) if size > 1]  # none, or one
    shape = np.array([amax.shape[axis] for axis in channel_axes], np.int64)
    peak = op.Cast(op.Reshape(amax, op.Constant(value=ir.tensor(shape))), to=ir.DataType.FLOAT)
    scale = op.Div(peak, op.Constant(value_float=MAX_FP8 if is_fp8 else MAX_INT8))
    scale = op.Cast(op.Max(scale, op.Constant(value_float=MIN_SCALE)), to=x.dtype)
    zero = op.Constant(value=ir.tensor(np.zeros(shape, dtype.numpy())))
    attributes = {}
    if channel_axes:  # amax broadcasts from the last axis
        attributes["axis"] = channel_axes[0] + len(x.shape) - len(amax.shape)
    quantized = op.QuantizeLinear(x, scale, zero, **attributes)
    return op.DequantizeLinear(quantized, scale, zero, **attributes)
