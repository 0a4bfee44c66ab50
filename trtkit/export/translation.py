"""From a traced model to an ONNX graph."""

import tempfile
from collections import defaultdict
from pathlib import Path

import onnx_ir as ir
import torch
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common
from torch.export import ExportedProgram
from torch.nn.utils.rnn import PackedSequence

from trtkit.error_hints import explain, hint
from trtkit.errors import BadInput, BuildFailed
from trtkit.export import qdq
from trtkit.export.spell_out import spell_out
from trtkit.export.tracing import Trace
from trtkit.progress import quietly
from trtkit.runtime import workarounds
from trtkit.runtime.casting import copy_of

OPSET = 20  # the newest that TensorRT 10.0 reads


def to_onnx(trace: Trace) -> ir.Model:
    """Trace a model and translate it.

    Args:
        trace: A trace that has not been run.

    Returns:
        An ONNX model whose inputs and outputs have the model's own names. It is not yet checked.

    Raises:
        BadInput: If the model is of a kind that no engine can be.
        BuildFailed: If tracing or translation fails.
    """
    is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in trace.model.modules())
    needs_torchscript = is_recurrent and bool(trace.inputs.axes)
    input_names = list(trace.inputs.examples)
    try:
        if needs_torchscript:
            model = _by_torchscript(trace)
        else:
            model = _translate(trace.run().program, input_names)
    except (BadInput, BuildFailed):
        raise
    except Exception as error:  # the exporters' errors share no base class
        raise BuildFailed(f"The model could not be written as ONNX. {explain(error)}") from error
    if needs_torchscript:
        trace.review()
    _name_inputs(model.graph, input_names)
    _name_outputs(model.graph, trace.watched.seen.outputs, input_names)
    # Stack traces would put file paths in the model, and defeat the engine cache.
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    return model


@quietly()
def _translate(program: ExportedProgram, input_names: list[str]) -> ir.Model:
    for node in program.graph.output_node().all_input_nodes:
        result = node.meta.get("val")
        if isinstance(result, torch.Tensor) and result.is_complex():
            raise BadInput("An engine has no complex outputs. Return torch.view_as_real of each.")
    spell_out(program)
    translations = qdq.translations(program)
    exported = torch.onnx.export(
        program,
        input_names=input_names,
        opset_version=qdq.OPSET if translations else workarounds.opset_for(program, OPSET),
        custom_translation_table=translations or None,
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    _simplify(exported.model)
    return exported.model


@quietly()
def _by_torchscript(trace: Trace) -> ir.Model:
    """Use the older exporter: `torch.export` unrolls a recurrent layer, which fixes its length."""
    watched = copy_of(trace.watched)
    dynamic_axes: dict[str, dict[int, str]] = defaultdict(dict)
    for name, axis in trace.inputs.axes:
        dynamic_axes[name][axis] = f"{name}_{axis}"
    argument_types: set[type] = set()  # of the recurrent layers
    for module in watched.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.register_forward_pre_hook(lambda _, call: argument_types.update(map(type, call)))
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        try:
            torch.onnx.export(
                watched,
                trace.inputs.call,
                path,
                input_names=list(trace.inputs.examples),
                dynamic_axes=dict(dynamic_axes),
                opset_version=OPSET,
                dynamo=False,
            )
        except Exception as error:
            if PackedSequence not in argument_types:
                raise
            advice = hint("pack_padded_sequence")
            raise BuildFailed(f"A packed sequence could not be exported.{advice}") from error
        model = ir.external_data.load_to_model(ir.load(path))
    trace.watched.seen = watched.seen
    if not watched.seen.changed:  # this tracer hides changes, so always look for state
        watched.seen.changed = ["a tensor of its own"]
    return model


def _name_inputs(graph: ir.Graph, names: list[str]) -> None:
    """The exporter gives an input's name to an output that only hands it back, so undo that."""
    if len(graph.inputs) != len(names):  # the older exporter drops those that are never read
        return
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def _name_outputs(graph: ir.Graph, names: list[str], input_names: list[str]) -> None:
    """Give each output the model's name for it, and keep every name in the graph unique."""
    inner = {value.name: value for node in graph.all_nodes() for value in node.outputs}
    taken = {*input_names, *graph.initializers}
    for value, name in zip(graph.outputs, names, strict=False):
        if not name and value.name in taken:
            name = value.name or ""
        if not name or value.producer() is None:
            continue
        while name in taken:
            name += "_out"
        if name in inner and inner[name] is not value:
            inner[name].name = f"{name}.inner"
        value.name = name
        taken.add(name)


def _simplify(model: ir.Model) -> None:
    """Fold constants and batch norms, as the exporter would, and drop steps that do nothing.

    The exporter's own rules include one that tries every pair of slices: minutes on a deep model.
    """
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
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
        rewriter.rewrite(model, rules)
    _restore_bf16_weights(model.graph)
    optimizer.optimize(model, num_iterations=0)  # only its clean-up passes: no further rules


def _should_fold(node: ir.Node) -> bool | None:
    """Folded, a weight's Q and DQ would leave it rounded but no narrower. None is "as usual"."""
    return False if node.op_type in ("QuantizeLinear", "DequantizeLinear") else None


def _restore_bf16_weights(graph: ir.Graph) -> None:
    """With some versions of NumPy, folding a batch norm widens BF16 weights to FP32."""
    bf16 = ir.DataType.BFLOAT16
    for node in graph:
        if node.op_type not in ("Conv", "Gemm") or node.outputs[0].dtype != bf16:
            continue
        for weight in node.inputs[1:]:
            if weight is None or weight.const_value is None or not weight.is_initializer():
                continue
            weight.const_value = ir.tensor(weight.const_value.numpy().astype(bf16.numpy()))
            weight.dtype = bf16
