"""Recording a notebook's outputs and its results together, on a GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from nbhelpers.course.notebook_file import code_fingerprints, read_notebook, results_path
from nbhelpers.course.staleness import TIMING_METHOD
from nbhelpers.lesson.fingerprints import fingerprint, need_of
from trtkit.errors import BadInput, NbhelpersError
from trtkit.measure.results import Results
from trtkit.paths import atomic_write, cache_folder

WIDGET = "application/vnd.jupyter.widget-view+json"


def record(notebook: Path) -> None:
    """Run a copy under `pytest --nbmake`, at full scale on a GPU. Only a pass replaces anything.

    The run goes on past a cell that fails, so that one use of the GPU shows every fault. Edits
    that are saved during the run are kept, and a cell whose code they changed gets no output.

    Args:
        notebook: The notebook's file, which gets the run's outputs.

    Raises:
        NbhelpersError: If a cell fails. The failed copy is kept in the cache.
        BadInput: If the file is no notebook, or never calls `setup`.
    """
    metadata = read_notebook(notebook).metadata
    with tempfile.TemporaryDirectory() as folder:
        copy = _lenient_copy(notebook, Path(folder))
        saved = Path(folder, "results.json")
        started = time.perf_counter()
        status = _run(copy, record_to=saved)
        executed = read_notebook(copy)
        errors = _errors(executed)
        if errors or status:
            kept = atomic_write(cache_folder("failed", notebook.name), copy.read_bytes())
            start = f"{notebook.name} failed, so its recording was left as it was. See {kept}."
            raise NbhelpersError("\n".join([start, *errors]))
        if not saved.exists():
            raise BadInput(f"{notebook.name} never calls setup(), so it has nothing to record.")
        results = Results.load(saved)
    results.notes["run_seconds"] = round(time.perf_counter() - started)
    executed.metadata = metadata
    strip_run_details(executed, folder)
    store(results, executed, notebook)


def _lenient_copy(notebook: Path, folder: Path) -> Path:
    """Copy a notebook so that it goes on past errors, with the modules that it may import."""
    content = read_notebook(notebook)
    content.metadata.setdefault("execution", {})["allow_errors"] = True
    nbformat.write(content, folder / notebook.name)
    for module in notebook.parent.glob("*.py"):
        shutil.copy(module, folder)
    return folder / notebook.name


def _run(notebook: Path, record_to: Path) -> int:
    settings = {
        "NBHELPERS_SCALE": "full",
        "NBHELPERS_REQUIRE": "gpu",
        "NBHELPERS_RECORD_TO": str(record_to),
    }
    flags = ["-q", "--nbmake", "--nbmake-timeout=1800", "--overwrite"]
    command = [sys.executable, "-m", "pytest", *flags, notebook.name]
    return subprocess.call(command, cwd=notebook.parent, env=os.environ | settings)


def _errors(notebook: NotebookNode) -> list[str]:
    return [
        f"Cell {number}: {output.ename}: {output.evalue}"
        for number, cell in enumerate(notebook.cells, 1)
        for output in cell.get("outputs", [])
        if output.output_type == "error"
    ]


def store(results: Results, executed: NotebookNode, notebook: Path) -> None:
    """Replace a notebook's recording with a run, and put the run's outputs into its cells.

    Args:
        results: The run's rows and notes.
        executed: The notebook as the run left it.
        notebook: Its file, which its author may have saved since the run began.

    Raises:
        BadInput: If the file is no longer a notebook. The run is then kept in the cache.
    """
    results.notes["fingerprints"] = list(code_fingerprints(executed).values())
    results.notes["timing_method"] = TIMING_METHOD
    results.notes["cells"] = skippable_outputs(executed)
    try:
        current = read_notebook(notebook)
    except BadInput as error:
        kept = cache_folder("failed", notebook.name)
        atomic_write(kept, nbformat.writes(executed).encode())
        results.save(kept.with_suffix(".json"))
        raise BadInput(f"{error} Nothing was replaced. The run is in {kept}.") from None
    _copy_outputs(executed, current)
    atomic_write(notebook, f"{nbformat.writes(current)}\n".encode())
    results.save(results_path(notebook))


def _copy_outputs(executed: NotebookNode, current: NotebookNode) -> None:
    """Give each code cell of `current` the outputs that its code gave in `executed`, or none."""
    runs = defaultdict(list)
    for cell in executed.cells:
        if cell.cell_type == "code":
            runs[fingerprint(cell.source)].append(cell)
    for cell in current.cells:
        if cell.cell_type != "code":
            continue
        same_code = runs[fingerprint(cell.source)]
        ran = same_code.pop(0) if same_code else nbformat.v4.new_code_cell()
        cell.outputs = ran.outputs
        cell.execution_count = ran.execution_count
        cell.metadata.pop("execution", None)


def skippable_outputs(notebook: NotebookNode) -> dict[str, list[dict[str, object]]]:
    """Return the outputs of the cells that a laptop may skip, by fingerprint, for it to show."""
    shown = {}
    for cell in notebook.cells:
        if need_of(cell.source) and cell.get("outputs"):
            bundles = [output.get("data") or {"text/plain": output.text} for output in cell.outputs]
            shown[fingerprint(cell.source)] = bundles
    return shown


def strip_run_details(notebook: NotebookNode, folder: str = "<notebooks>") -> None:
    """Drop what belongs to one run: widget state, clocks, paths and standard error.

    Warnings go to the terminal instead, for whoever is recording to read.

    Args:
        notebook: An executed notebook, which is changed in place.
        folder: Where it ran.
    """
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":
            cell.outputs = _clean_outputs(cell.outputs, folder)


def _clean_outputs(outputs: list[NotebookNode], folder: str) -> list[NotebookNode]:
    kept: list[NotebookNode] = []
    for output in outputs:
        output.get("data", {}).pop(WIDGET, None)
        if output.get("name") == "stderr":
            print(output.text, file=sys.stderr)
            continue
        if output.get("name") == "stdout":
            output.text = output.text.replace(str(cache_folder()), "<cache>")
            output.text = output.text.replace(folder, "<notebooks>")
            if kept and kept[-1].get("name") == "stdout":
                kept[-1].text += output.text
                continue
        kept.append(output)
    return kept
