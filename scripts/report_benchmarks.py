"""Read the files of record_benchmark.py, and print their tables.

    python scripts/report_benchmarks.py

update_figures.py puts the same tables in the manual.
"""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from benchmark_models import FAMILIES, MODELS
from figures.markdown import listed, table
from figures.recordings import RECORDED, Row

from nbhelpers import Results, passed
from trtkit.measure.rows import tied
from trtkit.measure.tables import three_figures

UNSEEN_FOLDER = RECORDED / "unseen"
TUNED_FOLDER = RECORDED / "bench"
CONTENDERS = ("torch.compile", "tensorrt")
HEADINGS = [
    "Model",
    "Ratio",
    "Eager FP32",
    "`torch.compile`",
    "After its search",
    "TensorRT",
    "After its search",
    "Tries",
    "Rules that TensorRT kept",
]


@dataclass
class Benchmark:
    """One model's rows that passed their check. `name` is its file's, and its key in `MODELS`."""

    name: str
    rows: list[Row]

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
        """Return a backend's faster row, with or without the search."""
        forms = [row for row in self.rows if row["backend"] == backend]
        return min(forms, key=lambda row: row["median_ms"])

    def ms(self, backend: str) -> float:
        return self.best(backend)["median_ms"]

    @property
    def searches(self) -> list[Row]:
        return [row for row in self.rows if "steps" in row]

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
        benchmarks.append(Benchmark(path.stem, rows))
    return sorted(
        benchmarks, key=lambda benchmark: benchmark.ratio if benchmark.fair else 0, reverse=True
    )


def fair(benchmarks: list[Benchmark]) -> list[Benchmark]:
    return [benchmark for benchmark in benchmarks if benchmark.fair]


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


def line(benchmark: Benchmark) -> list[str]:
    """Return a model's line of the table."""
    ratio = f"{benchmark.ratio:.2f}" if benchmark.fair else ""
    cells = [benchmark.title, ratio, three_figures(benchmark.ms("eager"))]
    for backend in CONTENDERS:
        cells.append(time_cell(benchmark, backend, searched=False))
        cells.append(time_cell(benchmark, backend, searched=True))
    cells.append(tries_cell(benchmark))
    cells.append(", ".join(kept_rules(benchmark.row("tensorrt", searched=True))))
    return cells


def summary(benchmarks: list[Benchmark]) -> str:
    """Sum up a table in a few sentences."""
    counted = fair(benchmarks)
    widest, *others = counted
    losses = sum(benchmark.winner == "torch.compile" for benchmark in counted)
    unsearched = geometric_mean(benchmark.unsearched_ratio for benchmark in counted)
    return (
        f"TensorRT is faster on {wins(counted)} models, and slower on {losses}. It is faster on "
        f"{by_family(counted)}. The geometric mean of the ratios is {mean_ratio(counted)}. It is "
        f"{unsearched:.2f}x with no search, and {mean_ratio(others)} without {widest.title}, "
        "which has the highest ratio."
    )


def report(benchmarks: list[Benchmark]) -> str:
    """Return the Markdown table, and its summary."""
    lines = [line(benchmark) for benchmark in benchmarks]
    return f"{table(HEADINGS, lines)}\n\n{summary(benchmarks)}"


def main() -> None:
    print(report(load(UNSEEN_FOLDER)))
    print()
    print(report(load(TUNED_FOLDER)))


if __name__ == "__main__":
    main()
