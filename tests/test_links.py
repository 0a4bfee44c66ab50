"""Every link between the README, the manual and the notebooks works on GitHub and in JupyterLab.

GitHub gives a heading a lower-case id, and JupyterLab keeps its capitals. So a link uses GitHub's
id, and the heading has an anchor of that id above it for JupyterLab.
"""

import re
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PATTERNS = ["README.md", "CHANGELOG.md", "data/README.md", "docs/**/*.md", "notebooks/*.ipynb"]
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def prose(page):
    if page.suffix == ".ipynb":
        cells = nbformat.read(page, 4).cells
        text = "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    else:
        text = page.read_text(encoding="utf-8")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def sections(page):
    """Return the ids that both viewers know."""
    anchored = re.findall(r'^<a id="(.+)"></a>\n\n#+ (.+)$', prose(page), re.MULTILINE)
    return {name for name, title in anchored if name == github_id(title)}


def github_id(title):
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_reach_their_file_and_section(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, section = unquote(link).partition("#")
        target = page.parent / file if file else page
        if not target.exists():
            broken.append(f"{link}: there is no such file")
        elif section and section not in sections(target):
            broken.append(f'{link}: put <a id="{section}"></a> and a blank line above its heading')
    assert broken == []


def test_the_readme_links_to_every_page_and_lesson():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    linked = set(re.findall(r"\]\(([^)#]+)", readme))
    pages = {page.relative_to(ROOT).as_posix() for page in PAGES}
    assert pages - linked == {"README.md", "notebooks/index.ipynb"}
