"""Print the tables of the recorded races, and draw the README's chart of them.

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
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from benchmark_models import FAMILIES, MODELS

from nbhelpers import Results, passed
from nbhelpers.display.plots import COLOURS, chart
from trtkit.measure.rows import tied
from trtkit.measure.tables import three_figures

Row = Any  # a dict from a stored file, with whatever fields its run gave it
RECORDED = Path(__file__).resolve().parents[1] / "data/recorded"
UNSEEN_FOLDER, TUNED_FOLDER = RECORDED / "unseen", RECORDED / "bench"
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
    """Return a back end's fastest form, among the rows of one run."""
    forms = [row for row in rows if row["backend"] == backend and passed(row)]
    return min(forms, key=lambda row: row["median_ms"])


@dataclass
class Benchmark:
    """One model's rows that passed their check. `name` is its file's, as record_benchmark.py knows it."""

    name: str
    rows: list[Row]
    machine: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return MODELS[self.name].title

    def row(self, backend: str, searched: bool) -> Row:
        matching = (r for r in self.rows if (r["backend"], "steps" in r) == (backend, searched))
        return next(matching, {})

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
        return self.ms("torch.compile") / self.ms("tensorrt")

    @property
    def unsearched_ratio(self) -> float:
        compiled, engine = (self.row(backend, searched=False) for backend in CONTENDERS)
        return compiled["median_ms"] / engine["median_ms"]

    @property
    def winner(self) -> str | None:
        """The faster back end, or None where the margin is inside their spread."""
        if not self.fair or tied(*(self.best(backend) for backend in CONTENDERS)):
            return None
        return "tensorrt" if self.ratio > 1 else "torch.compile"


def load(folder: Path) -> list[Benchmark]:
    """Read the races, the widest win first. Each is one file, from one run."""
    races = []
    for path in sorted(folder.glob("*.json")):
        if path.stem not in MODELS:
            raise ValueError(
                f"{path.name} is not named after a model of benchmark_models.py. "
                "Keep one file for each model: its newest run."
            )
        results = Results.load(path)
        races.append(Benchmark(path.stem, list(filter(passed, results.rows)), results.machine))
    return sorted(races, key=lambda race: race.ratio if race.fair else 0, reverse=True)


def fair(races: list[Benchmark]) -> list[Benchmark]:
    return [race for race in races if race.fair]


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def wins(races: list[Benchmark]) -> str:
    return f"{sum(race.winner == 'tensorrt' for race in races)} of {len(races)}"


def mean_ratio(races: list[Benchmark]) -> str:
    return f"{geometric_mean(race.ratio for race in fair(races)):.2f}x"


def by_family(races: list[Benchmark]) -> str:
    """Count TensorRT's wins among each kind of model."""
    kinds = {kind: [r for r in races if MODELS[r.name].family == kind] for kind in FAMILIES}
    return listed(f"{wins(found)} {kind}" for kind, found in kinds.items() if found)


def gain_of_choosing(races: list[Benchmark], over: str) -> float:
    """Return the mean speed-up of each model's faster contender, over one back end's best row."""
    return geometric_mean(race.ms(over) / min(map(race.ms, CONTENDERS)) for race in fair(races))


def time_cell(race: Benchmark, backend: str, searched: bool) -> str:
    if not (row := race.row(backend, searched)):
        return ""
    text = three_figures(row["median_ms"])
    return f"**{text}**" if race.winner == backend and row is race.best(backend) else text


def line(race: Benchmark) -> str:
    steps = {backend: race.row(backend, searched=True).get("steps", []) for backend in CONTENDERS}
    tried = [
        sum(step["outcome"] != "no time left" for step in steps[backend]) for backend in CONTENDERS
    ]
    kept: list[str] = []
    for step in (step["step"] for step in steps["tensorrt"] if step["outcome"] == "kept"):
        if step.startswith("without "):
            kept.remove(step.removeprefix("without "))
        else:
            kept += step.split(" + ")
    cells = [
        race.title,
        f"{race.ratio:.2f}" if race.fair else "",
        three_figures(race.ms("eager")),
        *(
            time_cell(race, backend, searched)
            for backend in CONTENDERS
            for searched in (False, True)
        ),
        f"{tried[0]} and {tried[1]}" if race.searches else "none",
        ", ".join(kept),
    ]
    return f"| {' | '.join(cells)} |"


def score(races: list[Benchmark]) -> str:
    widest, *others = counted = fair(races)
    losses = sum(race.winner == "torch.compile" for race in counted)
    unsearched = geometric_mean(race.unsearched_ratio for race in counted)
    return (
        f"TensorRT wins {wins(counted)} and loses {losses}. It wins {by_family(counted)}. "
        f"The geometric mean of the ratios is {mean_ratio(counted)}. It is {unsearched:.2f}x with "
        f"no search, and {mean_ratio(others)} without {widest.title}, which has the highest ratio."
    )


def report(races: list[Benchmark]) -> str:
    return "\n".join([HEADER, "|---" * 9 + "|", *map(line, races), "", score(races)])


def ratios_in_words(races: list[Benchmark]) -> str:
    return "; ".join(f"{race.title} {race.ratio:.2f}x" for race in fair(races))


def draw_panel(axis: Axes, races: list[Benchmark], title: str) -> None:
    places = range(len(races))
    colours = [OUTCOMES[race.winner][1] for race in races]
    axis.barh(places, [race.ratio - 1 for race in races], 0.7, left=1, color=colours)
    for place, race in enumerate(races):
        side, gap = ("left", 3) if race.ratio >= 1 else ("right", -3)
        where: Any = {"textcoords": "offset points", "ha": side, "va": "center"}
        axis.annotate(f"{race.ratio:.2f}", (race.ratio, place), (gap, 0), **where)
    axis.axvline(1, color="#333333", linewidth=0.8)
    axis.set_yticks(places, [race.title for race in races])
    axis.tick_params(axis="y", length=0)
    axis.spines["left"].set_visible(False)
    axis.set_title(f"{title}\nTensorRT wins {wins(races)}; mean {mean_ratio(races)}")


@chart
def draw(unseen: list[Benchmark], tuned: list[Benchmark]) -> Figure:
    unseen, tuned = fair(unseen), fair(tuned)
    lines = max(len(unseen), len(tuned))
    reach = 1.4 * max(max(race.ratio, 1 / race.ratio) for race in unseen + tuned)
    figure, axes = plt.subplots(1, 2, figsize=(8, 0.25 * lines + 1.3))
    draw_panel(axes[0], unseen, "Unseen: no rule was written for them")
    draw_panel(axes[1], tuned, "Tuned: the rules were written for them")
    for axis in axes:
        axis.set_xscale("log")
        axis.set_xticks([0.25, 0.5, 1, 2, 4], ["0.25x", "0.5x", "1x", "2x", "4x"])
        axis.minorticks_off()
        axis.set(xlim=(1 / reach, reach), ylim=(lines - 0.4, -0.6))
        axis.set_xlabel("torch.compile's time over TensorRT's")
    seen = {race.winner for race in unseen + tuned}
    keys = [Patch(label=text, color=c) for winner, (text, c) in OUTCOMES.items() if winner in seen]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def save_chart(path: Path) -> None:
    """The file's description holds its ratios, by which a test tells that it is out of date."""
    unseen, tuned = load(UNSEEN_FOLDER), load(TUNED_FOLDER)
    described = {"Description": ratios_in_words(unseen + tuned)}
    draw(unseen, tuned).savefig(path, dpi=130, metadata=described)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the PNG file to write")
    save_chart(parser.parse_args().chart)
    print(report(load(UNSEEN_FOLDER)), report(load(TUNED_FOLDER)), sep="\n\n")


if __name__ == "__main__":
    main()
