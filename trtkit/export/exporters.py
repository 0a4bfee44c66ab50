"""From a PyTorch module to a graph that gives its answers over its whole range, or is refused."""

import json
import math
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from onnx.reference import ReferenceEvaluator
from torch.export import ExportedProgram

from trtkit.errors import BuildFailed, WrongAnswer
from trtkit.export import plain_onnx
from trtkit.export.calls import Inputs, Model, arguments
from trtkit.export.inputs import ModelInputs, Shapes
from trtkit.export.onnx_file import SHAPES_KEY, OnnxFile
from trtkit.export.tracing import Trace, runnable
from trtkit.export.translation import to_onnx
from trtkit.export.validate import CannotCheck, require_no_overflow
from trtkit.paths import StrPath
from trtkit.runtime.casting import cast
from trtkit.runtime.ort_runner import OrtRunner

MAX_MACS = 50e9  # a fixed batch that takes more is checked through an export of two samples
MAX_WEIGHTS = 1e9  # the check holds two FP32 copies of them
# ONNX's own evaluator, for a file that ONNX Runtime cannot load, is slow: it is written in Python.
MAX_EVALUATED_VALUES = 50_000
MAX_EVALUATED_WEIGHTS = 1_000_000
HOW_TO_SKIP = "To write it unchecked, pass check=False, or --no-check to the command."


def export_program(
    model: torch.nn.Module, inputs: Inputs, shapes: Shapes | None = None
) -> ExportedProgram:
    """Trace a model with `torch.export`, and check the program against it.

    Args:
        model: A module in eval mode, which is left as it was.
        inputs: An example: a tensor, a tuple, or a dict of keyword arguments.
        shapes: The (min, opt, max) shapes of each input that varies.

    Returns:
        A program that takes the tensors by position, and returns a tensor or a flat tuple.

    Raises:
        BadInput: If the arguments do not fit, or the program holds for only part of a range.
        BuildFailed: If the model cannot be traced, or the program cannot be checked.
        WrongAnswer: If the program does not give the model's answers, or overflows in FP16.

    Example:
        >>> program = export_program(model.eval(), x)
        >>> y = program.module()(x)
    """
    trace = Trace(model, inputs, shapes).run()
    _require_no_overflow(trace)
    _check_graph(trace, runnable(trace.program))
    return trace.program


def export_onnx(
    model: torch.nn.Module,
    inputs: Inputs,
    path: StrPath,
    shapes: Shapes | None = None,
    *,
    check: bool = True,
) -> Path:
    """Write a model as ONNX, in the precision that it has, and check the file against it.

    The same model always gives the same bytes. Nothing is written unless the check passes.

    Args:
        model: A module in eval mode, which is left as it was.
        inputs: An example: a tensor, a tuple, or a dict of keyword arguments. Arguments that are
            not tensors become constants.
        path: The file to write. Weights over 1.9 GB go to PATH.data.
        shapes: The (min, opt, max) shapes of each input that varies. Give `build_engine` the same.
        check: Whether to run the file beside the model, on the CPU. Pass False only if you check
            the engine yourself, or for a model of over a billion weights.

    Returns:
        The file's path.

    Raises:
        BadInput: If the arguments do not fit, or the file holds for only part of a range.
        BuildFailed: If the model cannot be exported, or the file cannot be checked.
        WrongAnswer: If the file does not give the model's answers, or overflows in FP16.

    Example:
        >>> shapes = {"x": ((1, 3, 224, 224), (8, 3, 224, 224), (32, 3, 224, 224))}  # min, opt, max
        >>> path = export_onnx(model.eval(), x, "model.onnx", shapes)
    """
    path = Path(path).expanduser()
    try:
        return _export(model, inputs, path, shapes, check=check)
    except CannotCheck as error:
        raise BuildFailed(
            f"{path.name} could not be checked, so it was not written. {error} {HOW_TO_SKIP}"
        ) from error


def _export(
    model: torch.nn.Module, inputs: Inputs, path: Path, shapes: Shapes | None, *, check: bool
) -> Path:
    trace = Trace(model, inputs, shapes)
    if check and _count_weights(trace) > MAX_WEIGHTS:
        raise CannotCheck(f"It has over {MAX_WEIGHTS:,.0f} weights.")
    graph = to_onnx(trace)
    if trace.inputs.axes:
        graph.metadata_props[SHAPES_KEY] = json.dumps(trace.inputs.shapes, sort_keys=True)
    if not check:
        return plain_onnx.write(graph, path)
    if trace.calls("onnx_symbolic"):
        raise CannotCheck("PyTorch cannot run a node from torch.onnx.ops.symbolic.")
    return plain_onnx.write(graph, path, lambda file: _check_file(trace, inputs, OnnxFile(file)))


def _count_weights(trace: Trace) -> int:
    return sum(weight.numel() for weight in trace.model.parameters())


def _require_no_overflow(trace: Trace) -> None:
    require_no_overflow(trace.model, trace.inputs, trace.watched.seen.outputs)


def _check_graph(trace: Trace, graph: Model) -> None:
    try:
        trace.assert_equivalent(graph)
    except WrongAnswer as error:
        if trace.calls("torchvision.nms"):
            raise CannotCheck(f"ONNX's NMS differs on invalid boxes. {error}") from None
        hint = "Export the model in parts to find the operator at fault, and write it another way."
        if any(getattr(module, "use_nested_tensor", False) for module in trace.model.modules()):
            hint = "nn.TransformerEncoder zeroes its padding unless enable_nested_tensor=False."
        raise WrongAnswer(f"The export changes the model's answers. {error} {hint}") from None


def _check_file(trace: Trace, given: Inputs, file: OnnxFile) -> None:
    """Run the file in ONNX Runtime on the CPU. Raise CannotCheck if that cannot be done."""
    model = trace.model.model
    if _has_heavy_fixed_batch(trace.inputs, file):
        with suppress(BuildFailed):  # a model that takes no other batch is checked whole
            _check_substitute(model, given, _two_samples(trace.inputs), file.path.name)
            return
    _require_no_overflow(trace)
    runner: Model
    try:
        runner = OrtRunner(file.path)
    except BuildFailed as error:
        if file.precision in ("fp16", "bf16", "fp64"):  # ONNX Runtime lacks many such operators
            in_fp32 = trace.inputs.in_type(torch.float32)
            _check_substitute(cast(model, torch.float32), given, in_fp32, file.path.name)
            return
        runner = _evaluator(trace, file, reason=str(error))
    _check_graph(trace, runner)


def _check_substitute(
    model: torch.nn.Module, given: Inputs, inputs: ModelInputs, file_name: str
) -> None:
    """Export and check the model on other inputs, in place of a file that is hard to check."""
    named = arguments(model, given) | inputs.examples
    call = named if isinstance(given, Mapping) else list(named.values())
    with tempfile.TemporaryDirectory() as folder:
        _export(model, call, Path(folder, file_name), inputs.shapes, check=True)


def _batch_size(inputs: ModelInputs) -> int:
    return max(len(x) if x.ndim else 1 for x in inputs.examples.values())


def _has_heavy_fixed_batch(inputs: ModelInputs, file: OnnxFile) -> bool:
    has_dynamic_batch = any(axis == 0 for _, axis in inputs.axes)
    if has_dynamic_batch or _batch_size(inputs) <= 2:
        return False
    _, macs = file.count(inputs.shapes_at({}))
    return macs is not None and macs > MAX_MACS


def _two_samples(inputs: ModelInputs) -> ModelInputs:
    examples = dict(inputs.examples)
    shapes = dict(inputs.shapes)
    for name, x in inputs.examples.items():
        if x.shape[:1] != (_batch_size(inputs),):
            continue
        examples[name] = x[:2]
        if name in shapes:
            shapes[name] = [[2, *shape[1:]] for shape in shapes[name]]
    return ModelInputs(examples, shapes)


def _evaluator(trace: Trace, file: OnnxFile, reason: str) -> Model:
    """Return ONNX's own evaluator for a small file. Otherwise raise CannotCheck with `reason`."""
    inputs = trace.inputs
    values = sum(math.prod(spec.high) for spec in inputs.specs)
    if values > MAX_EVALUATED_VALUES or _count_weights(trace) > MAX_EVALUATED_WEIGHTS:
        raise CannotCheck(reason)
    try:
        evaluator = ReferenceEvaluator(file.model)
    except Exception:  # its errors share no base class
        raise CannotCheck(reason) from None

    def run(*call: torch.Tensor) -> list[torch.Tensor]:
        feeds = {name: x.cpu().numpy() for name, x in zip(inputs.examples, call, strict=True)}
        return [torch.tensor(output) for output in evaluator.run(None, feeds)]

    return run
