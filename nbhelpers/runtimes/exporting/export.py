"""From a PyTorch module to a graph that gives its answers over its whole range, or is refused."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from nbhelpers.errors import BadInput, BuildFailed, WrongAnswer
from nbhelpers.paths import StrPath
from nbhelpers.progress import quietly
from nbhelpers.runtimes import profiles
from nbhelpers.runtimes.advice import explain
from nbhelpers.runtimes.baselines import copy_of
from nbhelpers.runtimes.building import workarounds
from nbhelpers.runtimes.exporting import sizes, tracing
from nbhelpers.runtimes.exporting.before_after import require_same
from nbhelpers.runtimes.exporting.calls import Flat, Inputs, arguments, name_inputs
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.running.ort_runner import OrtRunner

__all__ = ["Flat", "Inputs", "export_onnx", "export_program", "name_inputs"]
OPSET = 20  # the newest that TensorRT 10.0 reads
MAX_MACS = 50e9  # a fixed batch that takes more is checked through an export of two samples
MAX_WEIGHTS = 1e9  # the check holds two FP32 copies of them


def export_program(
    model: torch.nn.Module, inputs: Inputs, shapes: profiles.Shapes | None = None
) -> torch.export.ExportedProgram:
    """Trace `model`, with each axis dynamic whose min and max in `shapes` differ."""
    model, ranges = tracing.runnable(model), profiles.as_ranges(shapes)
    program, names = tracing.trace(model, inputs, ranges)
    _check(model, inputs, ranges, tracing.runnable(program), names, program)
    return program


def export_onnx(
    model: torch.nn.Module,
    inputs: Inputs,
    path: StrPath,
    shapes: profiles.Shapes | None = None,
    *,
    check: bool = True,
) -> Path:
    """Write `model` as ONNX, in the precision that it has, and return the path.

    `inputs` is an example: a tensor, a tuple, or a dict of keyword arguments. Those that are not
    tensors become constants. Give the same `shapes` here and to `build_engine`. The same model
    always gives the same bytes. A file that does not give the model's answers is refused; pass
    `check=False` to save that time where you check the engine yourself.
    """
    model, path = tracing.runnable(model), Path(path).expanduser()
    ranges, program = profiles.as_ranges(shapes), None
    if sizes.dynamic_axes(ranges) and any(isinstance(m, torch.nn.RNNBase) for m in model.modules()):
        exported, names = _by_torchscript(model, inputs, ranges)
    else:
        program, names = tracing.trace(model, inputs, ranges)
        exported = _translate(program, list(name_inputs(model, inputs)))
    _name_outputs(exported.model.graph, names)
    # Stack traces would put file paths in the model, and defeat the engine cache.
    exported.model.graph.metadata_props.clear()
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()
    if sizes.dynamic_axes(ranges):
        exported.model.metadata_props[profiles.METADATA_KEY] = json.dumps(ranges, sort_keys=True)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        exported.save(staged := Path(staging, path.name))  # past 2 GB it adds a file of weights
        # PyTorch cannot run a node that was written with torch.onnx.ops.symbolic.
        if check and not (program and "onnx_symbolic" in program.graph_module.code):
            try:
                _check_file(model, inputs, ranges, staged, names, program)
            except BuildFailed as error:
                warnings.warn(f"{path.name} could not be checked. {error}", stacklevel=2)
                if program and sizes.dynamic_axes(ranges):
                    _check(model, inputs, ranges, tracing.runnable(program), names, program)
        for file in sorted(Path(staging).iterdir(), reverse=True):
            file.replace(path.parent / file.name)
    return path


def _check(
    model: Any, inputs: Inputs, ranges: profiles.Ranges, graph: Any, names: list[str], program: Any
) -> None:
    examples = tracing.examples_for(model, inputs, ranges)
    try:
        require_same(Flat(model, inputs), graph, examples, ranges, names, program)
    except WrongAnswer as error:
        if program and "torchvision.nms" in program.graph_module.code:
            raise BuildFailed(f"ONNX's NMS differs on invalid boxes. {error}") from None
        cure = "Export the model in parts to find the operator at fault, and write it another way."
        if any(getattr(module, "use_nested_tensor", False) for module in model.modules()):
            cure = "nn.TransformerEncoder zeroes its padding unless enable_nested_tensor=False."
        raise WrongAnswer(f"The export changes the model's answers. {error} {cure}") from None


def _check_file(
    model: Any, inputs: Inputs, ranges: profiles.Ranges, path: Path, names: list[str], program: Any
) -> None:
    """Run the file in ONNX Runtime on the CPU. Raise BuildFailed if that cannot be done."""
    if sum(weight.numel() for weight in model.parameters()) > MAX_WEIGHTS:
        raise BuildFailed(f"It has over {MAX_WEIGHTS:,.0f} weights.")
    examples = tracing.examples_for(model, inputs, ranges)
    batch = max(len(x) if x.ndim else 1 for x in examples.values())
    fixed_batch = batch > 2 and all(axis for _, axis in sizes.dynamic_axes(ranges))
    shapes = [x.shape for x in examples.values()]
    with tempfile.TemporaryDirectory() as folder:
        if fixed_batch and (OnnxFile(path).count(shapes)[1] or 0) > MAX_MACS:
            few = {name: x[:2] for name, x in examples.items() if x.shape[:1] == (batch,)}
            limits = {name: [[2, *s[1:]] for s in ranges[name]] for name in few.keys() & ranges}
            given = arguments(model, inputs) | few
            call = given if isinstance(inputs, Mapping) else list(given.values())
            try:
                export_onnx(model, call, Path(folder, path.name), ranges | limits)
            except BuildFailed:
                raise BuildFailed("Its batch is large, and the model takes no other.") from None
            return
        try:
            runner = OrtRunner(path)
        except BuildFailed:  # ONNX Runtime lacks many operators in BF16 and FP64
            runner = OrtRunner(_in_fp32(path, Path(folder, path.name)))
        _check(model, inputs, ranges, runner, names, program)


def _in_fp32(path: Path, out: Path) -> Path:
    """Write a copy of an ONNX file in which every floating-point type is FP32."""
    from onnxscript import ir

    model: Any = ir.load(path)
    others = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
    nodes = list(model.graph.all_nodes())
    for value in {*model.graph.inputs, *(v for n in nodes for v in (*n.inputs, *n.outputs) if v)}:
        if value.dtype in others:
            value.dtype = ir.DataType.FLOAT
            if value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype("float32"))
    for node in nodes:
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value in others:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif getattr(attribute.value, "dtype", None) in others:
                values = ir.tensor(attribute.value.numpy().astype("float32"))
                node.attributes[name] = ir.AttrTensor(name, values)
    ir.save(model, out, external_data="weights.data")
    return out


@cache
def _registry(opset: int) -> Any:
    """Return the operators' translations. `torch.onnx.export` spends a second on them each time."""
    from torch.onnx._internal.exporter import _registration

    return _registration.ONNXRegistry.from_torchlib(opset)


def _translate(program: Any, names: list[str]) -> Any:
    from torch.onnx._internal.exporter import _core

    results = [node.meta.get("val") for node in program.graph.output_node().all_input_nodes]
    if any(torch.is_tensor(x) and x.is_complex() for x in results):
        raise BadInput("An engine has no complex outputs. Return torch.view_as_real of each.")
    try:
        with tracing.exporting():
            tracing.fix_translations(program)
            opset = workarounds.opset_for(program, OPSET)
            options: Any = {"opset_version": opset, "optimize": False, "verbose": False}
            exported = _core.export(
                program, registry=_registry(opset), input_names=names, **options
            )
            _simplify(exported.model)
    except Exception as error:
        raise BuildFailed(f"The model could not be written as ONNX. {explain(error)}") from error
    return exported


def _by_torchscript(model: Any, inputs: Inputs, ranges: profiles.Ranges) -> tuple[Any, list[str]]:
    """Use the older exporter: `torch.export` unrolls a recurrent layer, which fixes its length."""
    from onnxscript import ir

    examples, axes = tracing.examples_for(model, inputs, ranges), sizes.dynamic_axes(ranges)
    flat, labels = tracing.Watched(copy_of(model), inputs), dict[str, Any]()
    for name, axis in axes:
        labels.setdefault(name, {})[axis] = f"{name}_{axis}"
    try:
        with quietly(), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            options: Any = {"input_names": list(examples), "dynamic_axes": labels, "dynamo": False}
            path = f"{folder}/model.onnx"
            torch.onnx.export(flat, tuple(examples.values()), path, opset_version=OPSET, **options)
            graph = ir.load(path)
            ir.external_data.load_to_model(graph)
    except Exception as error:
        raise BuildFailed(f"The model could not be written as ONNX. {explain(error)}") from error
    flat.seen.changed = flat.seen.changed or ["a tensor of its own"]  # this tracer hides changes
    tracing.review(flat, model, inputs)
    return torch.onnx.ONNXProgram(graph, None), flat.seen.outputs


def _name_outputs(graph: Any, names: list[str]) -> None:
    inner = {value.name: value for node in graph.all_nodes() for value in node.outputs}
    taken = {*(value.name for value in graph.inputs), *graph.initializers}
    for value, name in zip(graph.outputs, names, strict=False):
        while name in taken:
            name += "_out"
        if name and value.producer():
            if name in inner:
                inner[name].name = f"{name}.inner"
            value.name = name
            taken.add(name)


def _simplify(model: Any) -> None:
    """Fold constants and batch norms, as the exporter would, and drop steps that do nothing.

    The exporter's own rules include one that tries every pair of slices: minutes on a deep model.
    """
    from onnxscript import ir, optimizer, rewriter
    from onnxscript.rewriter.rules import common

    rules = [
        common.remove_optional_bias_from_conv_rule,
        common.fuse_batchnorm_into_conv_rule,
        common.fuse_batchnorm_into_gemm_rule,
        common.cast_constant_of_shape_rule,
        common.no_op_cast_rule,
        common.no_op_expand_rule,
        common.mul_by_1_rule,
        common.reshape_reshape_rule,
        common.squeeze_reshape_1d_rule,
    ]
    optimizer.inline(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, rules)
    for node in model.graph:  # with some versions of NumPy, folding widens BF16 weights
        if node.op_type in ("Conv", "Gemm") and node.outputs[0].dtype == ir.DataType.BFLOAT16:
            for weight in filter(lambda value: value and value.is_initializer(), node.inputs[1:]):
                values = weight.const_value.numpy().astype(ir.DataType.BFLOAT16.numpy())
                weight.const_value, weight.dtype = ir.tensor(values), ir.DataType.BFLOAT16
    optimizer.optimize(model, num_iterations=0)  # only its clean-up passes: no further rules
