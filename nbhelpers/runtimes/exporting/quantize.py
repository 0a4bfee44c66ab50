"""Fewer bits for an ONNX file: ONNX Runtime's converters, set up as TensorRT needs them."""

import contextlib
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from onnxruntime import quantization

from nbhelpers.errors import BadInput
from nbhelpers.paths import StrPath, write_whole
from nbhelpers.progress import quietly
from nbhelpers.runtimes.onnx_file import OnnxFile

OPERATORS = ["Conv", "Gemm", "MatMul"]


class _Batches(quantization.CalibrationDataReader):
    """Hands batches over one at a time, so that only one batch's activations are ever held."""

    def __init__(self, name: str, batches: Sequence[torch.Tensor]) -> None:
        self._feeds = [{name: batch.cpu().numpy()} for batch in batches]
        self.set_range(0, len(batches))

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._pending = iter(self._feeds[start_index:end_index])

    def get_next(self) -> Any:
        return next(self._pending, None)


def quantizable_nodes(onnx_path: StrPath) -> list[str]:
    """Return the names of the convolutions and matrix products, in the order they run."""
    return [node.name for node in OnnxFile(onnx_path).model.graph.node if node.op_type in OPERATORS]


def quantize_int8(
    onnx_path: StrPath,
    batches: Sequence[torch.Tensor],
    path: StrPath,
    *,
    percentile: float | None = None,
    per_channel: bool = True,
    leave_out: Sequence[str] = (),
) -> Path:
    """Write a copy of a one-input FP32 model with Q/DQ nodes before its convolutions and products.

    An activation's range is the largest size seen on `batches`, or that `percentile` of the sizes.
    Nodes named in `leave_out` stay in floating point.
    """
    model = OnnxFile(onnx_path)
    if len(model.inputs) != 1 or model.precision != "fp32" or not len(batches):
        raise BadInput("quantize_int8 needs an FP32 model with one input, and at least one batch.")
    if unknown := set(leave_out) - set(quantizable_nodes(onnx_path)):
        raise BadInput(f"leave_out names {sorted(unknown)}: see quantizable_nodes for the choices.")
    options = {
        # TensorRT takes only a zero point of 0, keeps biases in floating point, and fuses the
        # next layer's Q into this one by itself.
        "ActivationSymmetric": True,
        "WeightSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": OPERATORS,
        "AddQDQPairToWeight": True,
        "CalibTensorRangeSymmetric": True,
        "CalibPercentile": percentile,
        "CalibStridedMinMax": 1,
    }
    methods = quantization.CalibrationMethod
    with (
        tempfile.TemporaryDirectory() as folder,
        quietly(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        quantization.quantize_static(
            model.path,
            Path(folder, "model.onnx"),
            _Batches(model.inputs[0].name, batches),
            op_types_to_quantize=OPERATORS,
            per_channel=per_channel,
            nodes_to_exclude=list(leave_out),
            calibrate_method=methods.Percentile if percentile else methods.MinMax,
            extra_options=options,
        )
        return write_whole(path, Path(folder, "model.onnx").read_bytes())
