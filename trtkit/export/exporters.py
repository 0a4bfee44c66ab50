"""From a PyTorch module to a graph that gives its answers over its whole range, or is refused."""

import json
import math
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from onnx.reference import ReferenceEvaluator

from trtkit.errors import BuildFailed, WrongAnswer
from trtkit.export import plain_onnx
from trtkit.export.calls import Flat, Inputs, arguments, name_inputs
from trtkit.export.inputs import Shapes
from trtkit.export.onnx_file import SHAPES_KEY, OnnxFile
from trtkit.export.tracing import Trace, runnable
from trtkit.export.translation import to_onnx
from trtkit.export.validate import CannotCheck, require_no_overflow
from trtkit.paths import StrPath
from trtkit.runtime.baselines import cast
from trtkit.runtime.ort_runner import OrtRunner

__all__ = ["Flat", "Inputs", "export_onnx", "export_program", "name_inputs"]
MAX_MACS = 50e9  # a fixed batch that takes more is checked through an export of two samples
MAX_WEIGHTS = 1e9  # the check holds two FP32 copies of them
# ONNX's own evaluator, for a file that ONNX Runtime cannot load, is slow: it is written in Python.
MAX_EVALUATED_VALUES = 50_000
MAX_EVALUATED_WEIGHTS = 1_000_000
HOW_TO_SKIP = "To write it unchecked, pass check=False, or --no-check to the command."


def export_program(
    model: torch.nn.Module, inputs: Inputs, shapes: Shapes | None = None
) -> torch.export.ExportedProgram:
    """Trace `model` with `torch.export`, and check the result. Arguments are `export_onnx`'s."""
    trace = Trace(model, inputs, shapes).run()
    _require_no_overflow(trace)
    _check(trace, runnable(trace.program))
    return trace.program


def export_onnx(
    model: torch.nn.Module,
    inputs: Inputs,
    path: StrPath,
    shapes: Shapes | None = None,
    *,
    check: bool = True,
) -> Path:
    """Write `model` as ONNX, in the precision that it has, and return the path.

    `inputs` is an example: a tensor, a tuple, or a dict of keyword arguments. Those that are not
    tensors become constants. Give the same `shapes` here and to `build_engine`. The same model
    always gives the same bytes. A file is refused if it does not give the model's answers, if it
    overflows in FP16, or if it cannot be checked. Pass `check=False` where you check the engine
    yourself. `model` is left as it was.

    Example:

        shapes = {"x": ((1, 3, 224, 224), (8, 3, 224, 224), (32, 3, 224, 224))}  # min, opt, max
        path = export_onnx(model.eval(), x, "model.onnx", shapes)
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
    if _calls(trace, "onnx_symbolic"):
        raise CannotCheck("PyTorch cannot run a node from torch.onnx.ops.symbolic.")
    return plain_onnx.write(graph, path, lambda file: _check_file(trace, inputs, OnnxFile(file)))


def _count_weights(trace: Trace) -> int:
    return sum(weight.numel() for weight in trace.model.parameters())


def _require_no_overflow(trace: Trace) -> None:
    require_no_overflow(trace.model, trace.inputs, trace.watched.seen.outputs)


def _calls(trace: Trace, operator: str) -> bool:
    return trace.program is not None and operator in trace.program.graph_module.code


def _check(trace: Trace, graph: Any) -> None:
    try:
        trace.assert_equivalent(graph)
    except WrongAnswer as error:
        if _calls(trace, "torchvision.nms"):
            raise CannotCheck(f"ONNX's NMS differs on invalid boxes. {error}") from None
        hint = "Export the model in parts to find the operator at fault, and write it another way."
        if any(getattr(module, "use_nested_tensor", False) for module in trace.model.modules()):
            hint = "nn.TransformerEncoder zeroes its padding unless enable_nested_tensor=False."
        raise WrongAnswer(f"The export changes the model's answers. {error} {hint}") from None


def _check_file(trace: Trace, given: Inputs, file: OnnxFile) -> None:
    """Run the file in ONNX Runtime on the CPU. Raise CannotCheck if that cannot be done."""
    model, inputs = trace.model.model, trace.inputs

    def check_instead(model: Any, examples: dict[str, Any], shapes: Shapes) -> None:
        named = arguments(model, given) | examples
        call = named if isinstance(given, Mapping) else list(named.values())
        with tempfile.TemporaryDirectory() as folder:
            _export(model, call, Path(folder, file.path.name), shapes, check=True)

    batch = max(len(x) if x.ndim else 1 for x in inputs.examples.values())
    fixed_batch = batch > 2 and all(axis for _, axis in inputs.axes)
    if fixed_batch and (file.count([x.shape for x in inputs.call])[1] or 0) > MAX_MACS:
        few = {name: x[:2] for name, x in inputs.examples.items() if x.shape[:1] == (batch,)}
        limits = {n: [[2, *s[1:]] for s in inputs.shapes[n]] for n in few if n in inputs.shapes}
        with suppress(BuildFailed):  # a model that takes no other batch is checked whole
            return check_instead(model, few, {**inputs.shapes, **limits})
    _require_no_overflow(trace)
    runner: Callable[..., Any]
    try:
        runner = OrtRunner(file.path)
    except BuildFailed as error:  # ONNX Runtime lacks many operators in BF16 and FP64
        if file.precision in ("fp16", "bf16", "fp64"):
            wide = inputs.in_type(torch.float32).examples
            return check_instead(cast(model, torch.float32), wide, inputs.shapes)
        runner = _evaluator(trace, file, reason=str(error))
    _check(trace, runner)


def _evaluator(trace: Trace, file: OnnxFile, reason: str) -> Callable[..., list[torch.Tensor]]:
    """Return ONNX's own evaluator for a small file. Otherwise raise CannotCheck with `reason`."""
    inputs = trace.inputs
    largest = [limits[2] for limits in inputs.shapes.values()]
    largest += [x.shape for name, x in inputs.examples.items() if name not in inputs.shapes]
    values = sum(math.prod(shape) for shape in largest)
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
