"""Counting the multiply-accumulates (MACs) of an ONNX graph's convolutions and matmuls."""

import math
from collections.abc import Mapping, Sequence

import onnx

_WEIGHT_POSITION = {"Conv": 1, "ConvTranspose": 1, "QLinearConv": 3, "Gemm": 1, "MatMul": 1}


def count_macs(model: onnx.ModelProto, input_shapes: Mapping[str, Sequence[int]]) -> int | None:
    """Count the MACs of one call.

    Args:
        model: The model, which is left as it was.
        input_shapes: The shape of each input.

    Returns:
        The count, or None if the shapes inside the graph do not follow from those of its inputs.
    """
    graph = _infer_shapes(model, input_shapes)
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes.setdefault(value.name, [dim.dim_value for dim in value.type.tensor_type.shape.dim])
    macs = [_node_macs(node, shapes) for node in graph.node if node.op_type in _WEIGHT_POSITION]
    return sum(macs) if all(macs) else None


def _infer_shapes(
    model: onnx.ModelProto, input_shapes: Mapping[str, Sequence[int]]
) -> onnx.GraphProto:
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    del fixed.graph.value_info[:]
    for value in fixed.graph.input:
        dims = value.type.tensor_type.shape.dim
        for dim, size in zip(dims, input_shapes.get(value.name, ()), strict=False):
            dim.dim_value = size
    return onnx.shape_inference.infer_shapes(fixed, data_prop=True).graph


def _node_macs(node: onnx.NodeProto, shapes: Mapping[str, list[int]]) -> int:
    """Return 0 where a shape is unknown."""
    data = shapes.get(node.input[0])
    weight = shapes.get(node.input[_WEIGHT_POSITION[node.op_type]])
    output = shapes.get(node.output[0])
    if not (data and weight and output):
        return 0
    if node.op_type == "MatMul":
        return math.prod(output) * data[-1]
    if node.op_type == "Gemm":
        return output[0] * math.prod(weight)
    positions = data if node.op_type == "ConvTranspose" else output
    return math.prod(positions) * math.prod(weight[1:])
