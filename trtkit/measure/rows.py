"""A row of a results table: a dict with these fields, and any others that its maker adds."""

from typing import Any, Literal, TypedDict

# Two rows may be divided only if they agree on all of these.
COMPARABLE = ("model", "batch", "scope", "device")


class Row(TypedDict, total=False):
    """The fields that the package reads. The manual says what each means."""

    label: str
    model: str
    backend: str
    precision: str | None
    batch: int
    scope: str
    device: str
    status: Literal["ok", "wrong", "failed", "not timed"]
    reason: Any  # None for a row that passed
    note: str
    median_ms: Any  # None for a row that did not run
    spread: float
    first_call_ms: float
    peak_mb: float | None
    memory_mb: float
    interleaved: bool
    params: int
    macs: int | None
    error: float | None
    tolerance: float | None
    broken: str | None  # the rule of the check that the worst call broke
    checks: int
    checked: str
    unchecked: bool  # agreeing proved nothing, for the reason in `checked`
    worst: str
    worst_call: str
    excused: list[str]
    metrics: list[str]
    gate: str
    limit: float
    images: int
    drop: float
    ran: str
    engines: int
    cuda_graph: bool
    rules: list[str]
    steps: list[dict[str, Any]]
    saved: bool
    saved_ms: float
    save_error: str


def passed(row: Row) -> bool:
    """Say whether a row ran, was timed and passed its check."""
    return row.get("status", "ok") == "ok" and bool(row.get("median_ms"))


def tied(one: Row, other: Row) -> bool:
    """Say whether the margin between two rows is inside the spread of either."""
    fast, slow = sorted(row["median_ms"] for row in (one, other))
    return bool(slow / fast - 1 <= max(row.get("spread") or 0 for row in (one, other)))


def failed_row(label: str, backend: str, reason: str, **fields: Any) -> Row:
    """Return the row of a variant that did not build or run, for `Results.add`.

    `fields` must give its `batch`, and may give any other field of a row.
    """
    row: Any = {"label": label, "backend": backend, "precision": None, **fields}
    return row | {"status": "failed", "reason": reason, "median_ms": None}


def group_of(row: Row) -> tuple[Any, ...]:
    """Return what a row shares with every row that it may be compared with."""
    return tuple(row.get(key) for key in COMPARABLE)
