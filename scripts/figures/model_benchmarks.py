"""TensorRT against torch.compile on models alone, from the files of record_benchmark.py."""

from collections.abc import Iterable

from benchmark_models import MODELS
from report_benchmarks import (
    TUNED_FOLDER,
    UNSEEN_FOLDER,
    Benchmark,
    fair,
    gain_of_choosing,
    load,
    mean_ratio,
    report,
    wins,
)

from figures.markdown import listed, table


def unseen_benchmarks() -> list[Benchmark]:
    """Read the benchmarks of the models that no rewrite rule was written for."""
    return load(UNSEEN_FOLDER)


def tuned_benchmarks() -> list[Benchmark]:
    """Read the benchmarks of the models that the rewrite rules were written for."""
    return load(TUNED_FOLDER)


def models_alone() -> str:
    """The README's summary."""
    new = fair(unseen_benchmarks())
    known = fair(tuned_benchmarks())
    return (
        "In FP16, with the same rewrite rules for both, approximate ones included, TensorRT "
        f"averages **{mean_ratio(new)} the speed of `torch.compile`**, and is faster on "
        f"{wins(new)} models. On {len(known)} other models, which those rules were written for, "
        f"it averages {mean_ratio(known)}."
    )


def unseen() -> str:
    """The table of the unseen models, with its summary."""
    return report(unseen_benchmarks())


def tuned() -> str:
    """The table of the tuned models, with its summary."""
    return report(tuned_benchmarks())


def choosing() -> str:
    """What it gains to measure both backends and keep the faster."""
    benchmarks = unseen_benchmarks()
    over_compiled = gain_of_choosing(benchmarks, "torch.compile")
    over_tensorrt = gain_of_choosing(benchmarks, "tensorrt")
    over_eager = gain_of_choosing(benchmarks, "eager")
    return (
        f"Keeping the faster backend for each of these models gives **{over_compiled:.2f}x the "
        f"speed of always using `torch.compile`**, {over_tensorrt:.2f}x that of always using "
        f"TensorRT, and {over_eager:.2f}x that of eager FP32."
    )


def benchmark_gaps() -> str:
    """The models that lack a search, a ratio or a benchmark."""
    benchmarks = unseen_benchmarks() + tuned_benchmarks()
    unsearched = [benchmark.name for benchmark in benchmarks if not benchmark.searches]
    unfair = [benchmark.name for benchmark in benchmarks if not benchmark.fair]
    missing = MODELS.keys() - {benchmark.name for benchmark in benchmarks}

    gaps = []
    if unsearched:
        gaps.append(f"Neither backend had a search on {_titles(unsearched)}.")
    if unfair:
        gaps.append(f"A row failed or is missing, so there is no ratio, for {_titles(unfair)}.")
    if missing:
        gaps.append(f"No benchmark is recorded for {_titles(missing)}.")
    return " ".join(gaps)


def _titles(names: Iterable[str]) -> str:
    return listed(sorted(MODELS[name].title for name in names))


def benchmark_inputs() -> str:
    """Each model's name for record_benchmark.py, with its batch size and inputs."""
    names: dict[tuple[int, str], list[str]] = {}
    for name, model in MODELS.items():
        names.setdefault((model.batch, model.inputs), []).append(f"`{name}`")
    lines = [[", ".join(sorted(alike)), batch, inputs] for (batch, inputs), alike in names.items()]
    return table(["NAME", "Batch", "Inputs and weights"], lines)


BLOCKS = [models_alone, unseen, tuned, choosing, benchmark_gaps, benchmark_inputs]
