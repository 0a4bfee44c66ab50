"""Recording a notebook's outputs and results together, and finding recordings that are stale."""

import ast
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import nbformat

from nbhelpers.errors import BadInput, NbhelpersError
from nbhelpers.measuring.results import Results
from nbhelpers.paths import PACKAGE, cache_folder, existing_file, write_whole

WIDGET = "application/vnd.jupyter.widget-view+json"


def results_path(notebook: Path) -> Path:
    return notebook.resolve().parent.parent / "data" / "recorded" / f"{notebook.stem}.json"


def code_fingerprint(notebook: Path) -> str:
    """Hash the code cells. Prose, comments and layout do not count, but a cell's gate does."""
    cells = [cell.source for cell in _read(notebook).cells if cell.cell_type == "code"]
    return hashlib.sha256("".join(map(cell_fingerprint, cells)).encode()).hexdigest()


def cell_fingerprint(source: str) -> str:
    marker = source.partition("\n")[0] * source.startswith("# needs:")
    try:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None  # a docstring
        # Not ast.dump or ast.unparse, whose text differs between Python versions.
        source = repr([_essence(node) for node in ast.walk(tree)])
    except SyntaxError:  # IPython's own syntax
        pass
    return hashlib.sha256(f"{marker}{source}".encode()).hexdigest()[:16]


@cache
def _helper_fingerprint(name: str) -> str | None:
    path = PACKAGE / name
    return cell_fingerprint(path.read_text(encoding="utf-8")) if path.exists() else None


def save(results: Results, path: str) -> None:
    """Write a running notebook's results, with a hash of each helper that it has loaded."""
    loaded = [module for name, module in list(sys.modules.items()) if name.startswith("nbhelpers.")]
    names = sorted(Path(str(m.__file__)).resolve().relative_to(PACKAGE).as_posix() for m in loaded)
    results.notes["helpers"] = {name: _helper_fingerprint(name) for name in names}
    results.save(path)


def _essence(node: ast.AST) -> list[Any]:
    fields = [value for _, value in ast.iter_fields(node) if value is not None and value != []]
    plain = [len(v) if isinstance(v, list) else v for v in fields if not isinstance(v, ast.AST)]
    return [type(node).__name__, *plain]


def why_stale(notebook: Path) -> str | None:
    if not results_path(notebook).exists():
        return "never recorded"
    results = Results.load(results_path(notebook))
    if results.notes.get("code_sha256") != code_fingerprint(notebook):
        return f"its code has changed since {results.date}"
    helpers = results.notes.get("helpers", {})
    if changed := [name for name, was in helpers.items() if _helper_fingerprint(name) != was]:
        return f"helpers that it uses have changed since {results.date}: {', '.join(changed)}"
    return None


def record(notebook: Path) -> None:
    """Run a copy under `pytest --nbmake`, at full scale on a GPU. Only a pass replaces anything.

    The run goes on past a cell that fails, so that one use of the GPU shows every fault.
    """
    source, lenient = _read(notebook), _read(notebook)
    lenient.metadata.setdefault("execution", {})["allow_errors"] = True
    with tempfile.TemporaryDirectory() as folder:
        copy, saved = Path(folder, notebook.name), Path(folder, "results.json")
        nbformat.write(lenient, copy)
        settings = {"SCALE": "full", "REQUIRE": "gpu", "RECORD_TO": str(saved)}
        environment = os.environ | {f"NBHELPERS_{key}": value for key, value in settings.items()}
        command = ["pytest", "-q", "--nbmake", "--nbmake-timeout=1800", "--overwrite", copy.name]
        started = time.perf_counter()
        status = subprocess.call([sys.executable, "-m", *command], cwd=folder, env=environment)
        if (errors := _errors(_read(copy))) or status:
            kept = cache_folder("failed", notebook.name)
            write_whole(kept, copy.read_bytes())
            start = f"{notebook.name} failed, so its recording was left as it was. See {kept}."
            raise NbhelpersError("\n".join([start, *errors]))
        if not saved.exists():
            raise BadInput(f"{notebook.name} never calls setup(), so it has nothing to record.")
        results = Results.load(saved)
        results.notes["code_sha256"] = code_fingerprint(copy)
        results.notes["run_seconds"] = round(time.perf_counter() - started)
        tidied = tidy(_read(copy), source.metadata, folder)
        results.notes["cells"], executed = gated_outputs(tidied), nbformat.writes(tidied)
    results.save(results_path(notebook))
    write_whole(notebook, f"{executed}\n".encode())


def gated_outputs(notebook: Any) -> dict[str, list[Any]]:
    """Return the outputs of the cells that a laptop may skip, for it to show instead."""
    return {
        cell_fingerprint(cell.source): [o.get("data") or {"text/plain": o.text} for o in outputs]
        for cell in notebook.cells
        if cell.source.startswith("# needs:") and (outputs := cell.get("outputs"))
    }


def _errors(notebook: Any) -> list[str]:
    return [
        f"Cell {number}: {output.ename}: {output.evalue}"
        for number, cell in enumerate(notebook.cells, 1)
        for output in cell.get("outputs", [])
        if output.output_type == "error"
    ]


def tidy(notebook: Any, metadata: Any, folder: str = "<notebooks>") -> Any:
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
            elif output.get("name") == "stdout":
                output.text = output.text.replace(str(cache_folder()), "<cache>")
                output.text = output.text.replace(folder, "<notebooks>")
                if kept and kept[-1].get("name") == "stdout":
                    kept[-1].text += output.text
                else:
                    kept.append(output)
            else:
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
