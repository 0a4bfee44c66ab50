"""INT8 for an ONNX file: ONNX Runtime's quantiser, set up as TensorRT needs it."""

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
from nbhelpers.runtimes import plain_onnx
from nbhelpers.runtimes.exporting.calls import Inputs, in_order
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.running.runtime import admit_all

OPERATORS = ["Conv", "Gemm", "MatMul"]


class _Batches(quantization.CalibrationDataReader):
    """Hands batches over one at a time, so that only one batch's activations are ever held."""

    def __init__(self, feeds: list[dict[str, Any]]) -> None:
        self._feeds = feeds
        self.set_range(0, len(feeds))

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
    batches: Sequence[Inputs],
    path: StrPath,
    *,
    percentile: float | None = None,
    per_channel: bool = True,
    leave_out: Sequence[str] = (),
) -> Path:
    """Write a copy of an FP32 ONNX file in INT8, by ONNX Runtime's quantiser. Return its path.

    Each of `batches` is a tensor, or a tuple or dict of them. An activation's range is the largest
    size seen on them, or that `percentile` of the sizes. The nodes in `leave_out` stay in FP32.
    """
    model = OnnxFile(onnx_path)
    if model.precision != "fp32" or not len(batches):
        raise BadInput("quantize_int8 needs an FP32 model, and at least one batch.")
    names, feeds = [value.name for value in model.inputs], []
    for batch in batches:
        named = in_order(batch, names, "Each batch must have")
        tensors = admit_all(model.specs, (), named, torch.device("cpu"))
        feeds.append({name: x.numpy() for name, x in zip(names, tensors, strict=True)})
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
            plain_onnx.write(plain_onnx.read_plain(model), Path(folder, "plain.onnx")),
            Path(folder, "model.onnx"),
            _Batches(feeds),
            op_types_to_quantize=OPERATORS,
            per_channel=per_channel,
            nodes_to_exclude=list(leave_out),
            calibrate_method=methods.Percentile if percentile else methods.MinMax,
            extra_options=options,
        )
        return write_whole(path, Path(folder, "model.onnx").read_bytes())
