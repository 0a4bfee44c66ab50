"""Which rows a notebook had after each cell: noted while recording, and replayed with no GPU.

A recording's `notes["history"]` has an entry for each cell that ran, in order. `cell` is the
cell's fingerprint. `rows` is there only if the cell changed the rows, and lists all of them: an
index into the recording's final rows, or the whole row if a later cell changed it.
"""

import copy
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult

from nbhelpers.lesson.fingerprints import fingerprint
from trtkit.measure.results import Results
from trtkit.measure.rows import Row
from trtkit.paths import StrPath


class HistoryEntry(TypedDict):
    """One cell's entry in a recording's history, as the module's docstring describes it."""

    cell: str
    rows: NotRequired[list[int | Row]]


@dataclass(frozen=True)
class Snapshot:
    """The rows as they stood after the cell with this fingerprint."""

    cell: str
    rows: list[Row]


class Recorder:
    """Saves a live notebook's results, with their history, after each cell."""

    def __init__(self, results: Results, path: StrPath) -> None:
        self.results = results
        self.path = path
        self.snapshots: list[Snapshot] = []

    def after_cell(self, outcome: ExecutionResult) -> None:
        """Handle IPython's `post_run_cell` event."""
        cell = fingerprint(outcome.info.raw_cell)
        self.snapshots.append(Snapshot(cell, copy.deepcopy(self.results.rows)))
        self.results.notes["history"] = _encode(self.snapshots, self.results.rows)
        self.results.save(self.path)


class Replay:
    """Gives each cell the recorded rows that it had in the recorded run.

    A cell that the recording does not know, such as a reader's own, gets all of the final rows.
    """

    def __init__(self, results: Results) -> None:
        self.results = results
        self.final_rows = list(results.rows)
        self.snapshots = _decode(results.notes.get("history", []), self.final_rows)
        self.position = 0  # of the last recorded cell that ran
        self.rewound = False

    def before_cell(self, info: ExecutionInfo) -> None:
        """Handle IPython's `pre_run_cell` event."""
        position = self._find(fingerprint(info.raw_cell))
        if position is not None:
            self.position = position
            self.results.rows[:] = self.snapshots[position].rows
        elif self.rewound:
            self.results.rows[:] = self.final_rows
        self.rewound = position is not None

    def _find(self, cell: str) -> int | None:
        """Return a cell's position. Of several with the same code, take the next one down."""
        matches = [index for index, each in enumerate(self.snapshots) if each.cell == cell]
        if not matches:
            return None
        return next((index for index in matches if index >= self.position), matches[-1])


def _encode(snapshots: list[Snapshot], final_rows: list[Row]) -> list[HistoryEntry]:
    history = []
    previous: list[Row] = []
    for snapshot in snapshots:
        entry = HistoryEntry(cell=snapshot.cell)
        if snapshot.rows != previous:
            entry["rows"] = [
                final_rows.index(row) if row in final_rows else row for row in snapshot.rows
            ]
        history.append(entry)
        previous = snapshot.rows
    return history


def _decode(history: list[HistoryEntry], final_rows: list[Row]) -> list[Snapshot]:
    snapshots = []
    rows: list[Row] = []
    for entry in history:
        if "rows" in entry:
            rows = [final_rows[row] if isinstance(row, int) else row for row in entry["rows"]]
        snapshots.append(Snapshot(entry["cell"], rows))
    return snapshots
