"""A row of a results table: a dict with these fields, and any others that its maker adds."""

from typing import Any, Literal, TypedDict, cast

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
    mean_ms: float
    p99_ms: float | None
    spread: float
    per_second: float
    clock: str
    samples: int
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
    proof: Literal["seen", "supplied"]
    rules: list[str]
    steps: list[dict[str, Any]]  # the search's log
    saved: bool
    saved_ms: float
    save_error: str


def passed(row: Row) -> bool:
    """Say whether a row ran, was timed and passed its check.

    Args:
        row: A row of a `Results`.

    Returns:
        True if its time may be quoted.

    Example:
        ```python
        fastest = min(filter(passed, results.rows), key=lambda row: row["median_ms"])
        ```
    """
    return row.get("status", "ok") == "ok" and bool(row.get("median_ms"))


def tied(one: Row, other: Row) -> bool:
    """Say whether two timed rows are too close to call.

    Args:
        one: A row.
        other: A row that may be compared with it.

    Returns:
        True if the margin between them is inside the spread of either.
    """
    fast, slow = sorted([one["median_ms"], other["median_ms"]])
    spread = max(one.get("spread") or 0, other.get("spread") or 0)
    return bool(slow / fast - 1 <= spread)


def failed_row(label: str, backend: str, reason: str, **fields: object) -> Row:
    """Make the row of a variant that did not build or run.

    Args:
        label: The row's name.
        backend: The backend that was tried.
        reason: Why it failed.
        **fields: Its `batch`, which is required, and any other field of a row.

    Returns:
        A row for `Results.add`.

    Example:
        ```python
        try:
            plan = build_engine("model.onnx")
        except NbhelpersError as error:
            results.add(failed_row("TensorRT INT8", "tensorrt", str(error), batch=32))
        ```
    """
    row: Row = {"label": label, "backend": backend, "precision": None}
    row |= cast(Row, fields)
    row |= {"status": "failed", "reason": reason, "median_ms": None}
    return row


def group_of(row: Row) -> tuple[object, ...]:
    """Return what a row shares with every row that it may be compared with.

    Args:
        row: A row.

    Returns:
        Its model, batch, scope and device.
    """
    return tuple(row.get(key) for key in COMPARABLE)
