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
    manual = _in_readme_order(root, root.glob("docs/*.md"))
    manual += _in_readme_order(root, filter(Path.exists, appendices))
    reference: list[Entry] = [
        {package: api_pages.page_of(package)} for package in api_pages.public_names(root)
    ]
    sections = {
        "Notebooks": _notebooks(root),
        "Recipes": _in_readme_order(root, root.glob("docs/recipes/*.md")),
        "Manual": manual,
        "Python API": [*reference, api_pages.RETURNED_CLASSES],
    }
    return [{"Start": "README.md"}, *({name: pages} for name, pages in sections.items() if pages)]


def _notebooks(root: Path) -> list[Entry]:
    entries: list[Entry] = [{"Which to read": "notebooks/index.ipynb"}]
    for path in sorted(root.glob("notebooks/[0-9]*.ipynb")):
        number = path.name.partition("_")[0]
        entries.append({f"{number} {notebook_page.title_of(path)}": f"notebooks/{path.name}"})
    return entries


def _in_readme_order(root: Path, paths: Iterable[Path]) -> list[Entry]:
    """Sort pages by the README's last link to each, since its list of pages comes at its end.

    The pages that it does not link to follow, by name.
    """
    links = LINK_TARGET.findall((root / "README.md").read_text(encoding="utf-8"))
    places = {link: place for place, link in enumerate(links)}
    names = sorted(path.relative_to(root).as_posix() for path in paths)
    return [*sorted(names, key=lambda name: places.get(name, len(links)))]
