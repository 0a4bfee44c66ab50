"""Telling cells apart by their code. Comments, docstrings and layout do not count."""

import ast
import hashlib
import re

_NEEDS_MARKER = re.compile(r"\s*#\s*needs:\s*(\S+)")


def need_of(source: str) -> str | None:
    """Return what a cell's first line says that it needs: "gpu" for `# needs: gpu`."""
    marker = _NEEDS_MARKER.match(source)
    return marker[1] if marker else None


def fingerprint(source: str) -> str:
    """Hash a cell's syntax tree, with its `# needs:` line and a semicolon that hides its value."""
    code: object
    try:
        tree = ast.parse(source)
    except SyntaxError:  # IPython's own syntax
        code = source.strip()
    else:
        code = [_ends_in_semicolon(source, tree), _plain(tree)]
    return hashlib.sha256(ascii([need_of(source), code]).encode()).hexdigest()[:16]


def _ends_in_semicolon(source: str, tree: ast.Module) -> bool:
    if not tree.body:
        return False
    last = tree.body[-1]
    line = source.encode().splitlines()[(last.end_lineno or last.lineno) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")


def _plain(node: object) -> object:
    """Return a tree as nested lists. Unlike `ast.dump`, this is the same in every Python."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
        fields["body"] = node.body[1:]
    if isinstance(node, ast.JoinedStr):  # early Python 3.12 adds empty pieces to an f-string
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    given = [(name, _plain(value)) for name, value in fields.items() if value not in (None, [])]
    return [type(node).__name__, given]
