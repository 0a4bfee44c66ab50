"""The site's menu. It lists every page that the repository has, so no list needs keeping."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import api_pages
import notebook_page

Entry: TypeAlias = "str | dict[str, str] | dict[str, list[Entry]]"
LINK_TARGET = re.compile(r"\]\(([^)#]+)")


def menu(root: Path) -> list[Entry]:
    """Return MkDocs' `nav` for the repository at `root`. An empty section is left out."""
    appendices = [root / "data" / "README.md", root / "CHANGELOG.md"]
    manual = [*root.glob("docs/*.md"), *filter(Path.exists, appendices)]
    links = LINK_TARGET.findall((root / "README.md").read_text(encoding="utf-8"))
    # The README lists the recipes before any other link to one, and the manual at its very end.
    by_first_link = list(dict.fromkeys(links))
    by_last_link = list(dict.fromkeys(links[::-1]))[::-1]
    reference: list[Entry] = [
        {package: api_pages.page_of(package)} for package in api_pages.public_names(root)
    ]
    sections = {
        "Recipes": _in_order(root, root.glob("docs/recipes/*.md"), by_first_link),
        "Notebooks": _notebooks(root),
        "Manual": _in_order(root, manual, by_last_link),
        "Python API": [*reference, api_pages.RETURNED_CLASSES],
    }
    return [{"Start": "README.md"}, *({name: pages} for name, pages in sections.items() if pages)]


def _notebooks(root: Path) -> list[Entry]:
    entries: list[Entry] = [{"Which to read": "notebooks/index.ipynb"}]
    for path in sorted(root.glob("notebooks/[0-9]*.ipynb")):
        number = path.name.partition("_")[0]
        entries.append({f"{number} {notebook_page.title_of(path)}": f"notebooks/{path.name}"})
    return entries


def _in_order(root: Path, paths: Iterable[Path], order: list[str]) -> list[Entry]:
    """Sort pages as `order` lists them. The pages that it lacks follow, by name."""
    names = {path.relative_to(root).as_posix() for path in paths}
    listed = [name for name in order if name in names]
    return [*listed, *sorted(names - set(order))]
