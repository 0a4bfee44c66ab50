"""Finding the recordings that are older than their notebooks' code."""

from difflib import SequenceMatcher
from pathlib import Path

from nbhelpers.course.notebook_file import code_fingerprints, read_notebook, results_path
from trtkit.measure.results import Results

# Raise this by hand when a change to the way of timing makes recorded times unlike new ones.
TIMING_METHOD = 1


def why_stale(notebook: Path) -> str | None:
    """Say how a notebook differs from its recording.

    Args:
        notebook: The notebook's file.

    Returns:
        The difference in words, or None if there is none.

    Raises:
        BadInput: If the file is missing, or is no notebook.
    """
    cells = code_fingerprints(read_notebook(notebook))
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
    numbers = list(cells)
    changed: list[int] = []
    deletions = []
    matcher = SequenceMatcher(None, recorded, list(cells.values()), autojunk=False)
    for action, _, _, start, end in matcher.get_opcodes():
        if action == "delete":
            place = f"after cell {numbers[start - 1]}" if start else "at the start"
            deletions.append(f"code has gone {place}")
        elif action != "equal":
            changed += numbers[start:end]
    if not changed:
        return deletions
    if len(changed) == 1:
        return [f"cell {changed[0]} has changed", *deletions]
    return [f"cells {', '.join(map(str, changed))} have changed", *deletions]
