"""INT8 for an ONNX file: ONNX Runtime's quantizer, set up as TensorRT needs it."""

import contextlib
import io
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnxruntime import quantization

from trtkit.error_hints import explain
from trtkit.errors import BadInput, BuildFailed
from trtkit.export import calibration, plain_onnx
from trtkit.export.calibration import NamedCall
from trtkit.export.calls import Inputs, bind_inputs
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.agreement import compare
from trtkit.measure.tensors import tensors_in
from trtkit.paths import StrPath
from trtkit.progress import quietly
from trtkit.runtime.input_spec import validate_inputs
from trtkit.runtime.ort_runner import OrtRunner

OPERATORS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
UNSUPPORTED = ["Attention", "Einsum", "GRU", "LSTM", "RNN"]  # as heavy, but never quantized
MIN_OPSET = 13  # the first with a scale for each channel


class _Batches(quantization.CalibrationDataReader):
    """Hands batches over one at a time, so that only one batch's activations are ever held."""

    def __init__(self, calls: Sequence[NamedCall]) -> None:
        self._feeds = [{name: x.numpy() for name, x in call.items()} for call in calls]
        self.set_range(0, len(calls))

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._pending = iter(self._feeds[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._pending, None)


def quantizable_nodes(onnx_path: StrPath) -> list[str]:
    """List the nodes that `quantize_int8` can quantize, or leave out.

    Args:
        onnx_path: An ONNX file.

    Returns:
        The names of its convolutions and matmuls, in the order in which they run.

    Raises:
        BadInput: If the file is missing, or is not ONNX.

    Example:
        >>> first, *_, last = quantizable_nodes("model.onnx")
    """
    nodes = OnnxFile(onnx_path).model.graph.node
    return [node.name for node in nodes if node.op_type in OPERATORS]


def quantize_int8(
    onnx_path: StrPath,
    batches: Sequence[Inputs],
    path: StrPath,
    *,
    percentile: float | None = None,
    per_channel: bool = True,
    leave_out: Sequence[str] = (),
) -> Path:
    """Write a copy of an FP32 ONNX file in INT8, by ONNX Runtime's quantizer.

    A warning lists the nodes that could not be quantized.

    Args:
        onnx_path: The FP32 file, which is left as it was.
        batches: Typical inputs to calibrate on, each a tensor, or a tuple or dict of them.
        path: The file to write. Weights over 1.9 GB go to PATH.data.
        percentile: An activation's range is this percentile of its magnitudes on `batches`. By
            default it is their maximum.
        per_channel: Whether weights get a scale for each output channel, or one for the tensor.
        leave_out: Names from `quantizable_nodes` to keep in FP32.

    Returns:
        The new file's path.

    Raises:
        BadInput: If a batch does not fit or holds NaN, or if no node can be quantized.
        BuildFailed: If the result does not run, or is not finite. Nothing is written.

    Example:
        >>> path = quantize_int8("model.onnx", images.split(32), "int8.onnx", percentile=99.99)
    """
    file = OnnxFile(onnx_path)
    if file.precision != "fp32" or len(batches) == 0:
        raise BadInput("quantize_int8 needs an FP32 model, and at least one batch.")
    calls = [_named_call(file, batch) for batch in batches]
    calibration.refuse_nan(calls)
    unknown = set(leave_out) - set(quantizable_nodes(onnx_path))
    if unknown:
        raise BadInput(f"leave_out names {sorted(unknown)}: see quantizable_nodes for the choices.")

    with tempfile.TemporaryDirectory() as folder:
        source = _write_source(file, Path(folder, "plain.onnx"))
        expected = tensors_in(OrtRunner(file.path)(**calls[0]))
        was_converted = _opset(file) < MIN_OPSET
        if was_converted and not compare(OrtRunner(source)(**calls[0]), expected):
            raise BadInput(_too_old(file))
        try:
            quantized = _quantize_static(
                source, calls, percentile=percentile, per_channel=per_channel, leave_out=leave_out
            )
        except Exception as error:  # ONNX Runtime's errors share no base class
            cause = calibration.infinite_input(calls) + explain(error)
            raise BuildFailed(f"{file.path.name} could not be quantized. {cause}") from error
    _require_finite_scales(quantized.graph, calls)
    skipped = _list_skipped(quantized.graph, leave_out)

    def check(staged: Path) -> None:
        try:
            answers = tensors_in(OrtRunner(staged)(**calls[0]))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BuildFailed(f"The quantized file does not run. {explain(error)}") from error
        calibration.require_as_finite(answers, expected)

    written = plain_onnx.write(quantized, Path(path).expanduser(), check)
    if skipped:
        warnings.warn(skipped, stacklevel=2)
    return written


def _named_call(file: OnnxFile, batch: Inputs) -> NamedCall:
    names = [value.name for value in file.inputs]
    named = bind_inputs(batch, names, "Each batch must have")
    tensors = validate_inputs(file.specs, (), named, torch.device("cpu"))
    return dict(zip(names, tensors, strict=True))


def _quantize_static(
    source: Path,
    calls: Sequence[NamedCall],
    *,
    percentile: float | None,
    per_channel: bool,
    leave_out: Sequence[str],
) -> ir.Model:
    """Run the quantizer, which writes beside `source`, and read its result into memory."""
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
    target = source.with_name("model.onnx")
    with quietly(), contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            source,
            target,
            _Batches(calls),
            op_types_to_quantize=OPERATORS,
            per_channel=per_channel,
            nodes_to_exclude=list(leave_out),
            use_external_data_format=bool(OnnxFile(source).weight_files),
            calibrate_method=methods.Percentile if percentile else methods.MinMax,
            extra_options=options,
        )
    return ir.external_data.load_to_model(ir.load(target))


def _opset(file: OnnxFile) -> int:
    versions = [item.version for item in file.model.opset_import if item.domain in ("", "ai.onnx")]
    return max(versions, default=MIN_OPSET)


def _too_old(file: OnnxFile) -> str:
    return (
        f"{file.path.name} has opset {_opset(file)}, and could not be converted to the "
        f"{MIN_OPSET} that INT8 needs. Export it again with a later opset."
    )


def _write_source(file: OnnxFile, path: Path) -> Path:
    """Write the file in the form that the quantizer gets right."""
    model = plain_onnx.read_plain(file)
    if _opset(file) < MIN_OPSET:
        try:
            converted = onnx.version_converter.convert_version(ir.to_proto(model), MIN_OPSET)
        except Exception as error:
            raise BadInput(f"{_too_old(file)} {explain(error)}") from error
        model = ir.from_proto(converted)
    _untie_weights(model.graph)
    return plain_onnx.write(model, path)


def _untie_weights(graph: ir.Graph) -> None:
    """Copy a shared weight for each node to quantize, or its Q and DQ would reach the others."""
    for number, node in enumerate(graph):
        if node.op_type not in OPERATORS:
            continue
        for position, value in enumerate(node.inputs[:2]):
            if value is None or value.const_value is None or len(value.uses()) == 1:
                continue
            name = f"{value.name}.{number}.{position}"
            weight = ir.val(name, const_value=ir.tensor(value.const_value.numpy(), name=name))
            graph.register_initializer(weight)
            node.replace_input_with(position, weight)


def _require_finite_scales(graph: ir.Graph, calls: Sequence[NamedCall]) -> None:
    for node in graph:
        scale = node.inputs[1] if node.op_type == "QuantizeLinear" else None
        if scale is None or scale.const_value is None:
            continue
        if not np.isfinite(scale.const_value.numpy()).all():
            cause = calibration.infinite_input(calls)
            raise BadInput(
                f"{cause}Calibration met infinity or NaN, and {scale.name!r} is no number."
            )


def _list_skipped(graph: ir.Graph, leave_out: Sequence[str]) -> str:
    """Return a sentence that lists what stays in FP32, and refuse a graph with nothing in INT8."""
    heavy = [node for node in graph.all_nodes() if node.op_type in OPERATORS + UNSUPPORTED]
    wanted = [node for node in heavy if node.name not in leave_out]
    in_fp32 = [node for node in wanted if not _is_quantized(node)]
    labels = [f"{node.name} ({node.op_type})".strip() for node in in_fp32]
    skipped = calibration.not_quantized({"ONNX Runtime cannot quantize them": labels})
    if len(in_fp32) == len(wanted):
        raise BadInput(f"No convolution or matmul is left to quantize. {skipped}".strip())
    return skipped


def _is_quantized(node: ir.Node) -> bool:
    sources = [value.producer() for value in node.inputs[:2] if value is not None]
    return all(source is not None and source.op_type == "DequantizeLinear" for source in sources)
