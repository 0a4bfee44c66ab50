"""From a PyTorch module to a graph that gives its answers over its whole range, or is refused."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nbhelpers.errors import BuildFailed, WrongAnswer
from nbhelpers.paths import StrPath
from nbhelpers.runtimes import plain_onnx
from nbhelpers.runtimes.baselines import cast
from nbhelpers.runtimes.exporting.calls import Flat, Inputs, arguments, name_inputs
from nbhelpers.runtimes.exporting.tracing import Trace, runnable
from nbhelpers.runtimes.exporting.translation import to_onnx
from nbhelpers.runtimes.inputs import Shapes
from nbhelpers.runtimes.onnx_file import SHAPES_KEY, OnnxFile
from nbhelpers.runtimes.running.ort_runner import OrtRunner

__all__ = ["Flat", "Inputs", "export_onnx", "export_program", "name_inputs"]
MAX_MACS = 50e9  # a fixed batch that takes more is checked through an export of two samples
MAX_WEIGHTS = 1e9  # the check holds two FP32 copies of them


def export_program(
    model: torch.nn.Module, inputs: Inputs, shapes: Shapes | None = None
) -> torch.export.ExportedProgram:
    """Trace `model` with `torch.export`, and check the result. Arguments are `export_onnx`'s."""
    trace = Trace(model, inputs, shapes).run()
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
    always gives the same bytes. A file that does not give the model's answers is refused; pass
    `check=False` to save that time where you check the engine yourself. `model` is left as it was.

    Example:

        shapes = {"x": ((1, 3, 224, 224), (8, 3, 224, 224), (32, 3, 224, 224))}  # min, opt, max
        path = export_onnx(model.eval(), x, "model.onnx", shapes)
    """
    trace, path = Trace(model, inputs, shapes), Path(path).expanduser()
    graph = to_onnx(trace)
    if trace.inputs.axes:
        graph.metadata_props[SHAPES_KEY] = json.dumps(trace.inputs.shapes, sort_keys=True)

    def check_file(staged: Path) -> None:
        # PyTorch cannot run a node that was written with torch.onnx.ops.symbolic.
        if check and not _calls(trace, "onnx_symbolic"):
            try:
                _check_file(trace, inputs, OnnxFile(staged))
            except BuildFailed as error:
                warnings.warn(f"{path.name} could not be checked. {error}", stacklevel=4)
                if trace.program and trace.inputs.axes:
                    _check(trace, runnable(trace.program))

    return plain_onnx.write(graph, path, check_file)


def _calls(trace: Trace, operator: str) -> bool:
    return trace.program is not None and operator in trace.program.graph_module.code


def _check(trace: Trace, graph: Any) -> None:
    try:
        trace.require_same(graph)
    except WrongAnswer as error:
        if _calls(trace, "torchvision.nms"):
            raise BuildFailed(f"ONNX's NMS differs on invalid boxes. {error}") from None
        cure = "Export the model in parts to find the operator at fault, and write it another way."
        if any(getattr(module, "use_nested_tensor", False) for module in trace.model.modules()):
            cure = "nn.TransformerEncoder zeroes its padding unless enable_nested_tensor=False."
        raise WrongAnswer(f"The export changes the model's answers. {error} {cure}") from None


def _check_file(trace: Trace, given: Inputs, file: OnnxFile) -> None:
    """Run the file in ONNX Runtime on the CPU. Raise BuildFailed if that cannot be done."""
    model, inputs = trace.model.model, trace.inputs

    def check_instead(model: Any, examples: dict[str, Any], shapes: Shapes) -> None:
        named = arguments(model, given) | examples
        call = named if isinstance(given, Mapping) else list(named.values())
        with tempfile.TemporaryDirectory() as folder:
            export_onnx(model, call, Path(folder, file.path.name), shapes)

    if sum(weight.numel() for weight in model.parameters()) > MAX_WEIGHTS:
        raise BuildFailed(f"It has over {MAX_WEIGHTS:,.0f} weights.")
    batch = max(len(x) if x.ndim else 1 for x in inputs.examples.values())
    fixed_batch = batch > 2 and all(axis for _, axis in inputs.axes)
    if fixed_batch and (file.count([x.shape for x in inputs.call])[1] or 0) > MAX_MACS:
        few = {name: x[:2] for name, x in inputs.examples.items() if x.shape[:1] == (batch,)}
        limits = {n: [[2, *s[1:]] for s in inputs.shapes[n]] for n in few if n in inputs.shapes}
        try:
            return check_instead(model, few, {**inputs.shapes, **limits})
        except BuildFailed:
            raise BuildFailed("Its batch is large, and the model takes no other.") from None
    try:
        runner = OrtRunner(file.path)
    except BuildFailed:  # ONNX Runtime lacks many operators in BF16 and FP64
        if file.precision not in ("fp16", "bf16", "fp64"):
            raise
        wide = inputs.in_type(torch.float32).examples
        return check_instead(cast(model, torch.float32), wide, inputs.shapes)
    _check(trace, runner)
