"""Loading a file from `torch.export.save` without running code that it holds."""

import ast
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from trtkit.errors import BadInput
from trtkit.progress import quietly

FORCE_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
# Compiled libraries, and objects that PyTorch unpickles by other means than torch.load.
CODE_ENTRIES = re.compile(r"/data/aotinductor/|/data/constants/(?!tensor_|[^/]*\.json$)")
SYMPY_NAME = re.compile(r"[A-Z]\w*|[a-z]{1,3}\d+|floor|ceiling|true|false|oo|int_oo")


def load_program(path: Path) -> torch.export.ExportedProgram:
    """Load an exported program whose pickles hold only tensors.

    Args:
        path: A file from `torch.export.save`.

    Returns:
        The program.

    Raises:
        BadInput: If the file is damaged, or if loading it could run code.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            holds_code = _holds_code(archive)
        if not holds_code:
            with quietly(), _weights_only():
                return torch.export.load(path)
    except Exception as error:  # zip, JSON, pickle and version errors
        raise BadInput(
            f"{path} is not a whole file from torch.export.save, or it holds pickled objects, "
            "and loading those could run code. Export it with tensors alone as its example."
        ) from error
    raise BadInput(
        f"{path} holds code or objects that loading would run. If you trust it, load it yourself "
        "with torch.export.load, and call nbhelpers.benchmark or export_onnx."
    )


@contextmanager
def _weights_only() -> Iterator[None]:
    """`torch.export.load` has no such argument, and falls back to plain unpickling."""
    before = os.environ.get(FORCE_WEIGHTS_ONLY)
    os.environ[FORCE_WEIGHTS_ONLY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[FORCE_WEIGHTS_ONLY]
        else:
            os.environ[FORCE_WEIGHTS_ONLY] = before


def _holds_code(archive: zipfile.ZipFile) -> bool:
    sizes: list[str] = []

    def note_size(entry: dict[str, object]) -> dict[str, object]:
        if "expr_str" in entry:
            sizes.append(str(entry["expr_str"]))
        return entry

    for name in archive.namelist():
        if CODE_ENTRIES.search(name):
            return True
        if name.endswith(".json") and "/extra/" not in name:
            json.loads(archive.read(name), object_hook=note_size)
    return not all(map(_is_arithmetic, sizes))


def _is_arithmetic(expression: str) -> bool:
    """Say whether a dynamic size is plain SymPy. PyTorch reads it with `eval`."""
    for node in ast.walk(ast.parse(expression, mode="eval")):
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Lambda | ast.JoinedStr):
            return False
        if isinstance(node, ast.Name) and not SYMPY_NAME.fullmatch(node.id):
            return False
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and not re.fullmatch(r"[a-z]{1,3}\d+|[-+.\de]+", ast.unparse(node)[1:-1]):
            return False
    return True
