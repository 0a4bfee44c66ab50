"""The README's `make lab`, in a real browser: run two notebooks and work their widgets."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from nbhelpers.paths import DATA, NOTEBOOKS

BROWSER = os.environ.get("NBHELPERS_BROWSER") or shutil.which("chromium")
MINUTES = 60_000


@pytest.fixture
def lab(tmp_path):
    if not BROWSER:
        pytest.skip("no chromium was found; NBHELPERS_BROWSER can name another browser")
    shutil.copytree(NOTEBOOKS, tmp_path / "course")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token=t"
    flags += " --expose-app-in-browser --LabApp.news_url=None"
    flags += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    home = {"JUPYTER_CONFIG_DIR": str(tmp_path), "NBHELPERS_SKIP_LOG": str(tmp_path / "skipped")}
    server = subprocess.Popen(
        ["make", "lab", f"NOTEBOOKS={tmp_path / 'course'}", f"ARGS={flags}"],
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


def run_as_far_as(page, lab, notebook, widget_call):
    """Open a notebook, and run its cells down to the one that makes a widget."""
    page.goto(f"{lab}/lab/workspaces/{notebook[:2]}/tree/{notebook}.ipynb?token=t")
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible(timeout=2 * MINUTES)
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


def test_the_upload_and_the_picker_work_in_jupyterlab(lab, tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1300, "height": 1000})
        page.set_default_timeout(5 * MINUTES)
        answer = page.locator(".widget-html-content:visible").last

        run_as_far_as(page, lab, "01_resnet50_torch_tensorrt", "upload(")
        (tmp_path / "<b>.png").write_text("not a picture")
        for file, said in [
            (tmp_path / "<b>.png", "<b>.png is not an image"),
            (DATA / "photos/coffee.png", "espresso"),
        ]:
            with page.expect_file_chooser() as chooser:
                page.get_by_role("button", name="Classify your photograph").click()
            chooser.value.set_files(file)
            expect(answer).to_contain_text(said, timeout=MINUTES)
        page.screenshot(path=tmp_path / "upload.png")

        run_as_far_as(page, lab, "05_model_zoo", "picker(")
        page.get_by_role("button", name="Benchmark, with random weights").click()
        expect(answer).to_contain_text("PyTorch eager FP32", timeout=5 * MINUTES)
        expect(answer).not_to_contain_text("FAILED")
        page.screenshot(path=tmp_path / "picker.png")
