"""Names that load on first use, so that a short import costs nothing until it is needed."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def offer(package: str, homes: dict[str, str]) -> tuple[list[str], Callable[[str], Any]]:
    """Return a package's `__all__` and `__getattr__`, given the names in each of its modules."""
    home_of = {name: module for module, names in homes.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f".{home_of[name]}", package), name)

    sys.modules[package].__dir__ = lambda: sorted(home_of)  # type: ignore[method-assign]
    return sorted(home_of), find
