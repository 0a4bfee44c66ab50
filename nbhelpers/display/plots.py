"""Charts of results. Each function returns a figure, which a notebook cell shows."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import cycle
from operator import itemgetter
from typing import ParamSpec, cast

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import ArrayLike
from PIL.Image import Image

from trtkit.measure.results import Results
from trtkit.measure.rows import Row, group_of, passed
from trtkit.measure.tables import COLUMNS, grouped, provenance, speedups, three_figures

P = ParamSpec("P")

COLOURS = {
    "eager": "#9a9a9a",
    "torch.compile": "#e69f00",
    "onnxruntime": "#56b4e9",
    "torch-tensorrt": "#7cc48a",
    "tensorrt": "#007a55",
}
STYLE = {
    "text.parse_math": False,  # a name such as $x$ stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "figure.constrained_layout.use": True,
}
OTHER_COLOUR = "#cc79a7"
PICTURES_IN_A_ROW = 8
MARKERS = "osD^vP*X"
UNITS = {"macs": 1e9, "params": 1e6}  # as in the headings of COLUMNS


def chart(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draw in the course's style, and hand the figure over instead of showing it twice."""

    @wraps(draw)
    def styled(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with plt.style.context(STYLE):
            figure = draw(*args, **kwargs)
        plt.close(figure)
        return figure

    return styled


@chart
def ladder(results: Results, baseline: str | None = None, **where: object) -> Figure:
    """Draw a bar for each row's time, with a panel for each set of rows that may be compared.

    Args:
        results: The rows.
        baseline: The label of the row that speed-ups are over. By default, each panel's first.
        **where: Fields that a row must have, as in `Results.select`.

    Returns:
        The figure.

    Example:
        ```python
        ladder(results, baseline="Eager FP32", batch=128)
        ```
    """
    rows = results.select(**where)
    groups = list(grouped(rows, group_of).values())
    heights = [len(group) + 2.5 for group in groups] or [2]
    figure, axes = plt.subplots(
        len(heights), figsize=(8, 0.27 * sum(heights) + 0.8), height_ratios=heights, squeeze=False
    )
    for axis, group in zip(axes[:, 0], groups, strict=False):
        _draw_bars(axis, group, speedups(results, group, baseline))
    axes[-1, 0].set_xlabel("median milliseconds a call (shorter is better)")

    used = {row["backend"] for row in rows}
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items() if name in used]
    if keys:
        figure.legend(handles=keys, loc="outside upper right", ncols=5, frameon=False)
    return sign(figure, results)


def _draw_bars(axis: Axes, rows: Sequence[Row], ratios: Sequence[float | None]) -> None:
    places = range(len(rows))
    times = [row["median_ms"] if passed(row) else 0 for row in rows]
    colours = [COLOURS.get(row["backend"], OTHER_COLOUR) for row in rows]
    texts = [_bar_text(row, ratio) for row, ratio in zip(rows, ratios, strict=True)]
    axis.bar_label(axis.barh(places, times, color=colours), texts, padding=3)
    axis.set_yticks(places, [textwrap.fill(row["label"], 60) for row in rows])
    axis.set(xlim=(0, 1.3 * max(times) or 1), ylim=(len(rows) - 0.4, -0.6))
    title = f"{rows[0]['model']}, batch {rows[0]['batch']}, {rows[0].get('scope', '')}"
    axis.set_title(title, loc="left")


def _bar_text(row: Row, speedup: float | None) -> str:
    if not passed(row):
        return f"{row.get('status', 'failed')}: no time is claimed"
    time = f"{three_figures(row['median_ms'])} ms"
    return f"{time}  {speedup:.2f}x" if speedup else time


@chart
def sweep(results: Results, x: str = "batch", y: str = "per_second", **where: object) -> Figure:
    """Draw one field against another, with a line for each variant, on logarithmic axes.

    Args:
        results: The rows. Those that failed their check are left out.
        x: The field along the bottom.
        y: The field up the side.
        **where: Fields that a row must have, as in `Results.select`.

    Returns:
        The figure.

    Example:
        ```python
        sweep(results, x="batch", y="median_ms", model="ResNet-50")
        ```
    """
    figure, axis = plt.subplots(figsize=(8, 4))
    rows = [row for row in results.select(**where) if passed(row)]
    varying = [key for key in ("model", "scope") if len({row.get(key) for row in rows}) > 1]

    def line_name(row: Row) -> str:
        return ", ".join(str(row.get(key)) for key in ("label", *varying))

    for marker, (name, line) in zip(cycle(MARKERS), grouped(rows, line_name).items()):
        line.sort(key=lambda row: _number(row, x))
        across = [_number(row, x) for row in line]
        up = [_number(row, y) for row in line]
        axis.plot(across, up, marker=marker, label=_legend_text(name))
    if rows:
        plain_log(axis, "x", "y")
        axis.set_xticks(sorted({_number(row, x) for row in rows}))
        figure.legend(loc="outside right upper", frameon=False)
    axis.set(xlabel=_heading(x), ylabel=_heading(y))
    return sign(figure, results)


@chart
def scatter(results: Results, x: str, y: str, **where: object) -> Figure:
    """Draw a point for each row, with a colour for each model and a marker for each variant.

    Args:
        results: The rows. Those that failed their check, or lack either field, are left out.
        x: The field along the bottom.
        y: The field up the side.
        **where: Fields that a row must have, as in `Results.select`.

    Returns:
        The figure. Its axes are logarithmic, but for top-1 and top-5 accuracy.

    Example:
        ```python
        scatter(results, "median_ms", "top1")
        ```
    """
    figure, axis = plt.subplots(figsize=(8, 4))
    rows = [row for row in results.select(**where) if passed(row)]
    rows = [row for row in rows if row.get(x) is not None and row.get(y) is not None]
    models = grouped(rows, itemgetter("model"))
    colours = {model: f"C{number}" for number, model in enumerate(models)}
    markers = dict(zip(grouped(rows, itemgetter("label")), cycle(MARKERS)))
    for row in rows:
        across = _number(row, x) / UNITS.get(x, 1)
        up = _number(row, y) / UNITS.get(y, 1)
        axis.plot(across, up, markers[row["label"]], color=colours[row["model"]], markersize=8)

    keys: list[Artist] = [Patch(color=colours[name], label=_legend_text(name)) for name in models]
    for label, marker in markers.items():
        keys += axis.plot([], [], marker, color="black", label=_legend_text(label))
    if rows:
        logarithmic = [name for name, field in (("x", x), ("y", y)) if not field.startswith("top")]
        plain_log(axis, *logarithmic)
        figure.legend(handles=keys, loc="outside right upper", frameon=False)
    axis.set(xlabel=_heading(x), ylabel=_heading(y))
    return sign(figure, results)


@chart
def picture_grid(
    pictures: Sequence[Image | ArrayLike], titles: Sequence[str], size: float = 2.2
) -> Figure:
    """Draw pictures with titles, eight to a row.

    Args:
        pictures: PIL images, or arrays. A 2-D one is drawn dark on white.
        titles: One for each.
        size: The width of each, in inches.

    Returns:
        The figure.

    Example:
        ```python
        picture_grid([load_image(path) for path in PHOTOS], [path.stem for path in PHOTOS])
        ```
    """
    columns = min(len(pictures), PICTURES_IN_A_ROW)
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


def sign(figure: Figure, results: Results) -> Figure:
    """Write under a chart where and when its results were measured.

    Args:
        figure: The chart.
        results: What it shows.

    Returns:
        The same figure.

    Example:
        ```python
        figure, axis = plt.subplots(layout="constrained")
        sign(figure, results)
        ```
    """
    figure.supxlabel(provenance(results), fontsize=8.5, color="#333333", wrap=True)
    return figure


def plain_log(axis: Axes, *names: str) -> None:
    """Give a chart logarithmic scales whose ticks are plain numbers, such as 1, 2, 5 and 10.

    Args:
        axis: Matplotlib's axes.
        *names: "x", "y" or both.

    Example:
        ```python
        plain_log(axis, "x", "y")
        ```
    """
    for name in names:
        axis.set(**{f"{name}scale": "log"})
        scale = getattr(axis, f"{name}axis")
        scale.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=99))
        scale.set_major_formatter("{x:,g}")
        scale.set_minor_formatter(NullFormatter())
    axis.grid(alpha=0.25)


def _number(row: Row, field: str) -> float:
    return cast(Mapping[str, float], row)[field]


def _heading(field: str) -> str:
    return COLUMNS[field][0] if field in COLUMNS else field


def _legend_text(name: str) -> str:
    """Fit a name to a legend, which would drop one that starts with an underscore."""
    return " " + textwrap.fill(name, 40)
