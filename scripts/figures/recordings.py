"""Finding rows in the notebooks' recordings. Whatever is missing raises an error that names it."""

import json
import re
from pathlib import Path
from typing import Any

from nbhelpers import Results, passed

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = ROOT / "notebooks"
RECORDED = ROOT / "data/recorded"

Row = Any  # a dict from a stored file, with whatever fields its run gave it


class NotRecorded(LookupError):
    """A figure needs a measurement that is not stored, or that failed its check."""


class Recording:
    """What one notebook stored on a GPU.

    Args:
        number: The notebook's number, such as "04".

    Raises:
        NotRecorded: If it has no recording.
    """

    def __init__(self, number: str) -> None:
        self.number = number
        path = next(RECORDED.glob(f"{number}_*.json"), None)
        if path is None:
            raise NotRecorded(f"notebook {number} has no recording in {RECORDED}")
        self._notebook = NOTEBOOKS / f"{path.stem}.ipynb"
        self._results = Results.load(path)

    def rows(self, *required: str, **where: object) -> list[Row]:
        """Return the rows that match, failed ones too. The `required` labels must be among them."""
        found = self._results.select(**where)
        labels = {row["label"] for row in found}
        for label in required:
            if label not in labels:
                raise self._lacks(f"row {label!r}", where)
        if not found:
            raise self._lacks("row", where)
        return found

    def fastest(self, **where: object) -> Row:
        """Return the fastest of the rows that match and that passed their check."""
        found = [row for row in self.rows(**where) if passed(row)]
        if not found:
            raise self._lacks("row that passed its check", where)
        return min(found, key=lambda row: row["median_ms"])

    def speedup(self, row: Row, over: Row) -> float:
        """Divide two rows' times. Rows of different models, batches or scopes are refused."""
        return self._results.speedup(row, over)

    def note(self, name: str) -> Any:
        """Return what the notebook stored beside its rows."""
        if name not in self._results.notes:
            raise self._lacks(f"note {name!r}", {})
        return self._results.notes[name]

    def printed(self, pattern: str) -> str:
        """Return the group of `pattern`, in what the notebook's cells printed in that run."""
        for cell in json.loads(self._notebook.read_bytes())["cells"]:
            for output in cell.get("outputs", []):
                found = re.search(pattern, "".join(output.get("text", "")))
                if found:
                    return found[1]
        raise self._lacks(f"output that matches {pattern!r}", {})

    def _lacks(self, what: str, where: dict[str, object]) -> NotRecorded:
        message = f"the recording of notebook {self.number} has no {what}"
        if where:
            message += " with " + ", ".join(f"{key}={value!r}" for key, value in where.items())
        return NotRecorded(message)
