import json

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from nbhelpers import NbhelpersError, Results
from nbhelpers.display.tables import provenance
from nbhelpers.lesson import recording
from nbhelpers.paths import NOTEBOOKS, cache_folder


@pytest.fixture
def write(tmp_path):
    def notebook(code, prose=""):
        path = tmp_path / "notebooks" / "lesson.ipynb"
        path.parent.mkdir(exist_ok=True)
        nbformat.write(new_notebook(cells=[new_markdown_cell(prose), new_code_cell(code)]), path)
        return path

    return notebook


def test_only_a_change_of_code_makes_a_recording_stale(write):
    path = write("x = f(1, 'a')")
    assert recording.why_stale(path) == "never recorded"
    notes = {"code_sha256": recording.code_fingerprint(path)}
    Results(notes=notes).save(recording.results_path(path))
    assert recording.why_stale(write('x = f(\n    1, "a"\n)  # why', "new prose")) is None
    for code in ("x = f(2, 'a')", "x = g(1, 'a')", "# needs: gpu\nx = f(1, 'a')"):
        assert "changed" in recording.why_stale(write(code))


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
    assert not recording.results_path(path).exists()


def test_litter_is_dropped():
    outputs = [
        new_output("stream", name="stdout", text=f"{cache_folder()}/a\n"),
        new_output("stream", name="stderr", text="noise"),
        new_output("stream", name="stdout", text="b\n"),
        new_output("display_data", {recording.WIDGET: {}, "text/plain": "a button"}),
    ]
    notebook = recording.tidy(new_notebook(cells=[new_code_cell(outputs=outputs)]), {})
    text, widget = notebook.cells[0].outputs
    assert (text.text, widget.data) == ("<cache>/a\nb\n", {"text/plain": "a button"})


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_committed_outputs_are_clean(path):
    for cell in nbformat.read(path, 4).cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("image/png", None)
            text = json.dumps(output)
            for litter in ('"stderr"', '"traceback"', "Skipped: ", "site-packages", "it/s]"):
                assert litter not in text


def test_a_change_to_a_helper_that_was_used_makes_it_stale(write):
    path = write("x = 1")
    results = Results(notes={"code_sha256": recording.code_fingerprint(path)})
    recording.save(results, recording.results_path(path))
    assert recording.why_stale(path) is None
    results.notes["helpers"]["measuring/results.py"] = "as it once was"
    results.save(recording.results_path(path))
    assert recording.why_stale(path).endswith(": measuring/results.py")


def test_a_table_that_is_being_recorded_says_that_it_is_stored(monkeypatch, tmp_path):
    assert provenance(Results()).startswith("Measured on")
    monkeypatch.setenv("NBHELPERS_RECORD_TO", str(tmp_path / "results.json"))
    assert provenance(Results()).startswith("STORED OUTPUT, recorded on")
