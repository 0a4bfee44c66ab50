"""For tests and notebooks alike: their order, the marks, and the count of skipped cells.

With no GPU, each notebook that nbmake runs is also held to its recording: every table must show
the rows that it showed in the recorded run. That reads a run which is made anyway.
"""

import os
import re
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbmake.nb_result import NotebookError
from nbmake.nb_run import NotebookRun

from nbhelpers.course.notebook_file import results_path
from nbhelpers.lesson.fingerprints import fingerprint
from nbhelpers.lesson.skip_cells import NEEDS, may_skip
from trtkit.measure.results import Results
from trtkit.runtime.capabilities import why_missing


def pytest_configure(config):
    hold_tables_to_recordings(config)
    if "NBHELPERS_SKIP_LOG" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["NBHELPERS_SKIP_LOG"] = str(Path(folder.name, "skipped"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Two workers each take half of the list. Start both on notebooks, so that they end together.

    Otherwise one gets them all, and is still in a long one when the other has nothing left to do.
    """
    if getattr(config, "workerinput", {}).get("workercount") == 2:
        notebooks = [item for item in items if item.path.suffix == ".ipynb"]
        tests = [item for item in items if item.path.suffix != ".ipynb"]
        even = notebooks[::2]
        odd = notebooks[1::2]
        middle = max(len(items) // 2 - len(even), 0)
        items[:] = [*even, *tests[:middle], *odd, *tests[middle:]]


def pytest_runtest_setup(item):
    for need in NEEDS:
        if not item.get_closest_marker(need) or why_missing(need) is None:
            continue
        message = f"needs {NEEDS[need]}: {why_missing(need)}"
        if may_skip(need):
            pytest.skip(message)
        pytest.fail(message)


def pytest_terminal_summary(terminalreporter):
    log = Path(os.environ["NBHELPERS_SKIP_LOG"])
    skipped = log.read_text().split() if log.exists() else []
    terminalreporter.write_line(
        f"Notebook cells skipped: {skipped.count('gpu')} that need a GPU, "
        f"{skipped.count('builder')} that need TensorRT's builder"
    )


def hold_tables_to_recordings(config):
    execute = NotebookRun.execute

    def execute_and_compare(run):
        stored = nbformat.read(run.filename, 4)
        result = execute(run)
        if result.error is None and why_missing("gpu"):
            result.error = first_difference(run.filename, stored, result.nb)
        return result

    patch = pytest.MonkeyPatch()
    patch.setattr(NotebookRun, "execute", execute_and_compare)
    config.add_cleanup(patch.undo)


def first_difference(path, stored, executed):
    """Return an error for the first cell whose recorded rows differ from its stored ones."""
    for index, (then, now) in enumerate(zip(stored.cells, executed.cells, strict=True)):
        if not then.get("outputs") or not re.search(r"\bresults\b", then.source):
            continue
        times_this_cpu = "Measured on" in str(now.outputs)
        if times_this_cpu or is_newer_than_its_recording(path, then):
            continue
        for shown_by in (tables_of, chart_sizes_of):
            expected = shown_by(then)
            actual = shown_by(now)
            # A cell may show this machine's own chart first, and then the recorded one.
            if expected and actual[-len(expected) :] != expected:
                summary = f"Cell {index + 1} does not show the rows that it showed when recorded."
                trace = f"{summary}\n{then.source}\nRecorded: {expected}\nShown: {actual}"
                return NotebookError(summary=summary, trace=trace, failing_cell_index=index)
    return None


def is_newer_than_its_recording(path, cell):
    """Say whether a cell's code has changed, which `nbhelpers stale` reports."""
    if not results_path(path).exists():
        return False
    return fingerprint(cell.source) not in Results.load(results_path(path)).notes["fingerprints"]


def tables_of(cell):
    """Return the values of each table that is not of this machine's own measurements."""
    pages = [output.get("data", {}).get("text/html", "") for output in cell.outputs]
    recorded = [page for page in pages if re.search("RECORDED on|Nothing has been recorded", page)]
    return [re.findall(r"<td[^>]*>(.*?)</td>", page, re.DOTALL) for page in recorded]


def chart_sizes_of(cell):
    """Return each chart's size and number of panels. A ladder's height follows from its rows."""
    texts = [output.get("data", {}).get("text/plain", "") for output in cell.outputs]
    return [text for text in texts if text.startswith("<Figure size")]
