"""The README's `make lab`, in a real browser: follow links, and work the notebooks' widgets.

Every wait is for something to happen, never for a length of time. PATIENCE only ends a hang.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from trtkit.paths import DATA, DOCS, NOTEBOOKS

BROWSER = os.environ.get("NBHELPERS_BROWSER") or shutil.which("chromium")
PATIENCE = 20 * 60_000  # milliseconds
KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
UPLOAD, BENCHMARK = "Classify your photograph", "Benchmark, with random weights"
COFFEE = DATA / "photos/coffee.png"
OWN_CELL = """
import pathlib, time
from nbhelpers.display import progress

def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.1)

def stream(text):
    yield f"[{text[:9]}] of {len(text)} and"
    wait_for(f"the_rest_of_{len(text)}")
    yield f"[{text[:9]}] and the rest"

for _ in progress(range(3), "Long enough for a bar"):
    time.sleep(0.6)
picker("Continue", ["A start"], stream)
"""


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("course")
    shutil.copytree(NOTEBOOKS, folder / "notebooks", ignore=shutil.ignore_patterns("winner", ".*"))
    shutil.copytree(DOCS, folder / "docs")
    return folder


@pytest.fixture(scope="module")
def lab(course, tmp_path_factory):
    if not BROWSER:
        pytest.skip("no chromium was found; NBHELPERS_BROWSER can name another browser")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token=t"
    flags += " --ServerApp.port_retries=0 --expose-app-in-browser --LabApp.news_url=None"
    flags += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    home = tmp_path_factory.mktemp("home")
    settings = {
        "JUPYTER_CONFIG_DIR": str(home),
        "JUPYTER_DATA_DIR": str(home),
        "NBHELPERS_CACHE": str(home),
        "NBHELPERS_SKIP_LOG": str(home / "skipped"),
        "NBHELPERS_SCALE": "quick",
    }
    server = subprocess.Popen(
        # With no READY, make never reinstalls the environment under the tests that are using it.
        ["make", "lab", "READY=", f"NOTEBOOKS={course / 'notebooks'}", f"ARGS={flags}"],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        start_new_session=True,
    )
    try:
        while not listening(port):
            assert server.poll() is None, "make lab has ended"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def page(lab):
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, timeout=PATIENCE)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(PATIENCE)
        page.goto(f"{lab}/?token=t")
        expect(page.get_by_role("tab", name="index.ipynb")).to_be_visible()
        yield page


def command(page, name, **arguments):
    page.evaluate(
        "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args); }",
        [name, arguments],
    )


def on_panel(page, script):
    """Run JavaScript with the current notebook's panel as `panel`."""
    return page.evaluate(
        f"async () => {{ const panel = jupyterapp.shell.currentWidget; {script}; }}"
    )


def open_notebook(page, name):
    command(page, "docmanager:open", path=f"notebooks/{name}")
    on_panel(page, "await panel.context.ready; await panel.sessionContext.ready")


def show_cell(page, text):
    """Scroll to the first cell that holds `text`, and return that cell."""
    holds = f"(cell) => cell.model.sharedModel.getSource().includes({text!r})"
    on_panel(page, f"await panel.content.scrollToItem(panel.content.widgets.findIndex({holds}))")
    return page.locator(".jp-CodeCell:visible", has_text=text).locator(".jp-OutputArea")


def upload(page, file):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name=UPLOAD).click()
    chooser.value.set_files(file)


def code_of(notebook):
    cells = nbformat.read(NOTEBOOKS / f"{notebook}.ipynb", 4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"]


@pytest.fixture(scope="module")
def widgets(page, course):
    """Run notebook 01 down to its upload, and 05's picker, in one kernel to import only once."""
    first = code_of("01_resnet50_torch_tensorrt")
    zoo = code_of("05_model_zoo")
    end = next(n for n, cell in enumerate(first) if UPLOAD in cell)
    cells = [*first[: end + 1], zoo[0], next(cell for cell in zoo if BENCHMARK in cell), OWN_CELL]
    notebook = new_notebook(cells=[*map(new_code_cell, cells)], metadata=KERNEL)
    nbformat.write(notebook, course / "notebooks/widgets.ipynb")
    open_notebook(page, "widgets.ipynb")
    command(page, "notebook:run-all-cells")
    ran = on_panel(page, "return panel.model.toJSON().cells")
    assert not [out for cell in ran for out in cell["outputs"] if out["output_type"] == "error"]
    assert all(cell["execution_count"] for cell in ran)


def test_the_course_opens_on_an_index_whose_links_work(page):
    page.get_by_role("link", name="Troubleshooting").click()
    expect(page.get_by_role("heading", name="Installing")).to_be_visible()
    page.get_by_role("tab", name="index.ipynb").click()
    page.get_by_role("link", name="Why is my engine wrong?").click()
    expect(page.get_by_text("STORED OUTPUTS, here and below")).to_be_visible()


def test_a_link_reaches_its_section_of_the_manual(page, course):
    filler = "A line.\n\n" * 80
    (course / "docs/long.md").write_text(
        f'[Within](#the-end)\n\n{filler}<a id="the-middle"></a>\n\n## The middle\n\n'
        f'{filler}<a id="the-end"></a>\n\n## The end\n\n{filler}'
    )
    cells = [new_markdown_cell("[Across](../docs/long.md#the-middle)")]
    nbformat.write(new_notebook(cells=cells, metadata=KERNEL), course / "notebooks/link.ipynb")
    open_notebook(page, "link.ipynb")
    page.get_by_role("link", name="Across").click()
    expect(page.get_by_role("heading", name="The middle")).to_be_in_viewport()
    page.get_by_role("link", name="Within").click()
    expect(page.get_by_role("heading", name="The end")).to_be_in_viewport()


def test_the_text_box_takes_real_keys(page, course):
    code = "from nbhelpers.display import picker\npicker('Shout', ['replace me'], str.upper)"
    notebook = new_notebook(cells=[new_code_cell(code)], metadata=KERNEL)
    nbformat.write(notebook, course / "notebooks/typing.ipynb")
    open_notebook(page, "typing.ipynb")
    command(page, "notebook:run-all-cells")
    output = show_cell(page, "Shout")
    box = output.get_by_role("combobox")

    box.click()
    page.keyboard.press("ControlOrMeta+a")
    # Outside a text box, JupyterLab takes a, b, dd, m and x for commands that change the cells.
    page.keyboard.type("add a big bomx")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Backspace")
    assert box.input_value() == "add a big box"

    page.keyboard.press("Enter")
    expect(output).to_contain_text("ADD A BIG BOX")
    assert on_panel(page, "return panel.model.cells.length") == 1
    on_panel(page, "await panel.sessionContext.shutdown(); panel.dispose()")


def test_widgets_work_and_say_when_they_cannot(page, course, widgets, tmp_path):
    (tmp_path / "<b>.png").write_text("not a picture")
    (tmp_path / "huge.jpg").write_bytes(bytes(41_000_000))
    cat = np.array(Image.open(DATA / "photos/chelsea.png").resize((3600, 2400)))
    Image.fromarray(cat).save(tmp_path / "phone.png", compress_level=0)
    assert (tmp_path / "phone.png").stat().st_size > 25_000_000

    expect(show_cell(page, 'setup("01')).to_contain_text("the cells below show STORED OUTPUTS")
    output = show_cell(page, UPLOAD)
    for file, said, pictures in [
        (tmp_path / "<b>.png", "<b>.png is not an image", 0),
        (tmp_path / "phone.png", "Egyptian cat", 1),
        (tmp_path / "huge.jpg", "the limit is 40 MB", 0),
    ]:
        upload(page, file)
        expect(output).to_contain_text(said)
        expect(output.locator("img")).to_have_count(pictures)
    expect(output.get_by_text(re.compile("Waiting for the kernel"))).to_have_count(0)
    expect(output.get_by_text("a button appears here")).to_be_hidden()

    output = show_cell(page, BENCHMARK)
    page.get_by_role("button", name=BENCHMARK).click()
    expect(output).to_contain_text("PyTorch eager FP32")
    expect(output).not_to_contain_text("FAILED")
    page.screenshot(path=tmp_path / "picker.png")

    # Enter sends the text without its outer spaces, and a generator's answer shows as it comes.
    streamed = show_cell(page, "stream)")
    box = streamed.get_by_role("combobox")
    box.fill("<i>Once ")
    box.press("Enter")
    expect(streamed).to_contain_text("[<i>Once] of 7 and")
    (course / "notebooks/the_rest_of_7").touch()
    expect(streamed).to_contain_text("[<i>Once] and the rest")

    # A long text arrives whole and has a short echo. An interrupt leaves the answer so far.
    box.fill("long" * 5000)
    page.get_by_role("button", name="Continue").click()
    expect(streamed).to_contain_text("of 20000 and")
    expect(streamed.locator("b")).to_have_text("long" * 20 + "...")
    command(page, "notebook:interrupt-kernel")
    expect(streamed).to_contain_text("Stopped.")
    assert "of 20000 and" in streamed.inner_text()
    page.screenshot(path=tmp_path / "stopped.png")
    box.fill("a" * 100_001)
    box.press("Enter")
    expect(streamed).to_contain_text("over the limit of 100000 characters")

    busy = {"code": "wait_for('the_end')"}
    on_panel(page, f"panel.sessionContext.session.kernel.requestExecute({busy})")
    output = show_cell(page, UPLOAD)
    upload(page, COFFEE)
    expect(output).to_contain_text("Waiting for the kernel")
    (course / "notebooks/the_end").touch()
    expect(output).to_contain_text("espresso")
    expect(output).not_to_contain_text("Waiting for the kernel")

    on_panel(page, "await panel.sessionContext.restartKernel()")
    output = show_cell(page, UPLOAD)
    expect(output.get_by_text("run the cells down to this one, and a button")).to_be_visible()
    upload(page, COFFEE)
    expect(output).to_contain_text("If it has been restarted")
    page.screenshot(path=tmp_path / "restarted.png")

    on_panel(page, "await panel.context.save(); await panel.sessionContext.shutdown()")
    on_panel(page, "panel.dispose()")
    open_notebook(page, "widgets.ipynb")
    for text in (UPLOAD, BENCHMARK, "stream)"):
        output = show_cell(page, text)
        # JupyterLab's own error is there, so the notebook is trusted and its kernel is a new one.
        expect(output.get_by_text("Error displaying widget")).to_have_count(1)
        expect(output.get_by_text("Error displaying widget")).to_be_hidden()
        expect(output.get_by_text("a button appears here")).to_be_visible()
    page.screenshot(path=tmp_path / "reopened.png")
