"""Charts of results. Each function returns a figure, which a notebook cell shows."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import cycle
from operator import itemgetter
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from trtkit.measure.results import Results, Row, group_of, passed
from trtkit.measure.tables import COLUMNS, grouped, provenance, speedups, three_figures

COLOURS = {
    "eager": "#9a9a9a",
    "torch.compile": "#e69f00",
    "onnxruntime": "#56b4e9",
    "torch-tensorrt": "#7cc48a",
    "tensorrt": "#007a55",
}
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name such as $x$ stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "figure.constrained_layout.use": True,
}
MARKERS = "osD^vP*X"
UNITS = {"macs": 1e9, "params": 1e6}  # as in the headings of COLUMNS


def chart(draw: Callable[..., Figure]) -> Callable[..., Figure]:
    """Draw in the course's style, and hand the figure over instead of showing it twice."""

    @wraps(draw)
    def styled(*args: Any, **kwargs: Any) -> Figure:
        with plt.rc_context(STYLE):
            figure = draw(*args, **kwargs)
        plt.close(figure)
        return figure

    return styled


def sign(figure: Figure, results: Results) -> Figure:
    """Write under `figure` where and when `results` were measured, and return the figure."""
    figure.supxlabel(provenance(results), fontsize=8.5, color="#333333", wrap=True)
    return figure


def _shown(name: str) -> str:
    """Fit a name to a legend, which would drop one that starts with an underscore."""
    return " " + textwrap.fill(name, 40)


def _bar_text(row: Row, speedup: float | None) -> str:
    if not passed(row):
        return f"{row.get('status', 'failed')}: no time is claimed"
    return f"{three_figures(row['median_ms'])} ms" + (f"  {speedup:.2f}x" if speedup else "")


@chart
def ladder(results: Results, baseline: str | None = None, **where: Any) -> Figure:
    """Return a figure with a bar for each row's time. `baseline` and `where` are as in `table`."""
    groups = list(grouped(results.select(**where), group_of).values())
    heights = [len(rows) + 2.5 for rows in groups] or [2]
    figure, axes = plt.subplots(
        len(heights), figsize=(8, 0.27 * sum(heights) + 0.8), height_ratios=heights, squeeze=False
    )
    for axis, rows in zip(axes[:, 0], groups, strict=False):
        times = [row["median_ms"] if passed(row) else 0 for row in rows]
        colours = [COLOURS.get(row["backend"], "#cc79a7") for row in rows]
        texts = list(map(_bar_text, rows, speedups(results, rows, baseline)))
        axis.bar_label(axis.barh(range(len(rows)), times, color=colours), texts, padding=3)
        axis.set_yticks(range(len(rows)), [textwrap.fill(row["label"], 60) for row in rows])
        axis.set(xlim=(0, 1.3 * max(times) or 1), ylim=(len(rows) - 0.4, -0.6))
        title = f"{rows[0]['model']}, batch {rows[0]['batch']}, {rows[0].get('scope', '')}"
        axis.set_title(title, loc="left")
    axes[-1, 0].set_xlabel("median milliseconds a call (shorter is better)")
    used = {row["backend"] for rows in groups for row in rows}
    if patches := [Patch(color=c, label=name) for name, c in COLOURS.items() if name in used]:
        figure.legend(handles=patches, loc="outside upper right", ncols=5, frameon=False)
    return sign(figure, results)


@chart
def sweep(results: Results, x: str = "batch", y: str = "per_second", **where: Any) -> Figure:
    """Return a figure of field `y` against `x`, a line for each variant that matches `where`."""
    figure, axis = plt.subplots(figsize=(8, 4))
    rows: list[Any] = [row for row in results.select(**where) if passed(row)]
    varying = [key for key in ("model", "scope") if len({row.get(key) for row in rows}) > 1]
    lines: Any = grouped(rows, lambda row: ", ".join(str(row.get(k)) for k in ("label", *varying)))
    for marker, (name, line) in zip(cycle(MARKERS), lines.items()):
        points = sorted((row[x], row[y]) for row in line)
        axis.plot(*zip(*points, strict=True), marker=marker, label=_shown(name))
    if rows:
        plain_log(axis, "x", "y")
        axis.set_xticks(sorted({row[x] for row in rows}))
        figure.legend(loc="outside right upper", frameon=False)
    axis.set(xlabel=COLUMNS.get(x, (x,))[0], ylabel=COLUMNS.get(y, (y,))[0])
    return sign(figure, results)


@chart
def scatter(results: Results, x: str, y: str, **where: Any) -> Figure:
    """Return a figure of field `y` against `x`, with a point for each row that matches `where`."""
    figure, axis = plt.subplots(figsize=(8, 4))
    rows: list[Any] = [row for row in results.select(**where) if passed(row)]
    rows = [row for row in rows if row.get(x) is not None and row.get(y) is not None]
    models, labels = grouped(rows, itemgetter("model")), grouped(rows, itemgetter("label"))
    colours = {model: f"C{number}" for number, model in enumerate(models)}
    markers = dict(zip(labels, cycle(MARKERS)))
    for row in rows:
        point = row[x] / UNITS.get(x, 1), row[y] / UNITS.get(y, 1)
        axis.plot(*point, markers[row["label"]], color=colours[row["model"]], markersize=8)
    keys: list[Any] = [Patch(color=colours[model], label=_shown(model)) for model in models]
    for label, marker in markers.items():
        keys += axis.plot([], [], marker, color="black", label=_shown(label))
    if rows:
        plain_log(axis, *(name for name, key in (("x", x), ("y", y)) if not key.startswith("top")))
        figure.legend(handles=keys, loc="outside right upper", frameon=False)
    axis.set(xlabel=COLUMNS.get(x, (x,))[0], ylabel=COLUMNS.get(y, (y,))[0])
    return sign(figure, results)


def plain_log(axis: Any, *names: str) -> None:
    """Give a Matplotlib `axis` logarithmic scales with plain ticks. `names` are "x" or "y"."""
    for name in names:
        axis.set(**{f"{name}scale": "log"})
        scale = getattr(axis, f"{name}axis")
        scale.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=99))
        scale.set_major_formatter("{x:,g}")
        scale.set_minor_formatter(NullFormatter())
    axis.grid(alpha=0.25)


@chart
def picture_grid(pictures: Sequence[Any], titles: Sequence[str], size: float = 2.2) -> Figure:
    """Return a figure of titled pictures or 2-D arrays, `size` inches wide and eight to a row."""
    columns = min(len(pictures), 8)
    rows = math.ceil(len(pictures) / columns)
    figure, axes = plt.subplots(
        rows, columns, figsize=(size * columns, (size + 0.2) * rows), squeeze=False, dpi=80
    )
    for axis in axes.flat:
        axis.axis("off")
    for axis, picture, title in zip(axes.flat, pictures, titles, strict=False):
        axis.imshow(picture, cmap="gray_r")
        axis.set_title(title)
    return figure
