"""Print the tables of the recorded benchmarks, and draw the README's chart of them.

python scripts/report_benchmarks.py docs/races.png

update_figures.py does both, and puts the tables in the manual.
"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt
from benchmark_models import FAMILIES, MODELS
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nbhelpers import Results, passed
from nbhelpers.display.plots import COLOURS, chart
from trtkit.measure.rows import tied
from trtkit.measure.tables import three_figures

Row = Any  # a dict from a stored file, with whatever fields its run gave it
RECORDED = Path(__file__).resolve().parents[1] / "data/recorded"
UNSEEN_FOLDER = RECORDED / "unseen"
TUNED_FOLDER = RECORDED / "bench"
CONTENDERS = ("torch.compile", "tensorrt")
OUTCOMES = {
    "tensorrt": ("TensorRT wins", COLOURS["tensorrt"]),
    "torch.compile": ("torch.compile wins", COLOURS["torch.compile"]),
    None: ("a tie", COLOURS["eager"]),
}
HEADER = (
    "| Model | Ratio | Eager FP32 | `torch.compile` | Its search | TensorRT | Its search "
    "| Tries | What TensorRT's search kept |"
)


def fastest(rows: Iterable[Row], backend: str) -> Row:
    """Return a backend's fastest form, among the rows of one run."""
    forms = [row for row in rows if row["backend"] == backend and passed(row)]
    return min(forms, key=lambda row: row["median_ms"])


@dataclass
class Benchmark:
    """One model's rows that passed their check. `name` is its file's, and its key in `MODELS`."""

    name: str
    rows: list[Row]
    machine: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return MODELS[self.name].title

    def row(self, backend: str, searched: bool) -> Row:
        """Return a backend's row with or without the search, or {} if there is none."""
        for row in self.rows:
            if row["backend"] == backend and ("steps" in row) == searched:
                return row
        return {}

    def best(self, backend: str) -> Row:
        return fastest(self.rows, backend)

    def ms(self, backend: str) -> float:
        return self.best(backend)["median_ms"]

    @property
    def searches(self) -> list[Row]:
        return [row for row in self.rows if "steps" in row]

    @property
    def earlier_search(self) -> bool:
        """Whether its search was the one that ran by the clock, whose rows list no `rules`."""
        return any("rules" not in row for row in self.searches)

    @property
    def fair(self) -> bool:
        """Whether both ran, and both had a search or neither did. If not, no ratio is given."""
        both_ran = all(self.row(backend, searched=False) for backend in CONTENDERS)
        return both_ran and len(self.searches) in (0, len(CONTENDERS))

    @property
    def ratio(self) -> float:
        """torch.compile's best time over TensorRT's. Above 1, TensorRT is the faster."""
        return self.ms("torch.compile") / self.ms("tensorrt")

    @property
    def unsearched_ratio(self) -> float:
        compiled = self.row("torch.compile", searched=False)
        engine = self.row("tensorrt", searched=False)
        return compiled["median_ms"] / engine["median_ms"]

    @property
    def winner(self) -> str | None:
        """The faster backend, or None where the margin is inside their spread."""
        if not self.fair or tied(self.best("torch.compile"), self.best("tensorrt")):
            return None
        return "tensorrt" if self.ratio > 1 else "torch.compile"


def load(folder: Path) -> list[Benchmark]:
    """Read the benchmarks, the widest win first. Each is one file, from one run."""
    benchmarks = []
    for path in sorted(folder.glob("*.json")):
        if path.stem not in MODELS:
            raise ValueError(
                f"{path.name} is not named after a model of benchmark_models.py. "
                "Keep one file for each model: its newest run."
            )
        results = Results.load(path)
        rows = [row for row in results.rows if passed(row)]
        benchmarks.append(Benchmark(path.stem, rows, results.machine))
    return sorted(
        benchmarks, key=lambda benchmark: benchmark.ratio if benchmark.fair else 0, reverse=True
    )


def fair(benchmarks: list[Benchmark]) -> list[Benchmark]:
    return [benchmark for benchmark in benchmarks if benchmark.fair]


def listed(words: Iterable[str]) -> str:
    """Join words as "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def wins(benchmarks: list[Benchmark]) -> str:
    return f"{sum(benchmark.winner == 'tensorrt' for benchmark in benchmarks)} of {len(benchmarks)}"


def mean_ratio(benchmarks: list[Benchmark]) -> str:
    return f"{geometric_mean(benchmark.ratio for benchmark in fair(benchmarks)):.2f}x"


def by_family(benchmarks: list[Benchmark]) -> str:
    """Count TensorRT's wins among each kind of model."""
    counts = []
    for family in FAMILIES:
        members = [benchmark for benchmark in benchmarks if MODELS[benchmark.name].family == family]
        if members:
            counts.append(f"{wins(members)} {family}")
    return listed(counts)


def gain_of_choosing(benchmarks: list[Benchmark], over: str) -> float:
    """Return the mean speed-up of each model's faster contender, over one backend's best row."""
    gains = []
    for benchmark in fair(benchmarks):
        fastest_ms = min(benchmark.ms(backend) for backend in CONTENDERS)
        gains.append(benchmark.ms(over) / fastest_ms)
    return geometric_mean(gains)


def time_cell(benchmark: Benchmark, backend: str, searched: bool) -> str:
    """Return one time for the table, in bold if it won."""
    row = benchmark.row(backend, searched)
    if not row:
        return ""
    text = three_figures(row["median_ms"])
    is_winner = benchmark.winner == backend and row is benchmark.best(backend)
    return f"**{text}**" if is_winner else text


def tries_cell(benchmark: Benchmark) -> str:
    """Say how many rewrites each contender's search tried."""
    if not benchmark.searches:
        return "none"
    counts = []
    for backend in CONTENDERS:
        steps = benchmark.row(backend, searched=True).get("steps", [])
        counts.append(sum(step["outcome"] != "no time left" for step in steps))
    return " and ".join(str(count) for count in counts)


def kept_rules(row: Row) -> list[str]:
    """Replay a search's steps, to find the rules that it ended with."""
    kept: list[str] = []
    for step in row.get("steps", []):
        if step["outcome"] != "kept":
            continue
        name = step["step"]
        if name.startswith("without "):
            kept.remove(name.removeprefix("without "))
        else:
            kept += name.split(" + ")
    return kept


def line(benchmark: Benchmark) -> str:
    """Return a model's line of the table."""
    ratio = f"{benchmark.ratio:.2f}" if benchmark.fair else ""
    cells = [benchmark.title, ratio, three_figures(benchmark.ms("eager"))]
    for backend in CONTENDERS:
        cells.append(time_cell(benchmark, backend, searched=False))
        cells.append(time_cell(benchmark, backend, searched=True))
    cells.append(tries_cell(benchmark))
    cells.append(", ".join(kept_rules(benchmark.row("tensorrt", searched=True))))
    return f"| {' | '.join(cells)} |"


def score(benchmarks: list[Benchmark]) -> str:
    """Sum up a table in a few sentences."""
    counted = fair(benchmarks)
    widest, *others = counted
    losses = sum(benchmark.winner == "torch.compile" for benchmark in counted)
    unsearched = geometric_mean(benchmark.unsearched_ratio for benchmark in counted)
    return (
        f"TensorRT wins {wins(counted)} and loses {losses}. It wins {by_family(counted)}. "
        f"The geometric mean of the ratios is {mean_ratio(counted)}. It is {unsearched:.2f}x with "
        f"no search, and {mean_ratio(others)} without {widest.title}, which has the highest ratio."
    )


def report(benchmarks: list[Benchmark]) -> str:
    """Return the Markdown table, and its summary."""
    rule = "|---" * 9 + "|"
    lines = [line(benchmark) for benchmark in benchmarks]
    return "\n".join([HEADER, rule, *lines, "", score(benchmarks)])


def ratios_in_words(benchmarks: list[Benchmark]) -> str:
    return "; ".join(f"{benchmark.title} {benchmark.ratio:.2f}x" for benchmark in fair(benchmarks))


def draw_panel(axis: Axes, benchmarks: list[Benchmark], title: str) -> None:
    places = range(len(benchmarks))
    colours = [OUTCOMES[benchmark.winner][1] for benchmark in benchmarks]
    axis.barh(places, [benchmark.ratio - 1 for benchmark in benchmarks], 0.7, left=1, color=colours)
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
    axis.tick_params(axis="y", length=0)
    axis.spines["left"].set_visible(False)
    axis.set_title(f"{title}\nTensorRT wins {wins(benchmarks)}; mean {mean_ratio(benchmarks)}")


@chart
def draw(unseen: list[Benchmark], tuned: list[Benchmark]) -> Figure:
    unseen = fair(unseen)
    tuned = fair(tuned)
    lines = max(len(unseen), len(tuned))
    reach = 1.4 * max(max(benchmark.ratio, 1 / benchmark.ratio) for benchmark in unseen + tuned)
    figure, axes = plt.subplots(1, 2, figsize=(8, 0.25 * lines + 1.3))
    draw_panel(axes[0], unseen, "Unseen: no rule was written for them")
    draw_panel(axes[1], tuned, "Tuned: the rules were written for them")
    for axis in axes:
        axis.set_xscale("log")
        axis.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25x", "0.5x", "1x", "2x", "4x"])
        axis.minorticks_off()
        axis.set(xlim=(1 / reach, reach), ylim=(lines - 0.4, -0.6))
        axis.set_xlabel("torch.compile's time over TensorRT's")
    seen = {benchmark.winner for benchmark in unseen + tuned}
    keys = [Patch(label=text, color=c) for winner, (text, c) in OUTCOMES.items() if winner in seen]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def save_chart(path: Path) -> None:
    """The file's description holds its ratios, by which a test tells that it is out of date."""
    unseen = load(UNSEEN_FOLDER)
    tuned = load(TUNED_FOLDER)
    described = {"Description": ratios_in_words(unseen + tuned)}
    draw(unseen, tuned).savefig(path, dpi=130, metadata=described)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the PNG file to write")
    save_chart(parser.parse_args().chart)
    print(report(load(UNSEEN_FOLDER)))
    print()
    print(report(load(TUNED_FOLDER)))


if __name__ == "__main__":
    main()
