"""The site that `make site` wrote, as files and in a real browser. `make test-site` runs this."""

import json
import os
import re
import shutil
import subprocess
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "site"
BROWSER = os.environ.get("NBHELPERS_BROWSER") or shutil.which("chromium")
PATIENCE = 5 * 60_000  # milliseconds; it only ends a hang
LESSON = "notebooks/01_resnet50_torch_tensorrt.html"
SMALL_MODULE = '''
class Answer:
    """What `run` returns."""

def run() -> Answer:
    """Run.

    Example:
        answer = run()

    Afterwards.
    """
'''


class Page(HTMLParser):
    """A built page's ids, the addresses that it links to, and those that it loads."""

    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loads = set(), [], []
        self.text = path.read_text(encoding="utf-8")
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.ids.add(attributes.get("id"))
        if address := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.loads).append(urlsplit(address))


@pytest.fixture(scope="module")
def pages():
    # The page for a wrong address can be served at any depth, so its links start at the root.
    return {path: Page(path) for path in SITE.rglob("*.html") if path.name != "404.html"}


def test_every_link_reaches_its_page_and_section(pages):
    broken = []
    for path, page in pages.items():
        for link in page.links + page.loads:
            if link.scheme or link.netloc:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.exists() or (link.fragment and link.fragment not in pages[target].ids):
                broken.append((path.name, link.geturl()))
    assert pages and broken == []


def test_no_page_loads_anything_from_another_host(pages):
    assert [link for page in pages.values() for link in page.loads if link.netloc] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_has_all_its_outputs_and_folded_solutions(path, pages):
    cells = json.loads(path.read_bytes())["cells"]
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    text = pages[SITE / "notebooks" / f"{path.stem}.html"].text
    assert text.count('class="output"') == sum(len(cell.get("outputs", ())) for cell in cells)
    assert len(re.findall(r"<details(?! open)", text)) == prose.count("<details>")
    assert "```" not in re.sub(r"<pre.*?</pre>", "", text, flags=re.DOTALL)


def test_every_public_name_has_its_entry(pages):
    stubs = list(ROOT.glob("nbhelpers/**/__init__.pyi"))
    assert stubs
    for stub in stubs:
        package = ".".join(stub.parent.relative_to(ROOT).parts)
        names = {f"{package}.{name}" for name in re.findall(r" as (\w+)", stub.read_text())}
        page = pages[SITE / "api" / f"{package}.html"]
        assert names and names <= page.ids and "__repr__" not in page.text


def build_small_site(folder, prose):
    """Build a site of one notebook, and of a package that cannot be imported."""
    files = {
        "README.md": "# Start\n",
        "notebooks/index.ipynb": json.dumps(
            {"cells": [{"cell_type": "markdown", "source": prose}]}
        ),
        "nbhelpers/__init__.py": "raise SystemExit(3)",
        "nbhelpers/__init__.pyi": "from .small import run as run",
        "nbhelpers/small.py": SMALL_MODULE,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    shutil.copytree(ROOT / "website", folder / "website")
    command = [ROOT / ".venv-site/bin/mkdocs", "build", "-f", folder / "website/mkdocs.yml"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_reference_has_examples_as_code_and_the_classes_that_are_returned(tmp_path):
    built = build_small_site(tmp_path, "[Right](../README.md#start)")
    assert built.returncode == 0, built.stderr
    text = (tmp_path / "site/api/nbhelpers.html").read_text()
    assert re.search(r'<p>Example:</p>\s*<div class="highlight">.*answer', text)
    assert "<p>Afterwards.</p>" in text and 'href="returned.html#nbhelpers.small.Answer"' in text


@pytest.mark.parametrize("link", ["absent.ipynb", "../README.md#nowhere"])
def test_a_broken_link_stops_the_build(link, tmp_path):
    failed = build_small_site(tmp_path, f"[Wrong]({link})")
    assert failed.returncode == 1 and link in failed.stderr


@pytest.fixture(scope="module")
def address():
    """Serve the site below a path, as GitHub Pages does."""

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return super().translate_path(path.removeprefix("/course"))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/course/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    assert BROWSER, "no chromium was found; NBHELPERS_BROWSER can name another browser"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, timeout=PATIENCE)


@pytest.fixture
def page(browser, address):
    """A tab that must raise no error, and may ask for nothing but the site."""
    page, faults = browser.new_page(base_url=address), []
    page.set_default_timeout(PATIENCE)
    page.on("pageerror", faults.append)

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(address), refuse)
    yield page
    page.close()
    assert faults == []


@pytest.mark.parametrize(
    ("words", "target", "heading"),
    [
        ("build_engine", "api/nbhelpers.html", "build_engine"),
        ("GridSample", "docs/troubleshooting.html", "Faults that the helpers work round"),
        ("geometric mean", "docs/glossary.html", "Measuring"),
    ],
)
def test_a_search_leads_to_its_section(page, words, target, heading):
    page.goto(LESSON)
    page.get_by_role("textbox", name="Search").press_sequentially(words)
    page.locator(f'.md-search-result a[href*="{target}"]', has_text=heading).first.click()
    expect(page.get_by_role("heading", name=heading).first).to_be_in_viewport()


def test_a_solution_is_folded_until_it_is_opened(page):
    page.goto(LESSON)
    solution = page.locator("details", has_text="Solution").first
    expect(solution.locator("pre")).to_be_hidden()
    solution.locator("summary").click()
    expect(solution.locator("pre")).to_contain_text("def ")
    expect(solution.locator("pre")).to_be_visible()


def test_the_theme_follows_the_system_and_the_switch(page):
    page.emulate_media(color_scheme="dark")
    page.goto("index.html")
    expect(page.locator("body")).to_have_attribute("data-md-color-scheme", "slate")
    page.get_by_title("Switch to the light theme").click()
    expect(page.locator("body")).to_have_attribute("data-md-color-scheme", "default")


@pytest.mark.parametrize(
    "path", ["index.html", LESSON, "docs/benchmarks.html", "api/nbhelpers.html"]
)
def test_a_page_fits_a_phone(page, path):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(path)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
