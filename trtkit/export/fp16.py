"""An FP32 ONNX file in FP16, by ONNX Runtime's converter."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from trtkit.errors import BadInput
from trtkit.export import plain_onnx
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.tensors import as_tensor
from trtkit.paths import StrPath
from trtkit.progress import quietly
from trtkit.runtime.casting import overflows

MAX_FP16 = 65504


def onnx_to_fp16(onnx_path: StrPath, path: StrPath, keep_fp32: Sequence[str] = ()) -> Path:
    """Write an FP32 model in FP16. Its inputs and outputs stay in FP32.

    So does any node with a weight that is too large for FP16. The result is not run here: compare
    its engine with the original.

    Args:
        onnx_path: The FP32 file, which is left as it was.
        path: The file to write.
        keep_fp32: Names of nodes, or of operators such as Softmax, to keep in FP32.

    Returns:
        The new file's path.

    Raises:
        BadInput: If the file is not in FP32, or a name in `keep_fp32` is not in it.

    Example:
        >>> path = onnx_to_fp16("model.onnx", "fp16.onnx", keep_fp32=["Softmax"])
    """
    file = OnnxFile(onnx_path)
    if file.precision != "fp32":
        raise BadInput(f"Only an FP32 file converts to FP16, and this one is {file.precision}.")
    plain = plain_onnx.read_plain(file)
    known = set()
    for node in (*plain.graph.all_nodes(), *file.model.graph.node):
        known.update([node.name, node.op_type])
    unknown = set(keep_fp32) - known
    if unknown:
        raise BadInput(f"{file.path.name} has no node or operator named {sorted(unknown)}.")

    returned = _take_returned_inputs(plain.graph)
    model = ir.from_proto(_convert(plain, keep_fp32))
    inputs = {value.name: value for value in model.graph.inputs}
    for position, value in returned.items():
        model.graph.outputs.insert(position, inputs[value.name])
    model.graph.sort()  # the new casts are at the end
    _bypass_round_trips(model.graph)
    RemoveUnusedNodesPass()(model)
    return plain_onnx.write(model, Path(path).expanduser())


def _convert(model: ir.Model, keep_fp32: Sequence[str]) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

    NameFixPass()(model)  # the converter knows a node by its name, which a file may leave out
    overflowing = [node.name for node in model.graph.all_nodes() if _has_large_weight(node)]
    for graph in model.graphs():  # or the converter takes a weight that it keeps for an FP16 one
        for weight in graph.initializers.values():
            weight.type = None
            weight.shape = None
    with quietly():
        converted = convert_float_to_float16(
            ir.to_proto(model),
            max_finite_val=MAX_FP16,
            keep_io_types=True,
            disable_shape_infer=True,  # the plain form has its types, and may be over 2 GB
            op_block_list=[*DEFAULT_OP_BLOCK_LIST, *keep_fp32],
            node_block_list=[*overflowing, *keep_fp32],
        )
    # It writes the same cast again for each FP32 node that reads a value.
    unique = {tuple(node.output): node for node in converted.graph.node}
    del converted.graph.node[:]
    converted.graph.node.extend(unique.values())
    return converted


def _has_large_weight(node: ir.Node) -> bool:
    """A mask does not count: it is left to the converter's clamp, after which it still works."""
    for value in node.inputs:
        weight = None if value is None else value.const_value
        if weight is None or weight.dtype != ir.DataType.FLOAT:
            continue
        values = as_tensor(weight.numpy())
        if values.isposinf().any() or overflows(values, torch.float16):
            return True
    return False


def _take_returned_inputs(graph: ir.Graph) -> dict[int, ir.Value]:
    """Remove and return the outputs that are inputs, which the converter would declare twice."""
    returned = {
        position: value for position, value in enumerate(graph.outputs) if value.is_graph_input()
    }
    for position in reversed(returned):
        graph.outputs.pop(position)
    return returned


def _bypass_round_trips(graph: ir.Graph) -> None:
    """Skip a cast down and up again between two FP32 nodes, which would overflow."""
    for node in graph:
        source = _round_trip_source(node)
        if source is None:
            continue
        for user, position in list(node.outputs[0].uses()):
            user.replace_input_with(position, source)


def _round_trip_source(up: ir.Node) -> ir.Value | None:
    """If a node casts back to FP32 what the converter cast down from FP32, return the original."""
    if up.op_type != "Cast" or up.attributes["to"].value != ir.DataType.FLOAT:
        return None
    narrow = up.inputs[0]
    down = None if narrow is None else narrow.producer()
    if down is None or down.op_type != "Cast" or "_cast" not in (down.name or ""):
        return None
    source = down.inputs[0]
    return source if source is not None and source.dtype == ir.DataType.FLOAT else None
