import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from nbhelpers import NbhelpersError, Results, setup
from nbhelpers.lesson import skip_cells, start
from nbhelpers.lesson.fingerprints import fingerprint


def test_in_a_kernel_with_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("NBHELPERS_SKIP_LOG", str(tmp_path / "skips"))
    monkeypatch.delenv("NBHELPERS_REQUIRE", raising=False)
    sources = [
        "import os, nbhelpers; nbhelpers.setup(); nbhelpers.setup().results.recorded",
        "# needs: gpu\n1 / 0",
        "6 * 7",
        "# needs: gpus\n1",
        "os.environ['NBHELPERS_REQUIRE'] = 'gpu'",
        "# needs: gpu\n1",
        "nbhelpers.setup()",
    ]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    NotebookClient(notebook, allow_errors=True).execute()
    nbformat.validate(notebook)
    ready, skipped, plain, typo, _, required, at_setup = (c.outputs[-1:] for c in notebook.cells)
    assert ready[0].data["text/plain"] == "True"
    assert plain[0].data["text/plain"] == "42"
    assert skipped[0].text.startswith("Skipped: this cell needs a GPU")
    assert "not 'gpus'" in typo[0].evalue
    assert "NBHELPERS_REQUIRE=gpu, but" in required[0].evalue
    assert "NBHELPERS_REQUIRE=gpu, but" in at_setup[0].evalue
    assert (tmp_path / "skips").read_text() == "gpu\n"


@pytest.mark.builder
def test_a_cell_that_can_run_is_untouched():
    lines = ["# needs: builder\n", "x = 1\n"]
    assert skip_cells.replace_if_unmet(lines) == lines


def test_the_first_cell_says_that_the_outputs_below_it_are_stored():
    assert "the cells below show STORED OUTPUTS" in repr(setup())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is checked")
def test_the_first_cell_names_a_missing_compiler_and_its_fix(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "(no-such-compiler). Fix: sudo apt install build-essential" in repr(setup())


@pytest.mark.parametrize("name", ["NBHELPERS_SCALE", "NBHELPERS_REQUIRE"])
def test_a_misspelt_setting_is_an_error(monkeypatch, name):
    monkeypatch.setenv(name, "fast")
    with pytest.raises(NbhelpersError, match=f"{name} is 'fast'"):
        setup()


def test_a_kernel_that_is_recording_notes_the_rows_after_each_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("NBHELPERS_RECORD_TO", str(tmp_path / "results.json"))
    monkeypatch.setenv("NBHELPERS_SCALE", "quick")
    sources = [
        "import nbhelpers.lesson.start as start; start.why_missing = lambda need: None",
        "from nbhelpers import failed_row; start.setup(); results = start.setup().results",
        "results.add(failed_row('a', 'eager', 'no reason', batch=1))",
        "len(results.rows)",
    ]
    NotebookClient(new_notebook(cells=[new_code_cell(source) for source in sources])).execute()
    assert Results.load(tmp_path / "results.json").notes["history"] == [
        {"cell": fingerprint(sources[1])},
        {"cell": fingerprint(sources[2]), "rows": [0]},
        {"cell": fingerprint(sources[3])},
    ]


@pytest.mark.parametrize(("free_gb", "scale"), [(24, "small"), (48, "small"), (80, "full")])
def test_only_a_gpu_like_the_recorded_one_gets_the_full_scale(monkeypatch, free_gb, scale):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free_gb * 2**30, free_gb * 2**30))
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda: 0)
    assert start._default_scale(gpu=True) == scale
