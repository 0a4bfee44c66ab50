"""The cell gate: a cell that starts `# needs: gpu` or `# needs: builder` runs only where it can."""

import os
from typing import Any

from IPython.display import display

from nbhelpers.lesson.fingerprints import NEEDS_MARKER, fingerprint
from trtkit.errors import BadInput, Unavailable
from trtkit.measure.results import Results
from trtkit.runtime.capabilities import why_missing

NEEDS = {"gpu": "a GPU with TensorRT", "builder": "TensorRT's builder"}
recorded = Results(machine={}, recorded=True)  # the notebook's recording, which `setup` supplies


def required() -> str | None:
    """Return what NBHELPERS_REQUIRE says must not be skipped."""
    need = os.environ.get("NBHELPERS_REQUIRE") or None
    if need not in (None, *NEEDS):
        raise BadInput(f"NBHELPERS_REQUIRE is {need!r}; it must be gpu, builder, or unset.")
    return need


def may_skip(need: str) -> bool:
    return required() not in ("gpu", need)


def gate(lines: list[str]) -> list[str]:
    """Replace a cell that cannot run with a call of `skip`. IPython may ask more than once."""
    marker = NEEDS_MARKER.match("".join(lines))
    if marker is None or (marker[1] in NEEDS and why_missing(marker[1]) is None):
        return lines
    call = f"skip({marker[1]!r}, {fingerprint(''.join(lines))!r})"
    return [f"__import__('importlib').import_module({__name__!r}).{call}\n"]


def skip(need: str, cell: str) -> None:
    """Say why a cell does not run, and show what it gave when it was recorded."""
    if need not in NEEDS:
        raise BadInput(f"A cell can need {' or '.join(NEEDS)}, not {need!r}.")
    message = f"this cell needs {NEEDS[need]} ({why_missing(need)})."
    if not may_skip(need):
        raise Unavailable(f"NBHELPERS_REQUIRE={required()}, but {message}")
    print(f"Skipped: {message}")
    for run in recorded_runs(recorded):
        if cell in run["cells"]:
            print(f"RECORDED output, from {run['gpu']} on {run['date']}:")
            for output in run["cells"][cell]:
                display(output, raw=True)
    if log := os.environ.get("NBHELPERS_SKIP_LOG"):  # the test run counts these lines
        with open(log, "a") as file:
            print(need, file=file)


def recorded_runs(results: Results) -> list[dict[str, Any]]:
    """Return the `gpu`, `date` and `cells` of each run whose outputs are kept, the newest first."""
    newest = {"gpu": results.machine.get("gpu"), "date": results.date}
    newest["cells"] = results.notes.get("cells", {})
    return [newest, *results.notes.get("earlier_cells", [])]
