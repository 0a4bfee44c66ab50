"""Loading a package's public names on first use."""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def attach_stub(
    package: str, init_file: str
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """Make the names that a package's `__init__.pyi` imports load when they are first used.

    The `lazy_loader` library does the same, but only for a package's own modules. Many of these
    names come from `trtkit`.

    Args:
        package: The package's `__name__`.
        init_file: Its `__file__`.

    Returns:
        The package's `__getattr__`, `__dir__` and `__all__`.
    """
    stub = ast.parse(Path(init_file).with_suffix(".pyi").read_text(encoding="utf-8"))
    modules = {
        alias.name: statement.module
        for statement in stub.body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
    }
    names = sorted(modules)

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(modules[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return load, names.copy, names
