"""The chart of the model benchmarks: a bar for each model's ratio."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from report_benchmarks import Benchmark, fair, mean_ratio, wins

from nbhelpers.display.plots import COLOURS, chart

OUTCOMES = {
    "tensorrt": ("TensorRT is faster", COLOURS["tensorrt"]),
    "torch.compile": ("torch.compile is faster", COLOURS["torch.compile"]),
    None: ("a tie", COLOURS["eager"]),
}
TICKS = [0.25, 0.5, 1, 2, 4]


def ratios_in_words(benchmarks: list[Benchmark]) -> str:
    """Return what the chart shows, as text."""
    return "; ".join(f"{benchmark.title} {benchmark.ratio:.2f}x" for benchmark in fair(benchmarks))


def save(path: Path, unseen: list[Benchmark], tuned: list[Benchmark]) -> None:
    """Write a PNG file. Its description holds its ratios, by which a test tells a stale one."""
    metadata = {"Description": ratios_in_words(unseen + tuned)}
    _draw(fair(unseen), fair(tuned)).savefig(path, dpi=130, metadata=metadata)


@chart
def _draw(unseen: list[Benchmark], tuned: list[Benchmark]) -> Figure:
    """One panel stands above the other, so that the labels can be read on a phone."""
    benchmarks = unseen + tuned
    figure, axes = plt.subplots(
        nrows=2,
        sharex=True,
        figsize=(5.5, 0.22 * len(benchmarks) + 1.8),
        height_ratios=[len(unseen), len(tuned)],
    )
    _draw_panel(axes[0], unseen, "Unseen models")
    _draw_panel(axes[1], tuned, "Tuned models")

    reach = 1.4 * max(max(benchmark.ratio, 1 / benchmark.ratio) for benchmark in benchmarks)
    axes[1].set_xscale("log")
    axes[1].set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes[1].minorticks_off()
    axes[1].set(xlim=(1 / reach, reach), xlabel="torch.compile's time over TensorRT's")

    winners = {benchmark.winner for benchmark in benchmarks}
    keys = [
        Patch(label=label, color=colour)
        for winner, (label, colour) in OUTCOMES.items()
        if winner in winners
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_panel(axis: Axes, benchmarks: list[Benchmark], title: str) -> None:
    places = range(len(benchmarks))
    lengths = [benchmark.ratio - 1 for benchmark in benchmarks]
    colours = [OUTCOMES[benchmark.winner][1] for benchmark in benchmarks]
    axis.barh(places, lengths, height=0.7, left=1, color=colours)
    for place, benchmark in enumerate(benchmarks):
        points_right = benchmark.ratio >= 1
        axis.annotate(
            f"{benchmark.ratio:.2f}",
            xy=(benchmark.ratio, place),
            xytext=(3 if points_right else -3, 0),
            textcoords="offset points",
            ha="left" if points_right else "right",
            va="center",
        )
    axis.axvline(1, color="#333333", linewidth=0.8)
    axis.set_yticks(places, [benchmark.title for benchmark in benchmarks])
    axis.set_ylim(len(benchmarks) - 0.4, -0.6)
    axis.tick_params(axis="y", length=0)
    axis.spines["left"].set_visible(False)
    axis.set_title(f"{title}: mean {mean_ratio(benchmarks)}, {wins(benchmarks)} faster")
