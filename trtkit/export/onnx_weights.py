"""Finding every tensor that an ONNX model stores, and reading those kept in other files."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from trtkit.errors import BadInput


@dataclass(frozen=True)
class ExternalWeight:
    """A tensor whose values are `size` bytes of `file`, from `offset` on."""

    tensor: onnx.TensorProto
    file: Path
    offset: int
    size: int


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers and attribute tensors of the graph, its subgraphs and functions."""
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        for node in function.node:
            yield from _in_attributes(node.attribute)


def external_weights(model: onnx.ModelProto, path: Path) -> list[ExternalWeight]:
    """Locate the tensors that a model keeps in other files.

    Args:
        model: The model, with its external weights not loaded.
        path: The file that it was read from.

    Returns:
        An entry for each such tensor, whose bytes are known to exist.

    Raises:
        BadInput: If a file of weights is missing or cut short, or an entry is damaged.
    """
    weights = []
    for tensor in stored_tensors(model):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if "location" not in entries:
            continue
        file = path.parent / entries["location"]
        if not file.is_file():
            raise BadInput(f"{path.name} keeps its weights in {file}, which is missing.")
        damaged = f"{path.name} has a damaged entry for the weight {tensor.name!r}: {entries}."
        try:
            size = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or size
        except (TypeError, ValueError):
            raise BadInput(damaged) from None
        if offset < 0 or length < size:
            raise BadInput(damaged)
        available = file.stat().st_size
        if available < offset + length:
            raise BadInput(
                f"{file} is cut short: it has {available:,} bytes, and the weight {tensor.name!r} "
                f"of {path.name} ends at byte {offset + length:,}. Copy or download it again."
            )
        weights.append(ExternalWeight(tensor, file, offset, size))
    return weights


def load_external_weights(model: onnx.ModelProto, path: Path) -> None:
    """Read a model's external weights into it.

    The loaders of onnx and onnx-ir refuse a file with a second hard link, as uv and DVC leave it.

    Args:
        model: The model to change.
        path: The file that it was read from.

    Raises:
        BadInput: If a file of weights is missing, cut short, or outside the model's folder.
    """
    # Hugging Face's cache links to a file and to its weights, which really lie side by side.
    folders = [path.parent.resolve(), path.resolve().parent]
    for weight in external_weights(model, path):
        target = weight.file.resolve()
        if not any(target.is_relative_to(folder) for folder in folders):
            raise BadInput(f"{path.name} keeps its weights in {target}, outside its own folder.")
        with target.open("rb") as file:
            file.seek(weight.offset)
            weight.tensor.raw_data = file.read(weight.size)
        weight.tensor.ClearField("external_data")
        weight.tensor.ClearField("data_location")


def _in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from _in_sparse(graph.sparse_initializer)
    for node in graph.node:
        yield from _in_attributes(node.attribute)


def _in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from _in_sparse([attribute.sparse_tensor])
        if attribute.HasField("g"):
            yield from _in_graph(attribute.g)
        yield from attribute.tensors
        yield from _in_sparse(attribute.sparse_tensors)
        for graph in attribute.graphs:
            yield from _in_graph(graph)


def _in_sparse(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[onnx.TensorProto]:
    for tensor in tensors:
        yield tensor.values
        yield tensor.indices
