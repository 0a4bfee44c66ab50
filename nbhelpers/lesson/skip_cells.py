"""A cell that starts with `# needs: gpu` or `# needs: builder` runs only where it can."""

import os

from IPython.display import display

from nbhelpers.lesson.fingerprints import fingerprint, need_of
from trtkit.errors import BadInput, Unavailable
from trtkit.measure.results import Results
from trtkit.runtime.capabilities import why_missing

NEEDS = {"gpu": "a GPU with TensorRT", "builder": "TensorRT's builder"}
recorded = Results(machine={}, recorded=True)  # the notebook's recording, which `setup` supplies


def required() -> str | None:
    """Return what NBHELPERS_REQUIRE says must not be skipped.

    Raises:
        BadInput: If it is set to anything but "gpu" or "builder".
    """
    need = os.environ.get("NBHELPERS_REQUIRE") or None
    if need is not None and need not in NEEDS:
        raise BadInput(f"NBHELPERS_REQUIRE is {need!r}; it must be gpu, builder, or unset.")
    return need


def may_skip(need: str) -> bool:
    """Say whether a cell or a test with this need may be skipped. A GPU includes the builder."""
    return required() not in ("gpu", need)


def replace_if_unmet(lines: list[str]) -> list[str]:
    """Replace a cell that cannot run with a call of `skip`.

    This is an IPython input transformer, which may be called more than once for a cell.

    Args:
        lines: The cell's source.

    Returns:
        The lines to run.
    """
    source = "".join(lines)
    need = need_of(source)
    if need is None:
        return lines
    if need in NEEDS and why_missing(need) is None:
        return lines
    call = f"skip({need!r}, {fingerprint(source)!r})"
    return [f"__import__('importlib').import_module({__name__!r}).{call}\n"]


def skip(need: str, cell: str) -> None:
    """Say why a cell does not run, and show what it gave when it was recorded.

    Args:
        need: What the cell needs.
        cell: Its fingerprint.

    Raises:
        BadInput: If `need` is misspelled.
        Unavailable: If NBHELPERS_REQUIRE forbids the skip.
    """
    if need not in NEEDS:
        raise BadInput(f"A cell can need {' or '.join(NEEDS)}, not {need!r}.")
    message = f"this cell needs {NEEDS[need]} ({why_missing(need)})."
    if not may_skip(need):
        raise Unavailable(f"NBHELPERS_REQUIRE={required()}, but {message}")
    print(f"Skipped: {message}")

    outputs = recorded.notes.get("cells", {}).get(cell, [])
    if outputs:
        print(f"RECORDED output, from {recorded.machine.get('gpu')} on {recorded.date}:")
    for output in outputs:
        display(output, raw=True)

    log = os.environ.get("NBHELPERS_SKIP_LOG")  # the test run counts its lines
    if log:
        with open(log, "a") as file:
            print(need, file=file)
