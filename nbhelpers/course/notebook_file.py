"""Reading a notebook's file, and finding its recording."""

from pathlib import Path

import nbformat
from nbformat import NotebookNode

from nbhelpers.lesson.fingerprints import fingerprint
from trtkit.errors import BadInput
from trtkit.paths import existing_file


def read_notebook(path: Path) -> NotebookNode:
    """Read a notebook.

    Raises:
        BadInput: If the file is missing, or is no notebook.
    """
    found = existing_file(path, "notebook")
    try:
        return nbformat.read(found, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise BadInput(f"{path} is not a notebook: {error}") from None


def results_path(notebook: Path) -> Path:
    """Return the file that holds a notebook's recorded results."""
    return notebook.resolve().parent.parent / "data" / "recorded" / f"{notebook.stem}.json"


def code_fingerprints(notebook: NotebookNode) -> dict[int, str]:
    """Return each code cell's fingerprint, by the cell's number. Prose cells are counted too."""
    return {
        number: fingerprint(cell.source)
        for number, cell in enumerate(notebook.cells, 1)
        if cell.cell_type == "code"
    }
