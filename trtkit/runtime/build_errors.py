"""Saying in one line why TensorRT could not parse or build a model, and what to do."""

import re
from typing import TYPE_CHECKING, Literal

from trtkit import machine
from trtkit.error_hints import hint
from trtkit.errors import BuildFailed
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.tensors import EIGHT_BITS
from trtkit.runtime import libraries
from trtkit.runtime.trt_log import last_errors, strip_source_lines

if TYPE_CHECKING:
    from tensorrt import OnnxParser

MAX_PARSER_ERRORS = 3
_DATA_DEPENDENT_OPERATORS = ("NonMaxSuppression", "NonZero")
_OR_UPGRADE = (
    "or install 'tensorrt-rtx==1.7.*' "
    "(Torch-TensorRT 2.11 then no longer loads, and 1.7 refuses an H100)"
)


def parse_failure(model: OnnxFile, parser: "OnnxParser") -> BuildFailed:
    """Describe a failed parse.

    Args:
        model: The user's file.
        parser: The parser that refused it.

    Returns:
        An error that lists the parser's own, and every operator that it does not know.
    """
    unknown: dict[str, str] = {}
    for node in reversed(model.model.graph.node):  # so the first node of each kind is named
        if not parser.supports_operator(node.op_type):
            domain = node.domain or "ai.onnx"
            unknown[node.op_type] = f"node {node.name!r} ({node.op_type}, {domain})"

    lines = []
    for index in range(min(parser.num_errors, MAX_PARSER_ERRORS)):
        error = parser.get_error(index)
        if error.node_operator() not in unknown:
            place = f"node {error.node_name()!r} ({error.node_operator()})"
            lines.append(f"{place}: {error.code().name}, {error.desc()}")
    lines += [f"{place}: TensorRT has no such operator" for place in unknown.values()]
    details = strip_source_lines("; ".join(lines)) or last_errors()
    return _failure(model, "parse", details)


def build_failure(model: OnnxFile) -> BuildFailed:
    """Describe a build that has just failed.

    Args:
        model: The user's file.

    Returns:
        An error that quotes what TensorRT logged.
    """
    return _failure(model, "build", last_errors())


def _failure(model: OnnxFile, step: Literal["parse", "build"], details: str) -> BuildFailed:
    start = f"{libraries.edition()} could not {step} {model.path.name}"
    if libraries.is_rtx():  # its own account of these operators names no node
        for node in model.model.graph.node:
            if node.op_type in _DATA_DEPENDENT_OPERATORS:
                cause = f"node {node.name!r} ({node.op_type})"
                return BuildFailed(f"{start}: {cause}.{hint(node.op_type)}")

    advice = hint(details) or _hint_from_graph(model)
    if step == "build" and model.precision in EIGHT_BITS:
        advice = _quantization_hint(model) or advice
    internal_check = re.search(r"MyelinCheckException: (\S+):", details)
    if internal_check:
        details = f"it failed one of its own checks, at {internal_check[1]}"
    return BuildFailed(f"{start}: {details.rstrip('. ')}.{advice}")


def _hint_from_graph(model: OnnxFile) -> str:
    """Name a likely cause that TensorRT's message does not."""
    if model.precision == "fp64":
        return hint("float64")
    names = [value.name for value in model.inputs if model.sets_a_shape(value.name)]
    if names:
        return f" The values of {names} set a shape. Make them constants, or resize afterwards."
    return ""


def _quantization_hint(model: OnnxFile) -> str:
    """Name the limit of TensorRT-RTX that a quantized graph has met, if it is a known one."""
    if not libraries.is_rtx() or libraries.is_rtx(at_least="1.7"):
        return ""
    nodes = model.model.graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    convolutions = [node for node in nodes if node.op_type in ("Conv", "ConvTranspose")]
    if any(dequantized.intersection(node.input) for node in convolutions):
        return f" Before 1.7, it cannot build INT8 convolutions. Leave them out, {_OR_UPGRADE}."
    if machine.gpu() is None:
        return f" Before 1.7, it builds no quantized engine with no GPU. Use a GPU, {_OR_UPGRADE}."
    return ""
