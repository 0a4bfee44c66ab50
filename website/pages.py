"""MkDocs' hooks: make the site's pages and its menu from the files of the repository.

A page keeps its file's path, so a link that works on GitHub works here, and MkDocs checks it.
"""

import ast
import re
from collections.abc import Iterable
from pathlib import Path

import griffe
import notebook_page
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ["README.md", "data/README.md", "docs/*.*", "notebooks/*.ipynb", "notebooks/*.py"]
# A table's row that starts with a link. The README's two tables are the menu.
LISTED = re.compile(r"^\| \[(.+?)\]\((.+?)\)", re.MULTILINE)
# JupyterLab needs these above a heading. Here the heading has that id itself.
ANCHOR = re.compile(r'^<a id=".+"></a>\n\n(?=#)', re.MULTILINE)


class Converted(File):
    """A notebook or a script, whose content is now Markdown."""

    def is_documentation_page(self) -> bool:
        return True


def page_of(path: Path, config: MkDocsConfig) -> File:
    name = path.relative_to(ROOT).as_posix()
    if path.suffix == ".ipynb":
        text = notebook_page.markdown(path)
    elif path.suffix == ".py":
        text = f"# {path.name}\n\n{notebook_page.code_block(path.read_text(encoding='utf-8'))}"
    elif path.suffix == ".md":
        text = path.read_text(encoding="utf-8")
    else:
        return generated(File, name, path.read_bytes(), config)
    return generated(Converted, name, ANCHOR.sub("", text), config)


def generated(kind: type[File], name: str, content: str | bytes, config: MkDocsConfig) -> File:
    file = kind(name, None, config.site_dir, config.use_directory_urls)
    file.content_bytes = content.encode() if isinstance(content, str) else content
    return file


def public_names() -> dict[str, list[str]]:
    """Map each package to the names that its `__init__.pyi` imports."""
    packages = {}
    for stub in sorted(ROOT.glob("nbhelpers/**/__init__.pyi"), key=lambda stub: stub.parent):
        imports = [n for n in ast.parse(stub.read_bytes()).body if isinstance(n, ast.ImportFrom)]
        names = [alias.name for node in imports for alias in node.names]
        packages[".".join(stub.parent.relative_to(ROOT).parts)] = sorted(names, key=str.lower)
    return packages


def returned_classes() -> list[str]:
    """Return the classes that are not public names, but that a public function returns."""
    source = griffe.load(ROOT / "nbhelpers", allow_inspection=False)
    everything = source.modules_collection
    public = [
        everything[f"{package}.{name}"].final_target
        for package, names in public_names().items()
        for name in names
    ]
    returned = {
        function.returns.canonical_path
        for function in public
        if function.is_function and isinstance(function.returns, griffe.ExprName)
    }
    own = {path for path in returned if path.startswith("nbhelpers.") and everything[path].is_class}
    return sorted(own - {item.path for item in public}, key=lambda path: everything[path].name)


def reference(title: str, opening: str, paths: Iterable[str]) -> str:
    """Return a page of mkdocstrings' directives, one for each name."""
    return "\n\n".join([f"# {title}", opening, *(f"::: {path}" for path in paths)])


def on_config(config: MkDocsConfig) -> None:
    listed = LISTED.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    notebooks = [{title: path} for title, path in listed if path.endswith(".ipynb")]
    scripts = [{path.name: f"notebooks/{path.name}"} for path in ROOT.glob("notebooks/*.py")]
    packages = [{package: f"api/{package}.md"} for package in public_names()]
    config.nav = [
        {"Start": "README.md"},
        {"Notebooks": [{"Which to read": "notebooks/index.ipynb"}, *notebooks, *scripts]},
        {"Manual": [{title: path} for title, path in listed if path.endswith(".md")]},
        {"Python names": [*packages, "api/returned.md"]},
    ]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for pattern in SOURCES:
        for path in sorted(ROOT.glob(pattern)):
            files.append(page_of(path, config))
    for package, names in public_names().items():
        opening = f"Import each of these names with `from {package} import NAME`."
        text = reference(package, opening, (f"{package}.{name}" for name in names))
        files.append(generated(File, f"api/{package}.md", text, config))
    opening = "The helpers return objects of these classes. You need not import them."
    text = reference("What they return", opening, returned_classes())
    files.append(generated(File, "api/returned.md", text, config))
