"""Any ONNX file in one plain form, whichever tool wrote it, and writing that form safely."""

import copy
import keyword
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from trtkit.errors import BadInput, brief
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.onnx_weights import load_external_weights
from trtkit.progress import quietly

MAX_INSIDE = 1_900_000_000  # bytes of weights that fit inside an ONNX file, with room for its graph


def read_plain(file: OnnxFile) -> Any:
    """Return the file as an `ir.Model` with no local functions and every weight in memory.

    Its weights are initializers and not inputs, and an axis has a name only if that is a real one.
    """
    if file.model.graph.sparse_initializer:  # onnx-ir would drop them
        raise BadInput(f"{file.path} has sparse weights. Export it again with dense ones.")
    proto = copy.deepcopy(file.model)
    load_external_weights(proto, file.path)
    try:
        model: Any = ir.from_proto(proto)
        model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs
        common.InlinePass()(model)
        common.RemoveInitializersFromInputsPass()(model)
        common.LiftConstantsToInitializersPass(size_limit=0)(model)
        made = [value for node in model.graph.all_nodes() for value in node.outputs]
        for value in (*model.graph.inputs, *made):
            if value.shape is not None:
                value.shape = ir.Shape([None if is_placeholder(n) else n for n in value.shape])
        with quietly():  # where it fails, it logs a traceback and leaves the shapes as they were
            common.ShapeInferencePass(strict_mode=False)(model)
    except Exception as error:  # onnx-ir's errors share no base class
        raise BadInput(f"{file.path} cannot be read as a graph. {brief(error)}") from error
    return model


def is_placeholder(size: Any) -> bool:
    """Say whether an axis is called "?", "None" or -1, which TensorRT would take for one size."""
    name = str(size)
    return keyword.iskeyword(name) or not any(map(str.isalnum, name)) or name.startswith("-")


def is_large(model: ir.Model) -> bool:
    """Say whether a model's weights have to go in a file of their own."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    return sum(value.const_value.nbytes for value in values if value.const_value) > MAX_INSIDE


def write(model: Any, path: Path, check: Callable[[Path], None] = lambda _: None) -> Path:
    """Write a model whole, once `check` has passed it. Large weights go to PATH.data."""
    large = is_large(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        ir.save(model, staged, "protobuf", f"{path.name}.data" if large else None)
        check(staged)
        for file in sorted(Path(staging).iterdir(), reverse=True):
            file.replace(path.parent / file.name)
    return path
