import json
import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from nbhelpers import NbhelpersError, Results
from nbhelpers.course import recording, staleness
from nbhelpers.course.notebook_file import results_path
from nbhelpers.course.staleness import why_stale
from nbhelpers.lesson import skip_cells
from nbhelpers.lesson.fingerprints import fingerprint
from trtkit.measure.tables import provenance
from trtkit.paths import NOTEBOOKS, cache_folder

CELLS = ["x = f(1, 'a')", "# needs: gpu\nprint(x)", "y = 2"]


def notebook_of(*codes, prose=""):
    return new_notebook(cells=[new_markdown_cell(prose), *map(new_code_cell, codes)])


@pytest.fixture
def write(tmp_path):
    def notebook(*codes, prose=""):
        path = tmp_path / "notebooks" / "lesson.ipynb"
        path.parent.mkdir(exist_ok=True)
        nbformat.write(notebook_of(*codes, prose=prose), path)
        return path

    return notebook


def test_stale_names_the_cells_whose_code_has_changed(write):
    path = write(*CELLS)
    assert why_stale(path) == "never recorded"
    recording.store(Results(date="May"), notebook_of(*CELLS), path)
    first, second, third = CELLS
    assert why_stale(write('x = f(\n 1, "a"\n)  # why', second, third, prose="A")) is None
    for cells, reason in [
        (["x = f(2, 'a')", second, third], "cell 2 has changed"),
        (["x = g(1, 'a')", "print(x)", third], "cells 2, 3 have changed"),
        ([first, "z = 1", second, third], "cell 3 has changed"),
        ([first, third], "code has gone after cell 2"),
        ([second, third], "code has gone at the start"),
    ]:
        assert why_stale(write(*cells)) == f"since May, {reason}"


def test_a_new_way_of_timing_makes_a_recording_stale(write, monkeypatch):
    path = write(*CELLS)
    recording.store(Results(date="May"), notebook_of(*CELLS), path)
    monkeypatch.setattr(staleness, "TIMING_METHOD", staleness.TIMING_METHOD + 1)
    assert why_stale(path) == "the way of timing has changed since May"


def test_different_cells_have_different_fingerprints():
    cells = "x[1:] x[:1] x[::1] x[1] 1 2 1.0 True None 'a' 'b' b'a' f'{a}' f'{a!r}' f'a' x x; "
    cells += "f(a,b) f(a)(b) f(*a) f(**a) f(a=b) [[a],b] [a,[b]] {a:b,**c} {**b,a:c} a-b b-a %time"
    cells = [*cells.split(), "def f(a, *, b=1, c): ...", "def f(a, *, b, c=1): ..."]
    cells += ["if a:\n b\nc", "if a:\n b\n c", "# needs: gpu\nx", "\n#needs: builder\nx"]
    assert len(set(map(fingerprint, cells))) == len(cells)


def test_comments_docstrings_and_layout_leave_a_fingerprint_alone():
    assert fingerprint("def f():\n  'Why.'\n  return (1)  # so;") == fingerprint(
        "def f(): return 1"
    )


@pytest.mark.parametrize(
    ("code", "months"), [("new()  # why", ["June"]), ("old()", []), ("other()", [])]
)
def test_a_skipped_cell_shows_only_what_its_own_code_gave_in_the_last_run(
    write, monkeypatch, tmp_path, capsys, code, months
):
    path = write()
    for month, recorded_code in [("May", "old()"), ("June", "new()")]:
        notebook = notebook_of(f"# needs: gpu\n{recorded_code}")
        notebook.cells[1].outputs = [new_output("stream", name="stdout", text=f"of {month}")]
        recording.store(Results(date=month, machine={"gpu": "A GPU"}), notebook, path)
    monkeypatch.setattr(skip_cells, "recorded", Results.load(results_path(path)))
    monkeypatch.setattr(skip_cells, "why_missing", lambda need: "no driver")
    monkeypatch.setenv("NBHELPERS_SKIP_LOG", str(tmp_path / "skips"))
    monkeypatch.delenv("NBHELPERS_REQUIRE", raising=False)
    exec(*skip_cells.replace_if_unmet(["# needs: gpu\n", code]))
    said = capsys.readouterr().out
    assert re.findall(r"RECORDED output, from A GPU on (\w+)", said) == months
    assert re.findall(r"'of (\w+)'", said) == months


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("[0-9]*.ipynb")), ids=lambda path: path.stem)
def test_a_cell_that_has_not_changed_keeps_its_stored_output(path):
    notebook = nbformat.read(path, 4)
    stored = results_path(path)
    gated = [fingerprint(c.source) for c in notebook.cells if c.source.startswith("# needs:")]
    assert len(set(gated)) == len(gated)  # twins would show one another's output
    notes = Results.load(stored).notes if stored.exists() else {}
    if "fingerprints" in notes:
        unchanged = {key: shown for key, shown in notes["cells"].items() if key in gated}
        shown = recording.skippable_outputs(notebook)
        assert {key: shown[key] for key in notes["fingerprints"] if key in shown} == unchanged


def test_a_failed_run_names_every_fault_and_replaces_nothing(write):
    path = write("")
    cells = [new_code_cell(code) for code in ("print(1 / 0)", "pass", "assert False, 'wrong'")]
    nbformat.write(new_notebook(cells=cells), path)
    before = path.read_bytes()
    faults = r"(?s)left as it was.*Cell 1: ZeroDivisionError.*Cell 3: AssertionError: wrong"
    with pytest.raises(NbhelpersError, match=faults):
        recording.record(path)
    assert "Traceback" in cache_folder("failed", path.name).read_text()
    assert path.read_bytes() == before
    assert not results_path(path).exists()


def run_of(*codes):
    """Return a notebook as a run leaves it, in which each cell has printed its own code."""
    notebook = notebook_of(*codes)
    for cell in notebook.cells[1:]:
        cell.outputs = [new_output("stream", name="stdout", text=cell.source)]
    return notebook


def test_edits_that_were_saved_during_a_run_are_kept(write):
    edited = ["new()", "a()  # with a new comment", "b(2)", "c()"]
    path = write(*edited, prose="New words")
    recording.store(Results(date="May"), run_of("a()", "b(1)", "c()"), path)
    prose, *cells = nbformat.read(path, 4).cells
    assert prose.source == "New words"
    assert [cell.source for cell in cells] == edited
    assert [[output.text for output in cell.outputs] for cell in cells] == [
        [],
        ["a()"],
        [],
        ["c()"],
    ]
    assert why_stale(path) == "since May, cells 2, 4 have changed"


def test_a_notebook_that_was_damaged_during_a_run_is_left_and_the_run_is_kept(write):
    path = write()
    path.write_text("<<<<<<< half merged")
    with pytest.raises(NbhelpersError, match=r"is not a notebook.*Nothing was replaced"):
        recording.store(Results(date="May"), run_of("a()"), path)
    assert path.read_text() == "<<<<<<< half merged"
    assert nbformat.read(cache_folder("failed", path.name), 4).cells[1].outputs[0].text == "a()"
    assert Results.load(cache_folder("failed", "lesson.json")).date == "May"


def test_litter_is_dropped():
    outputs = [
        new_output("stream", name="stdout", text=f"{cache_folder()}/a\n"),
        new_output("stream", name="stderr", text="noise"),
        new_output("stream", name="stdout", text="b\n"),
        new_output("display_data", {recording.WIDGET: {}, "text/plain": "a button"}),
    ]
    notebook = new_notebook(cells=[new_code_cell(outputs=outputs)])
    recording.strip_run_details(notebook)
    text, widget = notebook.cells[0].outputs
    assert text.text == "<cache>/a\nb\n"
    assert widget.data == {"text/plain": "a button"}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_committed_outputs_are_clean(path):
    for cell in nbformat.read(path, 4).cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("image/png", None)
            text = json.dumps(output)
            for litter in ('"stderr"', '"traceback"', "Skipped: ", "site-packages", "it/s]"):
                assert litter not in text


def test_a_table_that_is_being_recorded_says_that_it_is_stored(monkeypatch, tmp_path):
    assert provenance(Results()).startswith("Measured on")
    monkeypatch.setenv("NBHELPERS_RECORD_TO", str(tmp_path / "results.json"))
    assert provenance(Results()).startswith("RECORDED on")
