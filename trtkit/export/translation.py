"""From a traced model to an ONNX graph."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.utils.rnn import PackedSequence

from trtkit.error_hints import explain, hint
from trtkit.errors import BadInput, BuildFailed
from trtkit.export import quantization as eight_bits
from trtkit.export.tracing import Trace
from trtkit.progress import quietly
from trtkit.runtime import workarounds
from trtkit.runtime.baselines import copy_of

aten = torch.ops.aten
OPSET = 20  # the newest that TensorRT 10.0 reads


def to_onnx(trace: Trace) -> Any:
    """Trace and translate a model. Return an `ir.Model` whose outputs have the model's names."""
    recurrent = any(isinstance(module, torch.nn.RNNBase) for module in trace.model.modules())
    try:
        with quietly():
            model = _by_torchscript(trace) if recurrent and trace.inputs.axes else None
        model = model or _translate(trace.run().program, list(trace.inputs.examples))
    except (BadInput, BuildFailed):
        raise
    except Exception as error:
        raise BuildFailed(f"The model could not be written as ONNX. {explain(error)}") from error
    if not trace.program:
        trace.review()
    _name_inputs_and_outputs(model.graph, list(trace.inputs.examples), trace.watched.seen.outputs)
    # Stack traces would put file paths in the model, and defeat the engine cache.
    for part in (model.graph, *model.graph.all_nodes()):
        part.metadata_props.clear()
    return model


@quietly()
def _translate(program: Any, names: list[str]) -> Any:
    results = [node.meta.get("val") for node in program.graph.output_node().all_input_nodes]
    if any(torch.is_tensor(x) and x.is_complex() for x in results):
        raise BadInput("An engine has no complex outputs. Return torch.view_as_real of each.")
    _spell_out(program)
    options: Any = {"opset_version": workarounds.opset_for(program, OPSET), "input_names": names}
    if table := eight_bits.translations(program):
        options |= {"opset_version": 21, "custom_translation_table": table}
    exported: Any = torch.onnx.export(program, optimize=False, verbose=False, **options)
    _simplify(exported.model)
    return exported.model


def _by_torchscript(trace: Trace) -> Any:
    """Use the older exporter: `torch.export` unrolls a recurrent layer, which fixes its length."""
    inputs, watched, labels = trace.inputs, copy_of(trace.watched), dict[str, Any]()
    for name, axis in inputs.axes:
        labels.setdefault(name, {})[axis] = f"{name}_{axis}"
    options: Any = {"input_names": list(inputs.examples), "dynamic_axes": labels, "dynamo": False}
    given: set[type] = set()
    for module in watched.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.register_forward_pre_hook(lambda _, call: given.update(map(type, call)))
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        try:
            torch.onnx.export(watched, inputs.call, path, opset_version=OPSET, **options)
        except Exception as error:
            if PackedSequence not in given:
                raise
            advice = hint("pack_padded_sequence")
            raise BuildFailed(f"A packed sequence could not be exported.{advice}") from error
        model = ir.external_data.load_to_model(ir.load(path))
    trace.watched.seen = watched.seen
    watched.seen.changed = watched.seen.changed or ["a tensor of its own"]  # this tracer hides them
    return model


def _name_inputs_and_outputs(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """The exporter gives an input's name to an output that only hands it back, so undo that."""
    if len(graph.inputs) == len(inputs):  # the older exporter drops those that are never read
        for value, name in zip(graph.inputs, inputs, strict=True):
            value.name = name
    inner = {value.name: value for node in graph.all_nodes() for value in node.outputs}
    taken = {*inputs, *graph.initializers}
    for value, stated in zip(graph.outputs, outputs, strict=False):
        name = stated or (value.name if value.name in taken else "")
        while name in taken:
            name += "_out"
        if name and value.producer():
            if inner.get(name, value) is not value:
                inner[name].name = f"{name}.inner"
            value.name = name
            taken.add(name)


def _simplify(model: Any) -> None:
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
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_keep_q_dq)
        rewriter.rewrite(model, rules)
    for node in model.graph:  # with some versions of NumPy, folding widens BF16 weights
        if node.op_type in ("Conv", "Gemm") and node.outputs[0].dtype == ir.DataType.BFLOAT16:
            for weight in filter(lambda value: value and value.is_initializer(), node.inputs[1:]):
                values = weight.const_value.numpy().astype(ir.DataType.BFLOAT16.numpy())
                weight.const_value, weight.dtype = ir.tensor(values), ir.DataType.BFLOAT16
    optimizer.optimize(model, num_iterations=0)  # only its clean-up passes: no further rules


def _keep_q_dq(node: Any) -> bool | None:
    """Folded, a weight's Q and DQ would leave it rounded but no narrower. None is "as usual"."""
    return False if node.op_type in ("QuantizeLinear", "DequantizeLinear") else None


def _rewrite_node(node: Any, fn: Callable[..., Any]) -> None:
    """Make `node` compute `fn` of its arguments instead. `fn` may call only `aten` operators."""
    graph = node.graph
    with graph.inserting_before(node):
        proxy: Any = partial(torch.fx.Proxy, tracer=GraphAppendingTracer(graph))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), proxy)
        last = fn(*args, **kwargs).node
    node.target, node.args, node.kwargs = last.target, last.args, last.kwargs
    graph.erase_node(last)


def _spell_out(program: torch.export.ExportedProgram) -> None:
    """Spell out two things that PyTorch does and their ONNX translations do not."""
    for node in list(program.graph.nodes):
        dtype = getattr(node.meta.get("val"), "dtype", None)
        if node.target is aten.scaled_dot_product_attention.default:
            mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
            if mask is not None and mask.meta["val"].dtype == torch.bool:
                _rewrite_node(node, _attention(dtype))
        elif node.target in (aten.mul.Tensor, aten.div.Tensor) and dtype == torch.float16:
            factor = node.args[1]
            if isinstance(factor, int | float) and abs(factor) > torch.finfo(dtype).max:
                _rewrite_node(node, _in_fp32(node.target))
    program.graph_module.recompile()


def _attention(dtype: Any) -> Callable[..., Any]:
    """A query with every key masked gives zeros, not a mean of the values."""

    def attend(q: Any, k: Any, v: Any, attn_mask: Any, *rest: Any, **options: Any) -> Any:
        keep = aten._to_copy.default(attn_mask, dtype=dtype)
        bias = aten.mul.Tensor(aten.rsub.Scalar(keep, 1), torch.finfo(dtype).min / 2)
        result = aten.scaled_dot_product_attention.default(q, k, v, bias, *rest, **options)
        return aten.mul.Tensor(result, aten.amax.default(keep, [-1], True))

    return attend


def _in_fp32(operator: Any) -> Callable[..., Any]:
    """A constant such as -1e9 is never rounded to FP16, where 0 times it would be NaN."""

    def compute(x: Any, factor: float) -> Any:
        wide = operator(aten._to_copy.default(x, dtype=torch.float32), factor)
        return aten._to_copy.default(wide, dtype=torch.float16)

    return compute
