"""Reading an ONNX file: its inputs, its precision, its work and its fingerprints."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import TensorProto

from trtkit.error_hints import hint
from trtkit.errors import BadInput
from trtkit.export.inputs import Shapes, as_ranges
from trtkit.export.onnx_weights import external_weights, stored_tensors
from trtkit.paths import StrPath, existing_file
from trtkit.runtime.engine import UNLIMITED, InputSpec

MAX_BYTES = 2**31  # protobuf's own limit; larger models keep their weights in other files
SHAPES_KEY = "nbhelpers.shapes"
# The place from which on an operator's inputs are sizes.
_SIZES_FROM = {"Resize": 2, "Reshape": 1, "Expand": 1, "Tile": 1, "Slice": 1, "ConstantOfShape": 0}
_FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.DOUBLE: "fp64",
}


class OnnxFile:
    """An ONNX model whose external weights are known to exist whole, but are not loaded."""

    def __init__(self, path: StrPath) -> None:
        self.path = existing_file(path, "ONNX file")
        if self.path.stat().st_size >= MAX_BYTES:
            raise BadInput(f"{self.path} is over 2 GB, so it is not ONNX. Use external weights.")
        try:
            self.model = onnx.load_model_from_string(self.path.read_bytes())
        except DecodeError:
            raise BadInput(f"{self.path} is not an ONNX model, or is cut short.") from None
        if not self.model.graph.output:
            raise BadInput(f"{self.path} is empty, or is not an ONNX model: it has no outputs.")
        makers = {name: node.op_type for node in self.model.graph.node for name in node.output}
        for output in self.model.graph.output:
            if output.type.WhichOneof("value") in ("sequence_type", "map_type"):
                where = f"Output {output.name!r} ({makers.get(output.name)}) of {self.path.name}"
                raise BadInput(f"{where} is not a tensor.{hint(where)}")
        self._weights = list(stored_tensors(self.model))
        files = {weight.file for weight in external_weights(self.model, self.path)}
        self.weight_files: list[Path] = sorted(files, key=str)

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """The real inputs. Old models list their weights among them too."""
        weights = {tensor.name for tensor in self.model.graph.initializer}
        return [value for value in self.model.graph.input if value.name not in weights]

    @property
    def specs(self) -> list[InputSpec]:
        return [input_spec(value) for value in self.inputs]

    @property
    def shapes(self) -> Shapes:
        """The ranges that `export_onnx` wrote into the file, if any."""
        metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        try:
            return as_ranges(json.loads(metadata.get(SHAPES_KEY, "{}")))
        except ValueError as error:
            raise BadInput(f"The file's metadata {SHAPES_KEY!r} is damaged: {error}") from None

    @property
    def precision(self) -> str:
        """The type that the graph computes in: that of its Q/DQ nodes, else of most weights."""
        graph = self.model.graph
        types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "QuantizeLinear":
                is_fp8 = types.get(node.input[-1]) == TensorProto.FLOAT8E4M3FN
                return "fp8" if is_fp8 else "int8"
        sizes: Counter[int] = Counter({v.type.tensor_type.elem_type: 1 for v in self.inputs})
        for tensor in self._weights:
            sizes[tensor.data_type] += math.prod(tensor.dims)
        return next((_FLOATS[kind] for kind, _ in sizes.most_common() if kind in _FLOATS), "fp32")

    def sets_a_shape(self, name: str) -> bool:
        """Say whether the values of this input, and not just its sizes, reach a node's shape."""
        reached = {name}
        for node in self.model.graph.node:
            if reached.intersection(node.input[_SIZES_FROM.get(node.op_type, len(node.input)) :]):
                return True
            if reached.intersection(node.input) and node.op_type not in ("Shape", "Size"):
                reached.update(filter(None, node.output))
        return False

    def fingerprint(self) -> str:
        """Return a hash of the graph and all its weights."""
        digest = hashlib.sha256()
        for path in (self.path, *self.weight_files):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def count(self, shapes: Sequence[Sequence[int]]) -> tuple[int, int | None]:
        """Return parameters, and MACs for inputs of these shapes (None if shapes do not follow)."""
        params = sum(math.prod(t.dims) for t in self._weights if t.data_type != TensorProto.INT64)
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.value_info[:]
        sizes = dict(zip((value.name for value in self.inputs), shapes, strict=True))
        for value in model.graph.input:
            dims = value.type.tensor_type.shape.dim
            for dim, size in zip(dims, sizes.get(value.name, ()), strict=False):
                dim.dim_value = size
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        known = {t.name: list(t.dims) for t in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            known.setdefault(value.name, [d.dim_value for d in value.type.tensor_type.shape.dim])
        macs = [_macs(node, known) for node in graph.node if node.op_type in _WEIGHT_POSITION]
        return params, sum(macs) if all(macs) else None


def input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    described = value.type.tensor_type
    kind = described.elem_type and onnx.helper.tensor_dtype_to_np_dtype(described.elem_type).name
    if not isinstance(dtype := getattr(torch, str(kind), None), torch.dtype):
        raise BadInput(f"Input {value.name!r} is not a tensor of numbers, which is not supported.")
    sizes = [max(dim.dim_value, 0) for dim in described.shape.dim]
    low, high = tuple(size or 1 for size in sizes), tuple(size or UNLIMITED for size in sizes)
    # Only the tracer's own names, such as s31, are known to mean that two axes are one.
    names = [re.fullmatch(r"s\d+", dim.dim_param) for dim in described.shape.dim]
    return InputSpec(value.name, dtype, low, high, axes=tuple(n[0] if n else "" for n in names))


_WEIGHT_POSITION = {"Conv": 1, "ConvTranspose": 1, "QLinearConv": 3, "Gemm": 1, "MatMul": 1}


def _macs(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    data, output = shapes.get(node.input[0]), shapes.get(node.output[0])
    weight = shapes.get(node.input[_WEIGHT_POSITION[node.op_type]])
    if not (data and weight and output):
        return 0
    if node.op_type == "MatMul":
        return math.prod(output) * data[-1]
    if node.op_type == "Gemm":
        return output[0] * math.prod(weight)
    return math.prod(data if node.op_type == "ConvTranspose" else output) * math.prod(weight[1:])
