"""The files of the site that `make site` wrote. `make test-site` runs this."""

import json
import re
import shutil
import subprocess
import zipfile
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "site"
ARCHIVE = "downloads/tensorrt-course.zip"
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
LESSONS = [path for path in NOTEBOOKS if path.stem != "index"]
SMALL_MODULE = '''
class Answer:
    """What `run` returns."""

def run(times: int) -> Answer:
    """Run.

    Args:
        times: How often.

    Example:
        answer = run(2)

    Afterwards.
    """
'''
PLOTTING_FUNCTION = """
def plot_loss():
    axis.plot(losses)
    axis.set(xlabel="step", ylabel="loss")
"""


class Page(HTMLParser):
    """A built page's ids, its images' alt texts, and the addresses that it links to and loads."""

    def __init__(self, path):
        super().__init__()
        self.ids = set()
        self.links = []
        self.loads = []
        self.alt_texts = []
        self.text = path.read_text(encoding="utf-8")
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.ids.add(attributes.get("id"))
        if tag == "img":
            self.alt_texts.append(attributes.get("alt"))
        address = attributes.get("href") or attributes.get("src")
        if address and tag == "a":
            self.links.append(urlsplit(address))
        elif address:
            self.loads.append(urlsplit(address))


@pytest.fixture(scope="module")
def pages():
    # The page for a wrong address can be served at any depth, so its links start at the root.
    found = {path: Page(path) for path in SITE.rglob("*.html") if path.name != "404.html"}
    assert found, "there is no site: run `make site`"
    return found


def targets_of(page):
    return {link.path for link in page.links}


def test_every_link_reaches_its_page_and_section(pages):
    broken = []
    for path, page in pages.items():
        for link in page.links + page.loads:
            if link.scheme or link.netloc:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.exists() or (link.fragment and link.fragment not in pages[target].ids):
                broken.append((path.name, link.geturl()))
    assert broken == []


def test_no_page_loads_anything_from_another_host(pages):
    assert [link for page in pages.values() for link in page.loads if link.netloc] == []


def test_the_menu_has_every_notebook_and_every_page_of_the_manual(pages):
    sources = [*NOTEBOOKS, *ROOT.glob("docs/**/*.md"), *ROOT.glob("CHANGELOG.md")]
    wanted = {path.relative_to(ROOT).with_suffix(".html").as_posix() for path in sources}
    in_the_menu = re.findall(
        r'href="([^"]+)" class="md-nav__link"', pages[SITE / "index.html"].text
    )
    assert wanted - set(in_the_menu) == set()


def test_the_recipes_come_first_after_the_home_page(pages):
    tabs = re.findall(r'href="([^"]+)" class="md-tabs__link"', pages[SITE / "index.html"].text)
    assert tabs[:2] == ["index.html", "docs/recipes/embed-a-file.html"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_all_its_outputs_and_folded_solutions(path, pages):
    cells = json.loads(path.read_bytes())["cells"]
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    text = pages[SITE / "notebooks" / f"{path.stem}.html"].text
    assert text.count('class="output"') == sum(len(cell.get("outputs", ())) for cell in cells)
    assert len(re.findall(r"<details(?! open)", text)) == prose.count("<details>")
    assert "```" not in re.sub(r"<pre.*?</pre>", "", text, flags=re.DOTALL)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_points_to_no_menu_or_button_that_the_site_lacks(path, pages):
    text = pages[SITE / "notebooks" / f"{path.stem}.html"].text
    assert re.findall(r"Run All Cells|Run this cell|appears here|use the buttons", text) == []


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_links_to_a_true_copy_of_itself(path, pages):
    page = pages[SITE / "notebooks" / f"{path.stem}.html"]
    assert f"../downloads/{path.name}" in targets_of(page)
    assert (SITE / "downloads" / path.name).read_bytes() == path.read_bytes()


def test_the_home_page_links_to_an_archive_with_all_that_an_install_needs(pages):
    assert ARCHIVE in targets_of(pages[SITE / "index.html"])
    with zipfile.ZipFile(SITE / ARCHIVE) as archive:
        names = {name.removeprefix("tensorrt-course/") for name in archive.namelist()}
    needed = {"README.md", "Makefile", "pyproject.toml", "constraints.txt", "environment.yml"}
    needed |= {"nbhelpers/__init__.pyi", "trtkit/__init__.py", "data/recorded/00_measuring.json"}
    needed |= {f"notebooks/{path.name}" for path in NOTEBOOKS}
    assert needed - names == set()


def test_every_image_has_an_alt_text_of_its_own(pages):
    counts = Counter(alt_text for page in pages.values() for alt_text in page.alt_texts)
    assert counts
    assert all(counts)
    assert [alt_text for alt_text, count in counts.items() if count > 1] == []


def test_every_public_name_has_its_entry(pages):
    stubs = list(ROOT.glob("nbhelpers/**/__init__.pyi"))
    assert stubs
    for stub in stubs:
        package = ".".join(stub.parent.relative_to(ROOT).parts)
        names = {f"{package}.{name}" for name in re.findall(r" as (\w+)", stub.read_text())}
        page = pages[SITE / "api" / f"{package}.html"]
        assert names
        assert names - page.ids == set()
        assert "__repr__" not in page.text


def test_every_public_function_and_class_has_an_example(pages):
    heading = re.compile(r'<h2 id="([\w.]+)" class="doc doc-heading">')
    with_example = {}
    for path in SITE.glob("api/nbhelpers*.html"):
        _, *parts = heading.split(pages[path].text)
        for name, entry in zip(parts[::2], parts[1::2], strict=True):
            is_constant = name.rpartition(".")[2].isupper()
            if not is_constant:
                with_example[name] = "<summary>Example</summary>" in entry
    assert "nbhelpers.build_engine" in with_example
    assert [name for name, has_one in with_example.items() if not has_one] == []


def build_small_site(folder, prose="# Index", tracked=True):
    """Build a site of one notebook, and of two packages that cannot be imported."""
    cells = [
        {"cell_type": "markdown", "source": prose},
        {
            "cell_type": "markdown",
            "source": "Use the menu.",
            "metadata": {"tags": ["jupyter-only"]},
        },
        {"cell_type": "code", "source": PLOTTING_FUNCTION, "outputs": []},
        {
            "cell_type": "code",
            "source": "plot_loss()",
            "outputs": [{"output_type": "display_data", "data": {"image/png": ""}}],
        },
    ]
    files = {
        "README.md": "# Start\n",
        "notebooks/index.ipynb": json.dumps({"cells": cells}),
        "nbhelpers/__init__.py": "raise SystemExit(3)",
        "nbhelpers/__init__.pyi": "from trtkit.small import run as run",
        "trtkit/__init__.py": "raise SystemExit(3)",
        "trtkit/small.py": SMALL_MODULE,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    if tracked:
        subprocess.run(["git", "add", "."], cwd=folder, check=True)
    (folder / "notebooks/private.csv").write_text("left by a notebook")
    shutil.copytree(ROOT / "website", folder / "website")
    command = [ROOT / ".venv-site/bin/mkdocs", "build", "-f", folder / "website/mkdocs.yml"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def small_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    built = build_small_site(folder, "[Right](../README.md#start)")
    assert built.returncode == 0, built.stderr
    return folder / "site"


def test_the_reference_has_arguments_and_examples_as_code(small_site):
    text = (small_site / "api/nbhelpers.html").read_text()
    assert re.search(r"<code>times</code>.*How often", text, re.DOTALL)
    assert re.search(r'<summary>Example</summary>\s*<div class="[^"]*highlight">.*answer', text)
    assert "<p>Afterwards.</p>" in text


def test_the_reference_links_to_the_class_that_is_returned(small_site):
    text = (small_site / "api/nbhelpers.html").read_text()
    assert 'href="returned.html#trtkit.small.Answer"' in text


def test_a_plots_alt_text_gives_its_kind_and_its_axes(small_site):
    (alt_text,) = Page(small_site / "notebooks/index.html").alt_texts
    assert alt_text.endswith(": a line chart, y axis “loss”, x axis “step”")


def test_a_cell_about_jupyterlab_is_left_out(small_site):
    assert "Use the menu." not in (small_site / "notebooks/index.html").read_text()


def test_the_archive_holds_no_file_that_git_does_not_track(small_site):
    with zipfile.ZipFile(small_site / ARCHIVE) as archive:
        notebooks = [name for name in archive.namelist() if "/notebooks/" in name]
    assert notebooks == ["tensorrt-course/notebooks/index.ipynb"]


def test_with_nothing_tracked_the_build_stops_and_says_why(tmp_path):
    failed = build_small_site(tmp_path, tracked=False)
    assert failed.returncode == 1
    assert "git add" in failed.stderr


@pytest.mark.parametrize("link", ["absent.ipynb", "../README.md#nowhere"])
def test_a_broken_link_stops_the_build(link, tmp_path):
    failed = build_small_site(tmp_path, f"[Wrong]({link})")
    assert failed.returncode == 1
    assert link in failed.stderr
