"""Results as tables, for notebooks and terminals."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from trtkit.measure.results import Results
from trtkit.measure.rows import Row, group_of, passed
from trtkit.paths import recording_to

# These two classes keep JupyterLab from typesetting a name such as $x$.
AS_TEXT = "tex2jax_ignore mathjax_ignore"
DEFAULT_COLUMNS = ("median_ms", "speedup", "per_second", "error", "top1", "wer", "ran")
SPEEDS = ("median_ms", "mean_ms", "p99_ms", "spread", "per_second", "audio_per_second")


def three_figures(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "median_ms": ("median ms", three_figures),
    "mean_ms": ("mean ms", three_figures),
    "p99_ms": ("p99 ms", three_figures),
    "spread": ("spread", "{:.1%}".format),
    "speedup": ("speed-up", "{:.2f}x".format),
    "per_second": ("per second", three_figures),
    "audio_per_second": ("audio s per second", three_figures),
    "first_call_ms": ("first call ms", three_figures),
    "build_s": ("build s", "{:.1f}".format),
    "memory_mb": ("GPU MB", "{:,.0f}".format),
    "params": ("M params", lambda value: three_figures(value / 1e6)),
    "macs": ("GMACs", lambda value: three_figures(value / 1e9)),
    "error": ("error", "{:.1e}".format),
    "top1": ("top-1 %", "{:.2f}".format),
    "top5": ("top-5 %", "{:.2f}".format),
    "drop": ("top-1 points lost", "{:.2f}".format),
    "wer": ("WER %", "{:.1f}".format),
    "map": ("mAP %", "{:.1f}".format),
    "saved_ms": ("ms as saved", three_figures),
    "worst": ("worst case", str),
    "ran": ("what ran", str),
}


@dataclass(repr=False)
class Table:
    """A pandas `frame` and a `caption`, for a notebook or a terminal. Both are shown as text.

    The caption's first line stands above the cells, since it says where they were measured.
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
    """Return one line that says where, when and with which libraries `results` were measured."""
    if results.recorded and not results.rows and not results.notes:
        return "Nothing has been recorded for this notebook; its figures need a GPU."
    machine, versions = results.machine, results.machine.get("versions", {})
    names = ("torch", "tensorrt", "tensorrt-rtx")
    stack = ", ".join(f"{name} {versions[name]}" for name in names if name in versions)
    where = machine["gpu"] if _on_gpu(results) else f"a CPU ({machine.get('cpu', 'unknown')})"
    # What is being recorded now will be read on other machines.
    start = "RECORDED" if results.recorded or recording_to() else "Measured"
    return f"{start} on {where}, {results.date}; {stack}."


def caveat(results: Results) -> str:
    """Return the warning that these rows' card and library call for, if there is one."""
    hopper = results.machine.get("compute_capability") == "9.0"
    if _on_gpu(results) and hopper and "tensorrt-rtx" in results.machine.get("versions", {}):
        gpu = "These figures' GPU is a Hopper (the H100's design)"
        return f"{gpu}, which is not in NVIDIA's support matrix for TensorRT-RTX."
    return ""


def _on_gpu(results: Results) -> bool:
    devices = {row.get("device") for row in results.rows}
    return bool(results.machine.get("gpu")) and devices != {"cpu"}


def speedups(results: Results, rows: Sequence[Row], baseline: str | None) -> list[float | None]:
    """Divide by the row labelled `baseline`, or by the first, among those that are comparable."""
    bases: dict[Any, Row] = {}
    for row in results.rows if baseline else rows:
        if passed(row) and baseline in (None, row["label"]):
            bases.setdefault(group_of(row), row)
    pairs = [(row, bases.get(group_of(row))) for row in rows]
    return [results.speedup(row, base) if base and passed(row) else None for row, base in pairs]


def grouped(rows: Sequence[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    """Put rows with the same key together, and otherwise keep their order."""
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def table(
    results: Results,
    columns: Sequence[str] = DEFAULT_COLUMNS,
    baseline: str | None = None,
    **where: Any,
) -> Table:
    """Return a `Table` of the rows whose fields match `where`, as in `Results.select`.

    `columns` are fields of a row, or "speedup"; an empty one is left out. Speed-ups are over the
    row labelled `baseline`, or else over the first of those that may be compared.

    Example:

        table(results, ["median_ms", "speedup"], baseline="Eager FP32", batch=1)
    """
    rows = [row for group in grouped(results.select(**where), group_of).values() for row in group]
    varying = [key for key in ("model", "scope", "device") if len({r.get(key) for r in rows}) > 1]
    cells = {key: [str(row.get(key)) for row in rows] for key in (*varying, "batch")}
    cells["variant"] = [row["label"] for row in rows]
    ratios = speedups(results, rows, baseline)
    metrics = dict.fromkeys(name for row in rows for name in row.get("metrics", ()))
    columns = [*columns, *(name for name in metrics if name not in columns)]
    for key in sorted(columns, key=lambda key: key in ("ran", "note")):
        heading, form = COLUMNS.get(key, (key, "{:.4g}".format if key in metrics else str))
        values = ratios if key == "speedup" else [_claimed(row, key) for row in rows]
        if any(value is not None for value in values):
            cells[heading] = ["" if value is None else form(value) for value in values]
    if not all(map(passed, rows)):
        cells["problem"] = [
            "" if passed(row) else f"{row.get('status', '').upper()}: {row.get('reason')}"
            for row in rows
        ]
    notes = []
    if rows and "scope" not in varying and rows[0].get("scope"):
        notes.append(f"Timing scope: {rows[0]['scope']}.")
    for key, start in (("checked", "Checked on"), ("gate", "Judged by"), ("note", "")):
        if key not in columns:
            notes += _footnotes(rows, key, start)
    if "speed-up" in cells:
        notes.append(f"Speed-ups are over {baseline or 'the first row of each group'}.")
    return Table(pd.DataFrame(cells), f"{provenance(results)}\n{' '.join(notes)}")


def _claimed(row: Row, key: str) -> Any:
    """Return a row's field. A row that is wrong claims no speed, here as in a chart."""
    return None if key in SPEEDS and not passed(row) else row.get(key)


def _footnotes(rows: Sequence[Row], key: str, start: str) -> list[str]:
    """Give each distinct text once, with the labels of its rows unless it holds for most."""
    notes, noted = [], [row for row in rows if row.get(key)]
    for text, group in grouped(noted, lambda row: str(row.get(key))).items():
        names = [row["label"] for row in group]
        usual = key != "note" and 2 * len(names) > len(rows)
        whose = "" if usual else f" ({', '.join(dict.fromkeys(names))})"
        lead = "" if key == "checked" and group[0].get("unchecked") else start
        notes.append(f"{lead} {text}{whose}.".strip())
    return notes
