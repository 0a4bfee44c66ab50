"""Any ONNX file in one plain form, whichever tool wrote it, and writing that form safely."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from trtkit.errors import BadInput, brief
from trtkit.export.onnx_file import OnnxFile, is_placeholder
from trtkit.export.onnx_weights import load_external_weights
from trtkit.progress import quietly

MAX_INSIDE = 1_900_000_000  # bytes of weights that fit inside an ONNX file, with room for its graph


def read_plain(file: OnnxFile) -> ir.Model:
    """Read a file into the form that the converters and workarounds expect.

    Args:
        file: The file, which is left as it was.

    Returns:
        A model with no local functions and every weight in memory. Its weights are initializers
        and not inputs, and an axis has a name only if that is a real one.

    Raises:
        BadInput: If the file has sparse weights, or is not a valid graph.
    """
    if file.model.graph.sparse_initializer:  # onnx-ir would drop them
        raise BadInput(f"{file.path} has sparse weights. Export it again with dense ones.")
    proto = copy.deepcopy(file.model)
    load_external_weights(proto, file.path)
    try:
        model = ir.from_proto(proto)
        model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs
        common.InlinePass()(model)
        common.RemoveInitializersFromInputsPass()(model)
        common.LiftConstantsToInitializersPass(size_limit=0)(model)
        _drop_placeholder_names(model.graph)
        with quietly():  # where it fails, it logs a traceback and leaves the shapes as they were
            common.ShapeInferencePass(strict_mode=False)(model)
    except Exception as error:  # onnx-ir's errors share no base class
        raise BadInput(f"{file.path} cannot be read as a graph. {brief(error)}") from error
    return model


def _drop_placeholder_names(graph: ir.Graph) -> None:
    computed = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*graph.inputs, *computed):
        if value.shape is not None:
            value.shape = ir.Shape([None if is_placeholder(dim) else dim for dim in value.shape])


def is_large(model: ir.Model) -> bool:
    """Say whether a model's weights have to go in a file of their own."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    return sum(value.const_value.nbytes for value in values if value.const_value) > MAX_INSIDE


def write(model: ir.Model, path: Path, check: Callable[[Path], None] | None = None) -> Path:
    """Write a model whole or not at all.

    Args:
        model: The model. If it `is_large`, its weights go to PATH.data.
        path: The file to write.
        check: Called on a staged copy. If it raises, `path` is left as it was.

    Returns:
        `path`.
    """
    weights_name = f"{path.name}.data" if is_large(model) else None
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        ir.save(model, staged, format="protobuf", external_data=weights_name)
        if check is not None:
            check(staged)
        for file in sorted(Path(staging).iterdir(), reverse=True):  # the weights first
            file.replace(path.parent / file.name)
    return path
