"""Saying in words which variant to take."""

from collections import defaultdict

from trtkit.measure.results import Results
from trtkit.measure.rows import COMPARABLE, Row, group_of, passed, tied
from trtkit.measure.tables import three_figures

ALWAYS_A_TIE = 0.05
NEVER_A_TIE = 0.25  # on a busy machine the samples' spread can be wider than any lead


def recommend(results: Results, **where: object) -> str:
    """Name the fastest row that passed its check, and say by how much it wins.

    Args:
        results: The rows.
        **where: Fields that a row must have, such as `batch=8`.

    Returns:
        A sentence or two. Rows that cannot be compared, such as those of two batch sizes, get a
        line each.

    Example:
        ```python
        print(recommend(benchmark(model, x)))
        ```
    """
    selected = results.select(**where)
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in selected:
        groups[group_of(row)].append(row)
    if len(groups) <= 1:
        return _recommend_one(results, selected)
    varying = [key for key in COMPARABLE if len({row.get(key) for row in selected}) > 1]
    lines = []
    for rows in groups.values():
        heading = ", ".join(f"{key} {rows[0].get(key)}" for key in varying)
        lines.append(f"{heading[0].upper()}{heading[1:]}. {_recommend_one(results, rows)}")
    return "\n".join(lines)


def _recommend_one(results: Results, comparable: list[Row]) -> str:
    rows = [row for row in comparable if passed(row)]
    if not rows:
        return "No variant passed its check."
    best, *others = sorted(rows, key=lambda row: row["median_ms"])
    # The margin is over another backend, not over the winner's own untuned row.
    rivals = [row for row in others if row["backend"] != best["backend"]] or others
    text = f"Fastest that passed: {best['label']}, {three_figures(best['median_ms'])} ms"
    baselines = {row["label"]: row for row in (rows[0], *rivals[:1]) if row is not best}
    for label, row in baselines.items():
        text += f"; {results.speedup(best, row):.2f}x {label}"
    if rivals and _is_a_tie(best, rivals[0]):
        choice = rivals[0] if rivals[0].get("saved") else best
        text += f". That is a tie, inside their spread or 5%, so take {choice['label']}"
    for row in rows:
        if row.get("saved") and row is not best:
            text += f". Saved instead, as the fastest saved form asked for: {row['label']}"
    return text + "."


def _is_a_tie(best: Row, rival: Row) -> bool:
    margin = rival["median_ms"] / best["median_ms"] - 1
    return bool(margin < ALWAYS_A_TIE or (margin < NEVER_A_TIE and tied(best, rival)))
