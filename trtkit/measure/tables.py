"""Results as tables, for notebooks and terminals."""

import html
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from trtkit.measure.results import Results
from trtkit.measure.rows import Row, group_of, passed
from trtkit.paths import recording_to

# These two classes keep JupyterLab from typesetting a name such as $x$.
AS_TEXT = "tex2jax_ignore mathjax_ignore"
DEFAULT_COLUMNS = ("median_ms", "speedup", "per_second", "error", "top1", "wer", "ran")
SPEEDS = ("median_ms", "mean_ms", "p99_ms", "spread", "per_second", "audio_per_second")
WIDE_COLUMNS = ("ran", "note")  # which stand last
FOOTNOTE_STARTS = {"checked": "Checked on", "gate": "Judged by", "note": ""}

Key = TypeVar("Key", bound=Hashable)


class Column(NamedTuple):
    """How a field of a row is shown."""

    heading: str
    format: Callable[[Any], str]


def three_figures(value: float) -> str:
    """Format a number with three significant figures, or as a whole number from 100 up."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".")


COLUMNS = {
    "median_ms": Column("median ms", three_figures),
    "mean_ms": Column("mean ms", three_figures),
    "p99_ms": Column("p99 ms", three_figures),
    "spread": Column("spread", "{:.1%}".format),
    "speedup": Column("speed-up", "{:.2f}x".format),
    "per_second": Column("per second", three_figures),
    "audio_per_second": Column("audio s per second", three_figures),
    "first_call_ms": Column("first call ms", three_figures),
    "build_s": Column("build s", "{:.1f}".format),
    "memory_mb": Column("GPU MB", "{:,.0f}".format),
    "params": Column("M params", lambda value: three_figures(value / 1e6)),
    "macs": Column("GMACs", lambda value: three_figures(value / 1e9)),
    "error": Column("error", "{:.1e}".format),
    "top1": Column("top-1 %", "{:.2f}".format),
    "top5": Column("top-5 %", "{:.2f}".format),
    "drop": Column("top-1 points lost", "{:.2f}".format),
    "wer": Column("WER %", "{:.1f}".format),
    "map": Column("mAP %", "{:.1f}".format),
    "saved_ms": Column("ms as saved", three_figures),
    "worst": Column("worst case", str),
    "ran": Column("what ran", str),
}


@dataclass(repr=False)
class Table:
    """A table for a notebook or a terminal. Its cells and caption are shown as text, not markup.

    Attributes:
        frame: The cells.
        caption: Its first line stands above the cells, since it says where they were measured.
            The rest stands below.

    Example:
        ```python
        Table(pd.DataFrame({"batch": [1, 32], "ms": [0.4, 1.9]}), provenance(results))
        ```
    """

    frame: pd.DataFrame
    caption: str = ""

    def __repr__(self) -> str:
        above, _, below = self.caption.partition("\n")
        body = "(no rows)" if self.frame.empty else self.frame.to_string(index=False)
        return f"{above}\n{body}\n{below}".strip()

    def _repr_html_(self) -> str:
        above, _, below = html.escape(self.caption).partition("\n")
        body = "" if self.frame.empty else self.frame.to_html(index=False, border=0)
        # A browser would break a short cell such as 7.6e-04 at its hyphen.
        body = re.sub(r"<td>(?=[^<]{1,12}</td>)", '<td style="white-space: nowrap">', body)
        return f'<div class="{AS_TEXT}"><div>{above}</div>{body}<small>{below}</small></div>'


def provenance(results: Results) -> str:
    """Say where, when and with which libraries some results were measured.

    Args:
        results: Live or recorded results.

    Returns:
        One line, for a caption.

    Example:
        ```python
        print(provenance(lesson.results))
        ```
    """
    if results.recorded and not results.rows and not results.notes:
        return "Nothing has been recorded for this notebook; its figures need a GPU."
    machine = results.machine
    versions = machine.get("versions", {})
    names = ("torch", "tensorrt", "tensorrt-rtx")
    stack = ", ".join(f"{name} {versions[name]}" for name in names if name in versions)
    where = machine["gpu"] if _on_gpu(results) else f"a CPU ({machine.get('cpu', 'unknown')})"
    # What is being recorded now will be read on other machines.
    start = "RECORDED" if results.recorded or recording_to() else "Measured"
    return f"{start} on {where}, {results.date}; {stack}."


def caveat(results: Results) -> str:
    """Give the warning that some results' GPU and library call for.

    Args:
        results: Live or recorded results.

    Returns:
        One sentence, or "" if none is needed.
    """
    is_hopper = results.machine.get("compute_capability") == "9.0"
    is_rtx = "tensorrt-rtx" in results.machine.get("versions", {})
    if _on_gpu(results) and is_hopper and is_rtx:
        return (
            "These figures' GPU is a Hopper (the H100's design), "
            "which is not in NVIDIA's support matrix for TensorRT-RTX."
        )
    return ""


def _on_gpu(results: Results) -> bool:
    devices = {row.get("device") for row in results.rows}
    return bool(results.machine.get("gpu")) and devices != {"cpu"}


def speedups(results: Results, rows: Sequence[Row], baseline: str | None) -> list[float | None]:
    """Compute each row's speed-up over a row that it may be compared with.

    Args:
        results: The results that hold the rows.
        rows: The rows to show.
        baseline: The label of the row to divide by. If None, it is the first of each group.

    Returns:
        A ratio for each row, or None where it or its baseline did not pass.
    """
    candidates = results.select(label=baseline) if baseline else rows
    bases = grouped([row for row in candidates if passed(row)], group_of)
    ratios: list[float | None] = []
    for row in rows:
        if passed(row) and group_of(row) in bases:
            ratios.append(results.speedup(row, over=bases[group_of(row)][0]))
        else:
            ratios.append(None)
    return ratios


def grouped(rows: Sequence[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """Put rows with the same key together, and otherwise keep their order.

    Args:
        rows: The rows.
        key: Gives a row's key.

    Returns:
        The rows of each key.
    """
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def table(
    results: Results,
    columns: Sequence[str] = DEFAULT_COLUMNS,
    baseline: str | None = None,
    **where: object,
) -> Table:
    """Show results as a table. A row that failed its check shows why, and no speed.

    Args:
        results: The results.
        columns: Fields of a row, or "speedup". An empty column is left out, and metrics are added.
        baseline: The label of the row that speed-ups are over. By default it is the first of
            those that may be compared.
        **where: Chooses rows, as for `Results.select`.

    Returns:
        The table, whose caption says where it was measured and what was checked.

    Example:
        ```python
        table(results, ["median_ms", "speedup"], baseline="Eager FP32", batch=1)
        ```
    """
    groups = grouped(results.select(**where), group_of)
    rows = [row for group in groups.values() for row in group]
    metrics = list(dict.fromkeys(name for row in rows for name in row.get("metrics", ())))
    columns = [*columns, *(name for name in metrics if name not in columns)]

    cells = _naming_cells(rows)
    for key in sorted(columns, key=lambda key: key in WIDE_COLUMNS):
        plain_column = Column(key, "{:.4g}".format if key in metrics else str)
        column = COLUMNS.get(key, plain_column)
        values: Sequence[object]
        if key == "speedup":
            values = speedups(results, rows, baseline)
        else:
            values = [_claimed(row, key) for row in rows]
        if any(value is not None for value in values):
            cells[column.heading] = ["" if x is None else column.format(x) for x in values]
    if not all(passed(row) for row in rows):
        cells["problem"] = [_problem(row) for row in rows]

    notes = []
    if rows and rows[0].get("scope") and not _varies(rows, "scope"):
        notes.append(f"Timing scope: {rows[0]['scope']}.")
    for key in FOOTNOTE_STARTS:
        if key not in columns:
            notes += _footnotes(rows, key)
    if COLUMNS["speedup"].heading in cells:
        notes.append(f"Speed-ups are over {baseline or 'the first row of each group'}.")
    return Table(pd.DataFrame(cells), f"{provenance(results)}\n{' '.join(notes)}")


def _naming_cells(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return the first columns, which tell the rows apart."""
    keys = [key for key in ("model", "scope", "device") if _varies(rows, key)]
    cells = {key: [str(row.get(key)) for row in rows] for key in [*keys, "batch"]}
    cells["variant"] = [row["label"] for row in rows]
    return cells


def _varies(rows: Sequence[Row], key: str) -> bool:
    return len({row.get(key) for row in rows}) > 1


def _claimed(row: Row, key: str) -> object:
    """Return a row's field. A row that is wrong claims no speed, here as in a chart."""
    if key in SPEEDS and not passed(row):
        return None
    return row.get(key)


def _problem(row: Row) -> str:
    if passed(row):
        return ""
    return f"{row.get('status', '').upper()}: {row.get('reason')}"


def _footnotes(rows: Sequence[Row], key: str) -> list[str]:
    """Give each distinct text of a field once, with its rows' labels unless it holds for most."""
    notes = []
    noted = [row for row in rows if row.get(key)]
    for text, group in grouped(noted, lambda row: str(row.get(key))).items():
        is_whole_sentence = key == "checked" and group[0].get("unchecked")
        start = "" if is_whole_sentence else FOOTNOTE_STARTS[key]
        holds_for_most = key != "note" and 2 * len(group) > len(rows)
        labels = ", ".join(dict.fromkeys(row["label"] for row in group))
        whose = "" if holds_for_most else f" ({labels})"
        notes.append(f"{start} {text}{whose}.".strip())
    return notes
