"""With no GPU, a cell sees the rows that it saw when it was recorded.

The root conftest.py holds the course's own notebooks to that, as nbmake runs them.
"""

from types import SimpleNamespace

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from nbmake.nb_run import NotebookRun

from nbhelpers import Results, failed_row
from nbhelpers.display import provenance
from nbhelpers.lesson.history import Recorder, Replay
from trtkit.paths import DATA, NOTEBOOKS
from trtkit.runtime.capabilities import why_missing

FIRST = "01_resnet50_torch_tensorrt"


def cell_event(code):
    return SimpleNamespace(raw_cell=code)


@pytest.fixture
def replay(tmp_path):
    """Record cells that add a row, change it and add another. Return their replay."""
    results = Results()
    recorder = Recorder(results, tmp_path / "results.json")

    def add(label, reason):
        results.add(failed_row(label, "eager", reason, batch=1))

    for code, action in [
        ("start()", None),
        ("add_a()", lambda: add("a", "as first measured")),
        ("show()", None),
        ("change_a()", lambda: results.rows[0].update(reason="as measured again")),
        ("add_b()", lambda: add("b", "the last")),
        ("show()", None),
    ]:
        if action:
            action()
        recorder.after_cell(SimpleNamespace(info=cell_event(code)))
    return Replay(Results.load(tmp_path / "results.json"))


def reasons_after(replay, *cells):
    for code in cells:
        replay.before_cell(cell_event(code))
    return [row["reason"] for row in replay.results.rows]


def test_a_cell_sees_no_later_row_and_no_later_value(replay):
    assert reasons_after(replay, "start()", "add_a()", "show()") == ["as first measured"]


def test_of_two_cells_with_the_same_code_each_sees_its_own_rows(replay):
    assert reasons_after(replay, "show()", "show()") == ["as first measured"]
    assert reasons_after(replay, "change_a()", "show()") == ["as measured again", "the last"]


def test_going_back_to_a_cell_takes_the_later_rows_away(replay):
    assert reasons_after(replay, "add_b()", "add_a()  # once more") == ["as first measured"]


def test_a_readers_own_cell_sees_every_row(replay):
    assert reasons_after(replay, "start()", "mine()") == ["as measured again", "the last"]


def test_a_readers_own_cells_keep_what_they_do_to_the_rows(replay):
    reasons_after(replay, "start()", "results.rows.pop()")
    replay.results.rows.pop()
    assert reasons_after(replay, "mine()") == ["as measured again"]


def test_a_recording_with_no_history_gives_every_cell_all_its_rows(replay):
    del replay.results.notes["history"]
    assert reasons_after(Replay(replay.results), "start()") == ["as measured again", "the last"]


def test_a_chart_before_the_first_row_still_says_where_it_was_recorded(replay):
    assert reasons_after(replay, "start()") == []
    assert provenance(replay.results).startswith("RECORDED on")


def test_the_first_table_of_notebook_01_lacks_the_last_steps_rows():
    replay = Replay(Results.load(DATA / "recorded" / f"{FIRST}.json"))
    labels = {row["label"] for row in replay.results.rows}
    replay.before_cell(cell_event("table(results)"))
    hidden = labels - {row["label"] for row in replay.results.rows}
    assert hidden == {"torch.compile FP16, rewritten", "Torch-TensorRT FP16, rewritten"}


@pytest.mark.skipif(why_missing("gpu") is None, reason="with a GPU, the tables are live")
def test_a_notebook_whose_table_differs_from_its_stored_one_fails(tmp_path):
    cells = nbformat.read(NOTEBOOKS / f"{FIRST}.ipynb", 4).cells
    (first_table,) = (cell for cell in cells if cell.source == "table(results)")
    start = (
        "from nbhelpers import setup\n"
        "from nbhelpers.display import table\n"
        f"results = setup({FIRST!r}).results"
    )
    all_rows = new_code_cell("table(results, model='ResNet-50')", outputs=first_table.outputs)
    notebook = new_notebook(cells=[new_code_cell(start), first_table, all_rows])
    nbformat.write(notebook, tmp_path / "tables.ipynb")
    error = NotebookRun(tmp_path / "tables.ipynb", default_timeout=600).execute().error
    assert error.summary == "Cell 3 does not show the rows that it showed when recorded."
