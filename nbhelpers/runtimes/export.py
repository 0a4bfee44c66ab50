"""From a PyTorch module to a graph: `torch.export`, and ONNX."""

import contextlib
import inspect
import io
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from nbhelpers.errors import BadInput, BuildFailed, brief
from nbhelpers.measuring.tensors import tensors_in
from nbhelpers.paths import StrPath
from nbhelpers.progress import quietly
from nbhelpers.runtimes import profiles

OPSET = 20  # the newest that TensorRT 10.0 reads
Inputs = torch.Tensor | Sequence[torch.Tensor] | Mapping[str, torch.Tensor]


def name_inputs(model: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
    """Name each input after its key, or after the argument of `forward` that takes it."""
    if isinstance(inputs, Mapping):
        named = dict(inputs)
    else:
        values: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        arguments = inspect.signature(model.forward).parameters.values()
        names = [a.name for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD]
        names += [f"input_{position}" for position in range(len(names), len(values))]
        named = dict(zip(names, values, strict=False))
    if not named:
        raise BadInput("At least one example input is needed.")
    for name, value in named.items():
        if not isinstance(value, torch.Tensor):
            raise BadInput(
                f"Input {name!r} is a {type(value).__name__}, and only tensors can be inputs. "
                "Fix other arguments inside a small wrapper module."
            )
    return named


class Flat(torch.nn.Module):
    """Any model in an engine's form: tensors in by position, a tensor or a flat tuple out."""

    def __init__(self, model: torch.nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model = model
        self.keywords = list(inputs) if isinstance(inputs, Mapping) else None
        self.training = model.training

    def forward(self, *inputs: torch.Tensor) -> Any:
        if self.keywords:
            outputs = tensors_in(self.model(**dict(zip(self.keywords, inputs, strict=True))))
        else:
            outputs = tensors_in(self.model(*inputs))
        if not outputs:
            raise BadInput("The model must return a tensor, or a tuple, list or dict of tensors.")
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def export_program(
    model: torch.nn.Module, inputs: Inputs, shapes: profiles.Shapes | None = None
) -> torch.export.ExportedProgram:
    """Trace `model`, with each axis dynamic whose min and max in `shapes` differ."""
    if any(module.training for module in model.modules()):
        raise BadInput("The model is in training mode. Call model.eval() before exporting it.")
    named, ranges = name_inputs(model, inputs), profiles.tidy(shapes)
    examples, dynamic = [], []
    declared = {name: list(tensor.shape) for name, tensor in named.items()}
    for name, tensor in named.items():
        axes = {}
        limits = zip(*ranges.get(name, ()), strict=True)
        for axis, (low, best, high) in zip(range(tensor.ndim), limits, strict=False):
            if low != high:
                declared[name][axis] = -1
                axes[axis] = torch.export.Dim.DYNAMIC(min=low, max=high)
                # Trace at the opt size, but never at 1, which the tracer takes for a constant.
                picks = torch.arange(max(best, 2), device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, picks)
        examples.append(tensor.clone())  # one tensor given twice would become one input
        dynamic.append(axes or None)
    profiles.check_against(ranges, declared)
    try:
        # A failed trace prints its whole partial graph.
        with quietly(), torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
            return torch.export.export(
                Flat(model, inputs), tuple(examples), dynamic_shapes=(tuple(dynamic),)
            )
    except Exception as error:
        raise BuildFailed(f"torch.export could not trace the model. {brief(error)}") from error


def export_onnx(
    model: torch.nn.Module, inputs: Inputs, path: StrPath, shapes: profiles.Shapes | None = None
) -> Path:
    """Write `model` as ONNX, in the precision that it has, and return the path.

    `inputs` is an example: a tensor, a tuple, or a dict of keyword arguments. Give the same
    `shapes` here and to `build_engine`. The same model always gives the same bytes.
    """
    program = export_program(model, inputs, shapes)
    try:
        with quietly():
            exported = torch.onnx.export(
                program,
                input_names=list(name_inputs(model, inputs)),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
            assert exported is not None
            _simplify(exported.model)
    except Exception as error:
        cause = brief(error.__cause__ or error)
        raise BuildFailed(f"The model could not be written as ONNX. {cause}") from error
    # Stack traces would put file paths in the model, and defeat the engine cache.
    exported.model.graph.metadata_props.clear()
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()

    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        exported.save(Path(staging, path.name))  # past 2 GB it adds a file of weights
        for file in sorted(Path(staging).iterdir(), reverse=True):
            file.replace(path.parent / file.name)
    return path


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
    optimizer.optimize(model, num_iterations=0)  # only its tidying: no further rules
