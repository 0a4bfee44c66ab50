"""Hold each notebook's tables and charts, with no GPU, to those of its recording.

This checks the outputs of the run that `pytest --nbmake` makes anyway, so it costs no time. It
applies to every notebook of a session that collects this folder, as `make test` does.
"""

import re

import nbformat
import pytest
from nbmake.nb_result import NotebookError
from nbmake.nb_run import NotebookRun

from trtkit.runtime.capabilities import why_missing


def tables_of(cell):
    """Return the values of each table that is not of this machine's own measurements."""
    pages = [output.get("data", {}).get("text/html", "") for output in cell.outputs]
    recorded = [page for page in pages if re.search("RECORDED on|Nothing has been recorded", page)]
    return [re.findall(r"<td[^>]*>(.*?)</td>", page, re.DOTALL) for page in recorded]


def chart_sizes_of(cell):
    """Return each chart's size and number of panels. A ladder's height follows from its rows."""
    texts = [output.get("data", {}).get("text/plain", "") for output in cell.outputs]
    return [text for text in texts if text.startswith("<Figure size")]


def first_difference(stored, executed):
    """Return an error for the first cell whose recorded rows differ from its stored ones."""
    for index, (then, now) in enumerate(zip(stored.cells, executed.cells, strict=True)):
        # A cell that has changed since the recording has no stored output.
        if not then.get("outputs") or not re.search(r"\bresults\b", then.source):
            continue
        if "Measured on" in str(now.outputs):  # it times this CPU, and says so
            continue
        for shown_by in (tables_of, chart_sizes_of):
            expected = shown_by(then)
            actual = shown_by(now)
            if expected and actual != expected:
                summary = f"Cell {index + 1} does not show the rows that it showed when recorded."
                trace = f"{summary}\n{then.source}\nRecorded: {expected}\nShown: {actual}"
                return NotebookError(summary=summary, trace=trace, failing_cell_index=index)
    return None


def pytest_configure(config):
    execute = NotebookRun.execute

    def execute_and_compare(run):
        stored = nbformat.read(run.filename, 4)
        result = execute(run)
        if result.error is None and why_missing("gpu"):
            result.error = first_difference(stored, result.nb)
        return result

    patch = pytest.MonkeyPatch()
    patch.setattr(NotebookRun, "execute", execute_and_compare)
    config.add_cleanup(patch.undo)
