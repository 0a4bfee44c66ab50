"""Copying the code that a saved folder runs on, so that it needs none of this package.

A module that folders carry imports the rest of trtkit by relative imports, and these are followed.
"""

import ast
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from trtkit.paths import PACKAGE

COPY = "_trtkit"
TEMPLATES = PACKAGE / "deploy" / "templates"
SCRIPTS = ("run.py", "check.py", "server.py")
ENTRY_POINTS = ("deploy/saved_model.py", "deploy/server/main.py")


def copy_code(folder: Path) -> None:
    """Write run.py, check.py and server.py to `folder`, with the modules that they load."""
    for name in SCRIPTS:
        shutil.copyfile(TEMPLATES / name, folder / name)
    for source in standalone_modules():
        target = folder / COPY / source.relative_to(PACKAGE)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    shutil.copyfile(TEMPLATES / "package.py", folder / COPY / "__init__.py")


@cache
def standalone_modules() -> list[Path]:
    """List the files that the entry points import, directly or not, with their packages'."""
    found: set[Path] = set()
    waiting = [PACKAGE / name for name in ENTRY_POINTS]
    while waiting:
        module = waiting.pop()
        if module.is_file() and module not in found:
            found.add(module)
            waiting.append(module.with_name("__init__.py"))
            waiting.extend(_relative_imports(module))
    return sorted(found)


def _relative_imports(module: Path) -> Iterator[Path]:
    """Yield each file that a relative import may mean. `from . import x` can name a module."""
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = module.parents[node.level - 1]
            origin = package.joinpath(*(node.module or "").split("."))
            yield origin.with_suffix(".py")
            for alias in node.names:
                yield origin / f"{alias.name}.py"
