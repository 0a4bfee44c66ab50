"""An FP32 ONNX file in FP16, by ONNX Runtime's converter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from trtkit.errors import BadInput
from trtkit.export import plain_onnx
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.tensors import tensors_in
from trtkit.paths import StrPath
from trtkit.progress import quietly
from trtkit.runtime.baselines import overflows

LARGEST = 65504


def onnx_to_fp16(onnx_path: StrPath, path: StrPath, keep_fp32: Sequence[str] = ()) -> Path:
    """Write an FP32 model in FP16, but for its inputs, its outputs and what `keep_fp32` names.

    Each name is that of a node, or of an operator such as Softmax. A node with a weight that is too
    large for FP16 stays in FP32 too.
    """
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

    file = OnnxFile(onnx_path)
    if file.precision != "fp32":
        raise BadInput(f"Only an FP32 file converts to FP16, and this one is {file.precision}.")
    plain = plain_onnx.read_plain(file)
    nodes = list(plain.graph.all_nodes())
    known = {
        name for node in (*nodes, *file.model.graph.node) for name in (node.name, node.op_type)
    }
    if unknown := set(keep_fp32) - known:
        raise BadInput(f"{file.path.name} has no node or operator named {sorted(unknown)}.")
    NameFixPass()(plain)  # the converter knows a node by its name, which a file may leave out
    overflowing = [node.name for node in nodes if any(map(_overflows, node.inputs))]
    for graph in plain.graphs():  # or the converter takes a weight that it keeps for an FP16 one
        for weight in graph.initializers.values():
            weight.type = weight.shape = None
    returned = _take_returned_inputs(plain.graph)
    with quietly():
        converted = convert_float_to_float16(
            ir.to_proto(plain),
            max_finite_val=LARGEST,
            keep_io_types=True,
            disable_shape_infer=True,  # the plain form has its types, and may be over 2 GB
            op_block_list=[*DEFAULT_OP_BLOCK_LIST, *keep_fp32],
            node_block_list=[*overflowing, *keep_fp32],
        )
    # It writes the same cast again for each FP32 node that reads a value.
    once = {tuple(node.output): node for node in converted.graph.node}
    del converted.graph.node[:]
    converted.graph.node.extend(once.values())
    model = ir.from_proto(converted)
    inputs = {value.name: value for value in model.graph.inputs}
    for place, name in returned.items():
        model.graph.outputs.insert(place, inputs[name])
    model.graph.sort()  # the new casts are at the end
    for node in model.graph:  # a cast down and up again between two FP32 nodes would overflow
        down = node.inputs[0].producer() if node.op_type == "Cast" and node.inputs[0] else None
        if down and down.op_type == "Cast" and "_cast" in (down.name or ""):
            source = down.inputs[0]
            if source and source.dtype == node.attributes["to"].value == ir.DataType.FLOAT:
                for user, place in list(node.outputs[0].uses()):
                    user.replace_input_with(place, source)
    RemoveUnusedNodesPass()(model)
    return plain_onnx.write(model, Path(path).expanduser())


def _overflows(value: Any) -> bool:
    """A mask is left to the converter's clamp, after which it still works."""
    weight = value and value.const_value
    if weight is None or weight.dtype != ir.DataType.FLOAT:
        return False
    (values,) = tensors_in(weight.numpy())
    return bool(values.isposinf().any()) or overflows(values, torch.float16)


def _take_returned_inputs(graph: ir.Graph) -> dict[int, str | None]:
    """Remove and return the outputs that are inputs, which the converter would declare twice."""
    returned = {n: value.name for n, value in enumerate(graph.outputs) if value.is_graph_input()}
    for place in reversed(returned):
        graph.outputs.pop(place)
    return returned
