"""Reading an ONNX file: its inputs, its precision, its work and its fingerprints."""

import hashlib
import json
import keyword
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
from trtkit.export.onnx_macs import count_macs
from trtkit.export.onnx_weights import external_weights, stored_tensors
from trtkit.export.shapes import Dim
from trtkit.paths import StrPath, existing_file
from trtkit.runtime.input_spec import UNLIMITED, InputSpec

MAX_BYTES = 2**31  # protobuf's own limit; larger models keep their weights in other files
SHAPES_KEY = "nbhelpers.shapes"
# From this position on, an operator's inputs are sizes.
_SIZES_FROM = {"Resize": 2, "Reshape": 1, "Expand": 1, "Tile": 1, "Slice": 1, "ConstantOfShape": 0}
_FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.DOUBLE: "fp64",
}


class OnnxFile:
    """An ONNX model whose external weights are known to exist whole, but are not loaded.

    Args:
        path: The file.

    Attributes:
        path: The file.
        model: Its contents.
        weight_files: The other files that hold its weights.

    Raises:
        BadInput: If it or its weights are missing or damaged, or an output is not a tensor.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = existing_file(path, "ONNX file")
        if self.path.stat().st_size >= MAX_BYTES:
            raise BadInput(f"{self.path} is over 2 GB, so it is not ONNX. Use external weights.")
        try:
            self.model = onnx.load_model_from_string(self.path.read_bytes())
        except DecodeError:
            raise BadInput(f"{self.path} is not an ONNX model, or is cut short.") from None
        self._require_tensor_outputs()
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
        """What each input accepts."""
        return [input_spec(value) for value in self.inputs]

    @property
    def dims(self) -> dict[str, list[Dim]]:
        """Each input's axes: a fixed size, a dynamic axis's name, or None if it has no name."""
        return {
            value.name: [_declared(dim) for dim in value.type.tensor_type.shape.dim]
            for value in self.inputs
        }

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
        # The inputs' types decide for a graph with no weights.
        sizes = Counter({value.type.tensor_type.elem_type: 1 for value in self.inputs})
        for tensor in self._weights:
            sizes[tensor.data_type] += math.prod(tensor.dims)
        for dtype, _ in sizes.most_common():
            if dtype in _FLOATS:
                return _FLOATS[dtype]
        return "fp32"

    def sets_a_shape(self, name: str) -> bool:
        """Say whether the values of this input, and not just its sizes, reach a node's shape."""
        reached = {name}
        for node in self.model.graph.node:
            first_size = _SIZES_FROM.get(node.op_type, len(node.input))
            if reached.intersection(node.input[first_size:]):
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
        """Count the model's parameters, and the multiply-accumulates (MACs) of one call.

        Args:
            shapes: The shape of each input, in order.

        Returns:
            The parameters; and the MACs, or None if they do not follow from these shapes.
        """
        weights = [tensor for tensor in self._weights if tensor.data_type != TensorProto.INT64]
        params = sum(math.prod(tensor.dims) for tensor in weights)
        names = [value.name for value in self.inputs]
        return params, count_macs(self.model, dict(zip(names, shapes, strict=True)))

    def _require_tensor_outputs(self) -> None:
        graph = self.model.graph
        if not graph.output:
            raise BadInput(f"{self.path} is empty, or is not an ONNX model: it has no outputs.")
        operators = {name: node.op_type for node in graph.node for name in node.output}
        for output in graph.output:
            if output.type.WhichOneof("value") in ("sequence_type", "map_type"):
                where = f"Output {output.name!r} ({operators.get(output.name)}) of {self.path.name}"
                raise BadInput(f"{where} is not a tensor.{hint(where)}")


def input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    """Describe what a graph's input accepts.

    Args:
        value: The input, as the file declares it.

    Returns:
        Its type and shapes. A dynamic axis has no upper limit.

    Raises:
        BadInput: If it is not a tensor of numbers.
    """
    tensor_type = value.type.tensor_type
    dtype = None
    if tensor_type.elem_type:
        numpy_type = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        dtype = getattr(torch, numpy_type.name, None)
    if not isinstance(dtype, torch.dtype):
        raise BadInput(f"Input {value.name!r} is not a tensor of numbers, which is not supported.")
    dims = tensor_type.shape.dim
    low = tuple(dim.dim_value if dim.dim_value > 0 else 1 for dim in dims)
    high = tuple(dim.dim_value if dim.dim_value > 0 else UNLIMITED for dim in dims)
    # Only the tracer's own names, such as s31, are known to mean that two axes are one.
    axes = tuple(dim.dim_param if re.fullmatch(r"s\d+", dim.dim_param) else "" for dim in dims)
    return InputSpec(value.name, dtype, low, high, axes=axes)


def is_placeholder(size: object) -> bool:
    """Say whether an axis is called "?", "None" or -1, which TensorRT would take for one size."""
    name = str(size)
    return keyword.iskeyword(name) or not any(map(str.isalnum, name)) or name.startswith("-")


def _declared(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.dim_value > 0:
        return dim.dim_value
    return None if is_placeholder(dim.dim_param) else dim.dim_param
