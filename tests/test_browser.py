"""The README's `make lab`, in a real browser: follow links, and work two notebooks' widgets."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from nbhelpers.paths import DATA, DOCS, NOTEBOOKS

BROWSER = os.environ.get("NBHELPERS_BROWSER") or shutil.which("chromium")
MINUTES = 60_000


@pytest.fixture
def lab(tmp_path):
    if not BROWSER:
        pytest.skip("no chromium was found; NBHELPERS_BROWSER can name another browser")
    shutil.copytree(
        NOTEBOOKS, tmp_path / "course/notebooks", ignore=shutil.ignore_patterns("winner", ".*")
    )
    shutil.copytree(DOCS, tmp_path / "course/docs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token=t"
    flags += " --expose-app-in-browser --LabApp.news_url=None"
    flags += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    home = {"JUPYTER_CONFIG_DIR": str(tmp_path), "NBHELPERS_SKIP_LOG": str(tmp_path / "skipped")}
    server = subprocess.Popen(
        ["make", "lab", f"NOTEBOOKS={tmp_path / 'course/notebooks'}", f"ARGS={flags}"],
        cwd=Path(__file__).parents[1],
        env=os.environ | home | {"NBHELPERS_SCALE": "quick"},
        start_new_session=True,
    )
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@pytest.fixture
def page(lab):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1300, "height": 1000})
        page.set_default_timeout(5 * MINUTES)
        yield page


def open_notebook(page, lab, notebook):
    page.goto(f"{lab}/lab/workspaces/{notebook[:2]}/tree/notebooks/{notebook}.ipynb?token=t")
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible(timeout=2 * MINUTES)


def run_as_far_as(page, widget_call):
    """Run the open notebook's cells, down to the one that makes a widget."""
    page.evaluate(
        """async (call) => {
            const app = window.jupyterapp, book = app.shell.currentWidget.content;
            const holds = (cell) => cell.model.sharedModel.getSource().includes(call);
            const index = book.widgets.findIndex(holds);
            book.activeCellIndex = index + 1;
            await app.commands.execute("notebook:run-all-above");
            await book.scrollToItem(index, "center");
        }""",
        widget_call,
    )


def reopen(page, lab, notebook, at):
    """Save the notebook, stop its kernel, and open it again at the cell that holds `at`."""
    page.evaluate(
        """async () => {
            const { context, sessionContext } = window.jupyterapp.shell.currentWidget;
            await context.save();
            await sessionContext.shutdown();
        }"""
    )
    open_notebook(page, lab, notebook)
    page.evaluate(
        """(text) => {
            const book = window.jupyterapp.shell.currentWidget.content;
            const holds = (cell) => cell.model.sharedModel.getSource().includes(text);
            return book.scrollToItem(book.widgets.findIndex(holds), "center");
        }""",
        at,
    )


def test_the_course_opens_on_an_index_whose_links_work(page, lab):
    page.goto(f"{lab}/?token=t")
    page.get_by_role("link", name="Troubleshooting").click()
    expect(page.get_by_role("heading", name="Installing")).to_be_visible(timeout=MINUTES)
    page.get_by_role("tab", name="index.ipynb").click()
    page.get_by_role("link", name="Why is my engine wrong?").click()
    expect(page.get_by_text("STORED OUTPUTS, here and below")).to_be_visible(timeout=MINUTES)


def test_an_upload_shows_its_picture_or_says_why_not(page, lab, tmp_path):
    (tmp_path / "<b>.png").write_text("not a picture")
    (tmp_path / "huge.jpg").write_bytes(bytes(41_000_000))
    cat = np.array(Image.open(DATA / "photos/chelsea.png").resize((3600, 2400)))
    Image.fromarray(cat).save(tmp_path / "phone.png", compress_level=0)
    assert (tmp_path / "phone.png").stat().st_size > 25_000_000

    open_notebook(page, lab, "01_resnet50_torch_tensorrt")
    run_as_far_as(page, "upload(")
    answer = page.locator(".widget-html-content:visible").last
    for file, said, pictures in [
        (tmp_path / "<b>.png", "<b>.png is not an image", 0),
        (tmp_path / "phone.png", "Egyptian cat", 1),
        (tmp_path / "huge.jpg", "the limit is 40 MB", 0),
        (DATA / "photos/coffee.png", "espresso", 1),
    ]:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Classify your photograph").click()
        chooser.value.set_files(file)
        expect(answer).to_contain_text(said, timeout=2 * MINUTES)
        expect(answer.locator("img")).to_have_count(pictures)
    page.screenshot(path=tmp_path / "upload.png")

    reopen(page, lab, "01_resnet50_torch_tensorrt", at="upload(")
    expect(page.get_by_text("a button appears here")).to_be_visible(timeout=MINUTES)


def test_the_picker_works(page, lab, tmp_path):
    open_notebook(page, lab, "05_model_zoo")
    run_as_far_as(page, "picker(")
    page.get_by_role("button", name="Benchmark, with random weights").click()
    answer = page.locator(".widget-html-content:visible").last
    expect(answer).to_contain_text("PyTorch eager FP32", timeout=5 * MINUTES)
    expect(answer).not_to_contain_text("FAILED")
    page.screenshot(path=tmp_path / "picker.png")


def test_a_progress_bar_leaves_no_broken_widget(page, lab):
    open_notebook(page, lab, "02_mnist_by_hand")
    run_as_far_as(page, "semilogy")
    reopen(page, lab, "02_mnist_by_hand", at="losses = []")
    expect(page.get_by_text("losses.append")).to_be_visible()
    expect(page.get_by_text(re.compile("Loading widget|Error displaying widget"))).to_have_count(0)
