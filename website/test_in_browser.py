"""The site that `make site` wrote, in a real browser. `make test-site` runs this."""

import html
import json
import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "site"
BROWSER = os.environ.get("NBHELPERS_BROWSER") or shutil.which("chromium")
PATIENCE = 2 * 60_000  # milliseconds; it only ends a hang
LESSON = "notebooks/01_resnet50_torch_tensorrt.html"
RECIPE = "docs/recipes/embed-a-file.html"
TROUBLESHOOTING = "docs/troubleshooting.html"
PHONE = {"width": 390, "height": 800}
# Messages as a terminal shows them, with a phrase that the right section must hold.
PASTED_ERRORS = {
    "trtkit.errors.BadInput: tensorrt_rtx 1.4.0.76 on NVIDIA GeForce RTX 4090 could not load this "
    "plan: Error Code 1: Serialization. It was built for NVIDIA H100.": "could not load this plan",
    "BuildFailed: model.onnx could not be checked, so it was not written. To write it unchecked, "
    "pass check=False, or --no-check to the command.": "could not be checked",
    'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB ("cuda:0")': (
        "out of memory"
    ),
    'Traceback (most recent call last):\n  File "/srv/app/search.py", line 12, in <module>\n'
    "    reply = client.embeddings.create(model=name, input=chunks)\n"
    "openai.BadRequestError: Error code: 400 - {'error': {'message': 'Send text, not token ids, "
    "which this model would misread.', 'type': 'invalid_request_error'}}": "not token ids",
}


class SiteHandler(SimpleHTTPRequestHandler):
    """Serves the site below a path, as GitHub Pages does."""

    def translate_path(self, path):
        return super().translate_path(path.removeprefix("/course"))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SiteHandler, directory=SITE)) as server:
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
    page = browser.new_page(base_url=address)
    page.set_default_timeout(PATIENCE)
    faults = []
    page.on("pageerror", faults.append)

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(address), refuse)
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def phone(page):
    page.set_viewport_size(PHONE)
    return page


@pytest.fixture(scope="module")
def sections():
    """The search's index: the title and text of each section, by its address."""
    index = json.loads((SITE / "search/search_index.json").read_bytes())
    return {section["location"]: section for section in index["docs"]}


def plain(markup):
    return html.unescape(re.sub("<[^>]+>", "", markup))


def paste_into_search(page, text):
    """Paste `text` through the clipboard. Return the sections that are listed, from the top."""
    box = page.get_by_role("textbox", name="Search")
    status = page.locator(".md-search-result__meta")
    box.fill(text)
    for keys in ("ControlOrMeta+a", "ControlOrMeta+x"):
        box.press(keys)
    expect(status).to_have_text("Type to start searching")
    box.press("ControlOrMeta+v")
    expect(status).to_contain_text("matching document")

    # Above its sections, each page's title is a link too.
    links = page.locator('.md-search-result__link[href*="#"]:visible')
    hits = map(urlsplit, links.evaluate_all("links => links.map(link => link.href)"))
    return [f"{hit.path.removeprefix('/course/')}#{hit.fragment}" for hit in hits]


def test_a_typed_name_leads_to_its_reference(page):
    page.goto(LESSON)
    page.get_by_role("textbox", name="Search").press_sequentially("build_engine")
    first_hit = page.locator('.md-search-result__link[href*="#"]').first
    expect(first_hit).to_have_attribute("href", re.compile(r"#nbhelpers\.build_engine$"))
    first_hit.click()
    expect(page.get_by_role("heading", name="build_engine").first).to_be_in_viewport()


def test_every_public_name_finds_its_reference_first(page):
    page.goto("index.html")
    first_hits = {}
    for stub in ROOT.glob("nbhelpers/**/__init__.pyi"):
        package = ".".join(stub.parent.relative_to(ROOT).parts)
        for name in re.findall(r" as (\w+)", stub.read_text()):
            first_hits[package, name] = paste_into_search(page, name)[0]
    assert first_hits

    missed = {
        name: hit
        for (package, name), hit in first_hits.items()
        if hit != f"api/{package}.html#{package}.{name}"
    }
    assert missed == {}


def test_a_flag_is_searched_for_and_not_taken_as_an_operator(page):
    page.goto("index.html")
    assert paste_into_search(page, "--precision")


@pytest.mark.parametrize(("message", "phrase"), PASTED_ERRORS.items(), ids=PASTED_ERRORS.values())
def test_a_pasted_error_finds_its_fix_in_the_first_three_hits(page, sections, message, phrase):
    page.goto("index.html")
    hits = paste_into_search(page, message)[:3]
    titles = [plain(sections[hit]["title"]) for hit in hits if hit.startswith(TROUBLESHOOTING)]
    assert any(phrase in title for title in titles), hits


def test_every_error_heading_finds_its_section_in_the_first_three_hits(page):
    page.goto(TROUBLESHOOTING)
    headings = page.locator("article h3:has(code)").evaluate_all(
        "headings => headings.map(each => [each.id, each.querySelector('code').textContent])"
    )
    assert headings
    missed = [
        message
        for anchor, message in headings
        if f"{TROUBLESHOOTING}#{anchor}" not in paste_into_search(page, message)[:3]
    ]
    assert missed == []


@pytest.mark.parametrize(
    ("button", "name"),
    [
        ("Download this notebook", "01_resnet50_torch_tensorrt.ipynb"),
        ("Download the course", "tensorrt-course.zip"),
    ],
)
def test_a_button_downloads_its_file(page, button, name):
    page.goto(LESSON)
    with page.expect_download() as download:
        page.get_by_role("link", name=button).click()
    assert download.value.suggested_filename == name
    assert download.value.path().read_bytes() == (SITE / "downloads" / name).read_bytes()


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
    "path",
    ["index.html", RECIPE, LESSON, TROUBLESHOOTING, "docs/benchmarks.html", "api/nbhelpers.html"],
)
def test_a_page_fits_a_phone(phone, path):
    phone.goto(path)
    assert phone.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.parametrize(
    ("path", "selector"), [(LESSON, "pre.output"), (RECIPE, ".language-sh pre > code")]
)
def test_on_a_phone_long_outputs_and_commands_wrap(phone, path, selector):
    phone.goto(path)
    hidden_widths = phone.locator(selector).evaluate_all(
        "outputs => outputs.map(output => output.scrollWidth - output.clientWidth)"
    )
    assert max(hidden_widths) == 0


def test_on_a_phone_a_table_says_that_it_scrolls_until_it_fits(phone):
    phone.goto(LESSON)
    table = phone.locator(".output .md-typeset__scrollwrap").first
    expect(table).to_contain_class("overflows")
    assert "Scroll sideways" in table.evaluate("box => getComputedStyle(box, '::before').content")
    phone.set_viewport_size({"width": 1600, "height": 800})
    expect(table).not_to_contain_class("overflows")


def test_on_a_phone_a_tap_opens_a_chart_at_full_size(phone):
    phone.goto(LESSON)
    phone.get_by_role("img", name="bar chart").first.click()
    expect(phone).to_have_url(re.compile(r"\.png$"))
    assert phone.locator("img").evaluate("image => image.naturalWidth") > PHONE["width"]
