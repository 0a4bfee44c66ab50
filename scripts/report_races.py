"""Print the table of the races in data/recorded/bench, and draw the README's chart of them.

python scripts/report_races.py docs/races.png
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from nbhelpers import Results, passed
from nbhelpers.display.plots import COLOURS, chart
from nbhelpers.display.tables import three_figures
from nbhelpers.measuring.results import Row, tied

FOLDER = Path(__file__).resolve().parents[1] / "data/recorded/bench"
RIVALS = ("torch.compile", "tensorrt")
HEADER = (
    "| Model | Eager FP32 | `torch.compile` | Its search | TensorRT | Its search | Ratio "
    "| What TensorRT's search kept | Steps tried |"
)


@dataclass
class Race:
    """One model's rows that passed their check."""

    name: str
    rows: list[Row]

    def row(self, backend: str, searched: bool) -> Row:
        matching = (r for r in self.rows if (r["backend"], "steps" in r) == (backend, searched))
        return next(matching, {})

    def best(self, backend: str) -> Row:
        return min((r for r in self.rows if r["backend"] == backend), key=lambda r: r["median_ms"])

    @property
    def even(self) -> bool:
        """Whether both rivals had their search. If not, no ratio is given."""
        return all(self.row(rival, True) for rival in RIVALS)

    @property
    def ratio(self) -> float:
        return self.best("torch.compile")["median_ms"] / self.best("tensorrt")["median_ms"]

    @property
    def winner(self) -> str | None:
        """The faster rival, or None where the margin is inside their spread."""
        rows = [self.best(rival) for rival in RIVALS]
        return RIVALS[self.ratio > 1] if self.even and not tied(*rows) else None


def load() -> list[Race]:
    rows: dict[str, list[Row]] = {}
    for path in sorted(FOLDER.glob("*.json")):
        for row in filter(passed, Results.load(path).rows):
            rows.setdefault(row["model"].partition("/")[0], []).append(row)
    return sorted((Race(*item) for item in rows.items()), key=lambda race: -race.ratio * race.even)


def time_cell(race: Race, rival: str, searched: bool) -> str:
    if not (row := race.row(rival, searched)):
        return "not run"
    text = three_figures(row["median_ms"])
    return f"**{text}**" if race.winner == rival and row is race.best(rival) else text


def line(race: Race) -> str:
    steps = {rival: race.row(rival, searched=True).get("steps", []) for rival in RIVALS}
    tried = [sum(step["outcome"] != "no time left" for step in steps[rival]) for rival in RIVALS]
    cells = [
        f"`{race.name}`",
        three_figures(race.best("eager")["median_ms"]),
        *(time_cell(race, rival, searched) for rival in RIVALS for searched in (False, True)),
        f"{race.ratio:.2f}" if race.even else "",
        ", ".join(step["step"] for step in steps["tensorrt"] if step["outcome"] == "kept"),
        f"{tried[0]} and {tried[1]} of {len(steps['tensorrt'])}",
    ]
    return f"| {' | '.join(cells)} |"


def report(races: list[Race]) -> str:
    even = [race for race in races if race.even]
    wins = [race.winner for race in even]
    plain = [
        race.row(RIVALS[0], False)["median_ms"] / race.row(RIVALS[1], False)["median_ms"]
        for race in even
    ]
    summary = (
        f"TensorRT wins {wins.count('tensorrt')} of {len(even)} and loses "
        f"{wins.count('torch.compile')}. The geometric mean of the ratios is "
        f"{geometric_mean(race.ratio for race in even):.2f}, and "
        f"{geometric_mean(plain):.2f} with no search."
    )
    return "\n".join([HEADER, "|---" * 9 + "|", *map(line, races), "", summary])


@chart
def draw(races: list[Race]) -> Figure:
    figure, axis = plt.subplots(figsize=(8, 0.36 * len(races) + 1))
    for offset, rival, name in zip((-0.2, 0.2), RIVALS, ("torch.compile", "TensorRT"), strict=True):
        times = [race.best(rival)["median_ms"] for race in races]
        places = [place + offset for place in range(len(races))]
        bars = axis.barh(
            places, times, 0.4, color=COLOURS[rival], label=f"{name}, after its search"
        )
        axis.bar_label(bars, list(map(three_figures, times)), padding=3, fontsize=8)
    axis.set_yticks(range(len(races)), [f"{race.name}   {race.ratio:.2f}x" for race in races])
    axis.set(xlabel="median milliseconds in FP16 (shorter is better)", xmargin=0.06)
    axis.set_ylim(len(races) - 0.4, -0.6)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the image to write")
    path, races = parser.parse_args().chart, load()
    draw([race for race in races if race.even]).savefig(path, dpi=110)
    print(report(races))


if __name__ == "__main__":
    main()
