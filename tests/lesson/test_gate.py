import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from nbhelpers import NbhelpersError, setup
from nbhelpers.lesson import gate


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
    assert [cell[0].data["text/plain"] for cell in (ready, plain)] == ["True", "42"]
    assert skipped[0].text.startswith("Skipped: this cell needs a GPU")
    assert "not 'gpus'" in typo[0].evalue
    assert all("NBHELPERS_REQUIRE=gpu, but" in cell[0].evalue for cell in (required, at_setup))
    assert (tmp_path / "skips").read_text() == "gpu\n"


@pytest.mark.builder
def test_a_cell_that_can_run_is_untouched():
    lines = ["# needs: builder\n", "x = 1\n"]
    assert gate.gate(lines) == lines


def test_the_first_cell_says_that_the_outputs_below_it_are_stored():
    assert "the cells below show STORED OUTPUTS" in repr(setup())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is checked")
def test_the_first_cell_names_a_missing_compiler_and_its_cure(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "(no-such-compiler). Fix: sudo apt install build-essential" in repr(setup())


@pytest.mark.parametrize("name", ["NBHELPERS_SCALE", "NBHELPERS_REQUIRE"])
def test_a_misspelt_setting_is_an_error(monkeypatch, name):
    monkeypatch.setenv(name, "fast")
    with pytest.raises(NbhelpersError, match=f"{name} is 'fast'"):
        setup()
