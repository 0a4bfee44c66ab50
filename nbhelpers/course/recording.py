"""Recording a notebook's outputs and results together, and finding recordings that are stale."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import nbformat

from nbhelpers.lesson.fingerprints import NEEDS_MARKER, fingerprint
from nbhelpers.lesson.skip_cells import recorded_runs
from trtkit.errors import BadInput, NbhelpersError
from trtkit.measure.results import Results
from trtkit.paths import atomic_write, cache_folder, existing_file

WIDGET = "application/vnd.jupyter.widget-view+json"
# Raise this by hand when a change to the way of timing makes recorded times unlike new ones.
TIMING_METHOD = 1


def results_path(notebook: Path) -> Path:
    return notebook.resolve().parent.parent / "data" / "recorded" / f"{notebook.stem}.json"


def code_cells(notebook: Any) -> dict[int, str]:
    """Return each code cell's fingerprint, by the cell's number. Prose cells are counted too."""
    cells = enumerate(notebook.cells, 1)
    return {number: fingerprint(cell.source) for number, cell in cells if cell.cell_type == "code"}


def why_stale(notebook: Path) -> str | None:
    """Say how a notebook differs from its recording, or return None if it does not."""
    cells = code_cells(_read(notebook))
    if not results_path(notebook).exists():
        return "never recorded"
    results = Results.load(results_path(notebook))
    if "fingerprints" not in results.notes:
        return f"its recording of {results.date} does not say which cells it was made from"
    if results.notes.get("timing_method") != TIMING_METHOD:
        return f"the way of timing has changed since {results.date}"
    changes = _changes(results.notes["fingerprints"], cells)
    return f"since {results.date}, {'; '.join(changes)}" if changes else None


def _changes(recorded: list[str], cells: dict[int, str]) -> list[str]:
    numbers, changed, changes = list(cells), [], []
    matcher = SequenceMatcher(None, recorded, list(cells.values()), autojunk=False)
    for action, _, _, start, end in matcher.get_opcodes():
        if action == "delete":
            place = f"after cell {numbers[start - 1]}" if start else "at the start"
            changes.append(f"code has gone {place}")
        elif action != "equal":
            changed += numbers[start:end]
    if len(changed) == 1:
        changes.insert(0, f"cell {changed[0]} has changed")
    elif changed:
        changes.insert(0, f"cells {', '.join(map(str, changed))} have changed")
    return changes


def record(notebook: Path) -> None:
    """Run a copy under `pytest --nbmake`, at full scale on a GPU. Only a pass replaces anything.

    The run goes on past a cell that fails, so that one use of the GPU shows every fault. Edits
    that are saved during the run are kept, and a cell whose code they changed gets no output.
    """
    source, lenient = _read(notebook), _read(notebook)
    lenient.metadata.setdefault("execution", {})["allow_errors"] = True
    with tempfile.TemporaryDirectory() as folder:
        copy, saved = Path(folder, notebook.name), Path(folder, "results.json")
        nbformat.write(lenient, copy)
        for module in notebook.parent.glob("*.py"):  # which the notebook may import
            shutil.copy(module, folder)
        settings = {"SCALE": "full", "REQUIRE": "gpu", "RECORD_TO": str(saved)}
        environment = os.environ | {f"NBHELPERS_{key}": value for key, value in settings.items()}
        command = ["pytest", "-q", "--nbmake", "--nbmake-timeout=1800", "--overwrite", copy.name]
        started = time.perf_counter()
        status = subprocess.call([sys.executable, "-m", *command], cwd=folder, env=environment)
        if (errors := _errors(_read(copy))) or status:
            kept = cache_folder("failed", notebook.name)
            atomic_write(kept, copy.read_bytes())
            start = f"{notebook.name} failed, so its recording was left as it was. See {kept}."
            raise NbhelpersError("\n".join([start, *errors]))
        if not saved.exists():
            raise BadInput(f"{notebook.name} never calls setup(), so it has nothing to record.")
        results = Results.load(saved)
        results.notes["run_seconds"] = round(time.perf_counter() - started)
        executed = strip_run_details(_read(copy), source.metadata, folder)
    store(results, executed, notebook)


def store(results: Results, executed: Any, notebook: Path) -> None:
    """Replace a notebook's recording with a run, and put the run's outputs into its cells."""
    results.notes["fingerprints"] = list(code_cells(executed).values())
    results.notes["timing_method"] = TIMING_METHOD
    results.notes["cells"] = gated_outputs(executed)
    if results_path(notebook).exists():
        # Readers keep copies of released notebooks, whose cells must still find their outputs.
        earlier = []
        for run in recorded_runs(Results.load(results_path(notebook))):
            replaced = run["cells"].keys() & results.notes["fingerprints"]
            if kept := {key: shown for key, shown in run["cells"].items() if key not in replaced}:
                earlier.append(run | {"cells": kept})
        results.notes["earlier_cells"] = earlier
    try:
        current = _read(notebook)  # its author may have saved it since the run began
    except BadInput as error:
        kept_run = cache_folder("failed", notebook.name)
        atomic_write(kept_run, nbformat.writes(executed).encode())
        results.save(kept_run.with_suffix(".json"))
        raise BadInput(f"{error} Nothing was replaced. The run is in {kept_run}.") from None
    _copy_outputs(executed, current)
    atomic_write(notebook, f"{nbformat.writes(current)}\n".encode())
    results.save(results_path(notebook))


def _copy_outputs(executed: nbformat.NotebookNode, current: nbformat.NotebookNode) -> None:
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


def gated_outputs(notebook: Any) -> dict[str, list[Any]]:
    """Return the outputs of the cells that a laptop may skip, for it to show instead."""
    return {
        fingerprint(cell.source): [o.get("data") or {"text/plain": o.text} for o in outputs]
        for cell in notebook.cells
        if NEEDS_MARKER.match(cell.source) and (outputs := cell.get("outputs"))
    }


def _errors(notebook: Any) -> list[str]:
    return [
        f"Cell {number}: {output.ename}: {output.evalue}"
        for number, cell in enumerate(notebook.cells, 1)
        for output in cell.get("outputs", [])
        if output.output_type == "error"
    ]


def strip_run_details(notebook: Any, metadata: Any, folder: str = "<notebooks>") -> Any:
    """Drop what belongs to one run: widget state, clocks, cache paths and standard error.

    Warnings go to the terminal instead, for whoever is recording to read.
    """
    notebook.metadata = metadata
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        kept: list[Any] = []
        for output in cell.get("outputs", []):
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
        if cell.cell_type == "code":
            cell.outputs = kept
    return notebook


def _read(path: Path) -> Any:
    found = existing_file(path, "notebook")
    try:
        return nbformat.read(found, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise BadInput(f"{path} is not a notebook: {error}") from None
