"""The reference pages: a mkdocstrings directive for each public name. Nothing is imported."""

import ast
from collections.abc import Iterable
from pathlib import Path

import griffe

PACKAGES = ("trtkit", "nbhelpers")  # many of the second's names are defined in the first
RETURNED_CLASSES = "api/returned.md"


def page_of(package: str) -> str:
    """Return the path of a package's page."""
    return f"api/{package}.md"


def public_names(root: Path) -> dict[str, list[str]]:
    """Map each package under `root` to the names that its `__init__.pyi` imports."""
    packages = {}
    for stub in sorted(root.glob("nbhelpers/**/__init__.pyi"), key=lambda stub: stub.parent):
        statements = ast.parse(stub.read_bytes()).body
        imports = [node for node in statements if isinstance(node, ast.ImportFrom)]
        names = [alias.name for node in imports for alias in node.names]
        package = ".".join(stub.parent.relative_to(root).parts)
        packages[package] = sorted(names, key=str.lower)
    return packages


def pages(root: Path) -> dict[str, str]:
    """Return the Markdown of each reference page, by its path."""
    texts = {}
    for package, names in public_names(root).items():
        opening = f"Import each of these names with `from {package} import NAME`."
        paths = [f"{package}.{name}" for name in names]
        texts[page_of(package)] = _page(package, opening, paths)
    opening = "The helpers return objects of these classes. You need not import them."
    texts[RETURNED_CLASSES] = _page("What they return", opening, _returned_classes(root))
    return texts


def _page(title: str, opening: str, paths: Iterable[str]) -> str:
    directives = [f"::: {path}" for path in paths]
    return "\n\n".join([f"# {title}", opening, *directives])


def _returned_classes(root: Path) -> list[str]:
    """Return the classes that are not public names, but that a public function returns."""
    loader = griffe.GriffeLoader(search_paths=[root], allow_inspection=False)
    for package in PACKAGES:
        loader.load(root / package)
    source = loader.modules_collection

    public = [
        source[f"{package}.{name}"].final_target
        for package, names in public_names(root).items()
        for name in names
    ]
    returned = [
        source[function.returns.canonical_path]
        for function in public
        if function.is_function and _is_our_name(function.returns)
    ]
    classes = {item.canonical_path for item in returned if item.is_class}
    classes -= {item.path for item in public}
    return sorted(classes, key=lambda path: source[path].name)


def _is_our_name(annotation: object) -> bool:
    if not isinstance(annotation, griffe.ExprName):
        return False
    return annotation.canonical_path.partition(".")[0] in PACKAGES
