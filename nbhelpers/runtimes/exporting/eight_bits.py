"""Eight bits by NVIDIA's ModelOpt: calibrating a module, and its quantisers as ONNX nodes."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset21
from torch import nn

from nbhelpers.errors import BadInput, Unavailable, brief
from nbhelpers.progress import progress, quietly
from nbhelpers.runtimes.advice import explain
from nbhelpers.runtimes.baselines import copy_of
from nbhelpers.runtimes.exporting.calls import Flat, Inputs, name_inputs

BITS = {"int8": 8, "fp8": (4, 3)}  # as ModelOpt writes them
op: Any = opset21


def quantize(
    model: nn.Module,
    calls: Sequence[Inputs],
    precision: str = "int8",
    *,
    leave_out: Sequence[str] = (),
) -> nn.Module:
    """Return a copy of `model`, calibrated by ModelOpt in "int8" or "fp8", for `export_onnx`.

    `calls` is a list of typical inputs. Each `nn.Linear` and convolution gets one scale for its
    input and one for its weights, but for a stem on up to 4 channels, the last layer, and those
    that a pattern in `leave_out` names. The copy runs in PyTorch, where it only rounds: no faster.

    Example:

        quantized = quantize(model, images.split(32), leave_out=["blocks.0.*"])
        export_onnx(quantized, x, "int8.onnx")
    """
    if precision not in BITS or not isinstance(calls, list | tuple) or not calls:
        raise BadInput("quantize takes a list of calls to calibrate on, and 'int8' or 'fp8'.")
    try:
        with quietly():
            import modelopt.torch.quantization as modelopt
    except ImportError as error:
        raise Unavailable(f"ModelOpt does not load ({brief(error)}). Run: make install") from error

    @torch.no_grad()
    def run(model: nn.Module, calls: Sequence[Inputs] = calls) -> None:
        like = next(model.parameters(), torch.empty(0))
        for call in progress(calls, "Calibrating"):
            tensors = name_inputs(model, call).values()
            given = [x.to(like) if x.is_floating_point() else x.to(like.device) for x in tensors]
            try:
                Flat(model, call).call([x.clone() for x in given])
            except Exception as error:  # the user's own code
                raise BadInput(f"A call to calibrate on fails. {explain(error)}") from error

    model, ran = copy_of(model).eval().requires_grad_(False), list[Any]()
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}
    hooks = [layer.register_forward_pre_hook(lambda m, _: ran.append(m)) for layer in names]
    run(model, calls[:1])
    for hook in hooks:
        hook.remove()
    inner = [layer for layer in ran[:-1] if getattr(layer, "in_channels", 5) > 4]
    chosen = {names[layer] for layer in inner or ran}
    for pattern in leave_out:
        if not (matched := {name for name in names.values() if fnmatchcase(name, pattern)}):
            raise BadInput(f"leave_out has {pattern!r}, which names no nn.Linear or convolution.")
        chosen -= matched
    if not chosen:
        raise BadInput("No nn.Linear or convolution module is left to quantise.")
    settings: list[Any] = [{"quantizer_name": "*", "enable": False}]
    for name in sorted(chosen):
        for side in ("input", "weight"):
            place, scale = f"{name}.{side}_quantizer".lstrip("."), {"num_bits": BITS[precision]}
            settings.append({"quantizer_name": place, "cfg": scale | {"axis": None}})
    with quietly(), redirect_stdout(io.StringIO()):
        return modelopt.quantize(model, {"quant_cfg": settings, "algorithm": "max"}, run)


def is_quantizer(node: Any) -> bool:
    """Say whether a traced node is ModelOpt's, which rounds a tensor to fewer bits and back."""
    return str(getattr(node, "target", "")) == "tensorrt.quantize_op.default"


def translations(program: torch.export.ExportedProgram) -> dict[Any, Any]:
    """Return how to write a program's quantisers, if it has any. Refuse what TensorRT lacks."""
    if "dynamic_block_quantize_op" in program.graph_module.code:
        raise BadInput("Scales for blocks, as in INT4 and FP4, need ModelOpt's own export.")
    quantizers = list(filter(is_quantizer, program.graph.nodes))
    for node in quantizers:
        given: list[Any] = [*node.args, None, None, None]  # defaults are left off
        _, peak, bits, _, unsigned, *_ = given
        scales = [size for size in peak.meta["val"].shape if size > 1]
        if bits not in (8, None) or unsigned or len(scales) > 1:
            raise BadInput("Only signed INT8 and FP8 export, with a scale a tensor or a channel.")
    return {node.target: _q_dq for node in quantizers}


def _q_dq(x: Any, amax: Any, num_bits: int = 8, exponent_bits: int = 0, *_: Any, **__: Any) -> Any:
    """Write a quantiser as a Q and a DQ node, with its scale in the type of `x`."""
    kind = ir.DataType.FLOAT8E4M3FN if exponent_bits else ir.DataType.INT8
    axes = [axis for axis, size in enumerate(amax.shape) if size > 1]
    shape = np.array([amax.shape[axis] for axis in axes], np.int64)
    peak = op.Cast(op.Reshape(amax, op.Constant(value=ir.tensor(shape))), to=ir.DataType.FLOAT)
    scale = op.Div(peak, op.Constant(value_float=448.0 if exponent_bits else 127.0))
    scale = op.Cast(op.Max(scale, op.Constant(value_float=2.0**-24)), to=x.dtype)  # never 0
    zero = op.Constant(value=ir.tensor(np.zeros(shape, kind.numpy())))
    axis = {"axis": axes[0] - len(amax.shape) + len(x.shape)} if axes else {}
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero, **axis), scale, zero, **axis)
