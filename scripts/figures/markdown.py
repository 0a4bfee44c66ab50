"""Markdown tables, and their cells."""

from collections.abc import Iterable, Sequence

from figures.recordings import Row
from nbhelpers import passed
from trtkit.measure.tables import three_figures


def table(headings: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Return a table with a line for each sequence of cells."""
    header, *body = (f"| {' | '.join(map(str, cells))} |" for cells in (headings, *lines))
    rule = "|---" * len(headings) + "|"
    return "\n".join([header, rule, *body])


def listed(words: Iterable[str]) -> str:
    """Join words as "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def speed_cell(row: Row | None, field: str = "median_ms") -> str:
    """Return a row's time or rate. A row that did not pass shows why, and an absent one nothing."""
    if row is None:
        return ""
    return three_figures(row[field]) if passed(row) else row["status"]


def score_cell(row: Row, metric: str, decimals: int = 1) -> str:
    """Return a row's score. A row that could not run has none."""
    score = row.get(metric)
    return "" if score is None else f"{score:.{decimals}f}"


def times_by_batch(rows: list[Row], metric: str = "", heading: str = "") -> str:
    """Make a table with a line for each variant and a column for each batch size.

    Args:
        rows: The rows.
        metric: A score to add, from each variant's largest batch.
        heading: That column's heading.
    """
    batches = sorted({row["batch"] for row in rows})
    variants: dict[str, dict[int, Row]] = {}
    for row in rows:
        variants.setdefault(row["label"], {})[row["batch"]] = row

    headings = ["Variant", *(f"Batch {batch:,}, ms" for batch in batches)]
    if metric:
        headings.append(heading)
    lines = []
    for label, by_batch in variants.items():
        cells = [label, *(speed_cell(by_batch.get(batch)) for batch in batches)]
        if metric:
            cells.append(score_cell(by_batch[max(by_batch)], metric))
        lines.append(cells)
    return table(headings, lines)
