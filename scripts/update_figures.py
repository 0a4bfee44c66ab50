"""Write the figures of the README and the manual, and the sentences that rest on them.

    python scripts/update_figures.py

It replaces whatever stands between `<!-- figures: NAME -->` and `<!-- end -->` with what the
function NAME below makes of the rows in data/recorded, and draws docs/races.png again.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import report_benchmarks
from benchmark_models import MODELS
from report_benchmarks import Benchmark, Row, fair, fastest, gain_of_choosing, listed, mean_ratio, wins

from nbhelpers import Results, passed
from trtkit.measure.tables import three_figures

ROOT = Path(__file__).resolve().parents[1]
RECORDED = ROOT / "data/recorded"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHART = ROOT / "docs/races.png"
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
LIBRARIES = ("torch", "tensorrt", "tensorrt-rtx", "torch-tensorrt", "torch-tensorrt-rtx")
BLOCKS: dict[str, Callable[[], str]] = {}


def block(write: Callable[[], str]) -> Callable[[], str]:
    BLOCKS[write.__name__] = write
    return write


def recorded(notebook: str) -> Results:
    (path,) = RECORDED.glob(f"{notebook}_*.json")
    return Results.load(path)


def markdown(head: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    rows = [f"| {' | '.join(map(str, cells))} |" for cells in (head, *lines)]
    return "\n".join([rows[0], "|---" * len(head) + "|", *rows[1:]])


def time(row: Row | None) -> str:
    if row is None:
        return ""
    return three_figures(row["median_ms"]) if passed(row) else row["status"]


def by_batch(rows: list[Row], metric: str = "", heading: str = "") -> str:
    """Make a line for each variant and a column for each batch. `metric` is the last batch's."""
    batches = sorted({row["batch"] for row in rows})
    variants: dict[str, dict[int, Row]] = {}
    for row in rows:
        variants.setdefault(row["label"], {})[row["batch"]] = row
    head = ["Variant", *(f"Batch {batch:,}, ms" for batch in batches)]
    lines = []
    for label, found in variants.items():
        lines.append([label, *(time(found.get(batch)) for batch in batches)])
        if metric:
            lines[-1].append(f"{found[max(found)][metric]:.1f}")
    return markdown([*head, heading] if metric else head, lines)


def best_of_each(name: str, rows: list[Row]) -> list[str]:
    times = [fastest(rows, backend) for backend in ("torch.compile", "tensorrt")]
    ratio = times[0]["median_ms"] / times[1]["median_ms"]
    return [name, time(rows[0]), *map(time, times), f"{ratio:.2f}"]


BEST_OF_EACH = ["Median ms", "Eager FP32", "`torch.compile`", "TensorRT", "Ratio"]


def unseen_races() -> list[Benchmark]:
    return report_benchmarks.load(RECORDED / "unseen")


def tuned_races() -> list[Benchmark]:
    return report_benchmarks.load(RECORDED / "bench")


def titles(races: Iterable[Benchmark]) -> str:
    return listed(sorted(race.title for race in races))


@block
def headline() -> str:
    new, old = fair(unseen_races()), fair(tuned_races())
    return (
        f"**On models that no rule was written for, TensorRT wins {wins(new)} races, and the "
        f"geometric mean of the ratios is {mean_ratio(new)}.** "
        f"It wins {report_benchmarks.by_family(new)}. On the models that the rules were written for, "
        f"it wins {wins(old)}, with a mean of {mean_ratio(old)}."
    )


@block
def choosing() -> str:
    compiled, engine, eager = (
        f"{gain_of_choosing(unseen_races(), backend):.2f}x"
        for backend in ("torch.compile", "tensorrt", "eager")
    )
    return (
        f"On the unseen models, keeping the faster of the two gives **{compiled} the speed of "
        f"always using `torch.compile`**, {engine} that of always using TensorRT, and {eager} that "
        "of eager FP32."
    )


@block
def hardware() -> str:
    every = [race.machine for race in unseen_races() + tuned_races()]
    every += [Results.load(path).machine for path in RECORDED.glob("*.json")]
    stacks = set()
    for machine in every:
        names = [name for name in LIBRARIES if name in machine["versions"]]
        versions = listed(f"{name} {machine['versions'][name]}" for name in names)
        stacks.add(f"an {machine['gpu']} with {versions}")
    return f"The figures are from {', or '.join(sorted(stacks))}."


@block
def tuned_by_hand() -> str:
    resnet, speech = recorded("07"), recorded("04")
    lines = [
        best_of_each(f"ResNet-50, batch {batch}", resnet.select(model="ResNet-50", batch=batch))
        for batch in (1, 128)
    ]
    lines.append(best_of_each("CitriNet-256 (not pretrained), batch 128", speech.select(batch=128)))
    step = best_of_each("", recorded("13").select(scope="one step"))[-1]
    language = f"For one step of a small language model, in notebook 13, the ratio is {step}."
    return f"{markdown(BEST_OF_EACH, lines)}\n\n{language}"


@block
def unseen() -> str:
    return report_benchmarks.report(unseen_races())


@block
def tuned() -> str:
    return report_benchmarks.report(tuned_races())


@block
def race_limits() -> str:
    every = unseen_races() + tuned_races()
    limits = []
    if earlier := [race for race in every if race.earlier_search]:
        limits.append(
            f"- {len(earlier)} of the {len(every)} races had an earlier search, which tried one "
            "rule at a time for four minutes. `torch.compile` takes longer over a try, so it "
            f"sometimes had fewer, and today's search may give other margins: {titles(earlier)}."
        )
    if unsearched := [race for race in every if not race.searches]:
        limits.append(f"- Neither back end had a search on {titles(unsearched)}.")
    if unfair := [race for race in every if not race.fair]:
        limits.append(f"- A row failed or is missing, so there is no ratio, for {titles(unfair)}.")
    if missing := sorted(MODELS.keys() - {race.name for race in every}):
        limits.append(f"- No race is recorded for {listed(MODELS[n].title for n in missing)}.")
    return "\n".join(limits)


@block
def race_inputs() -> str:
    names: dict[tuple[int, str], list[str]] = {}
    for name, model in MODELS.items():
        names.setdefault((model.batch, model.inputs), []).append(f"`{name}`")
    lines = [[", ".join(sorted(found)), *sizes] for sizes, found in names.items()]
    return markdown(["NAME", "Batch", "Inputs and weights"], lines)


@block
def torch_tensorrt() -> str:
    results = recorded("01")
    compiled, engine = (
        fastest(results.select(batch=128), backend)["median_ms"]
        for backend in ("torch.compile", "torch-tensorrt")
    )
    gain = f"Torch-TensorRT's best has {compiled / engine:.2f}x the speed of `torch.compile`'s"
    return f"{by_batch(results.rows, 'top1', 'Top-1 %')}\n\nAt batch 128, {gain}."


@block
def through_onnx() -> str:
    return by_batch(recorded("03").select(scope="on device"))


@block
def rewrites() -> str:
    forms: dict[tuple[int, str], list[str]] = {}
    for row in recorded("07").select(model="ResNet-50", backend=["torch.compile", "tensorrt"]):
        rewrite = row["label"].partition(", ")[2] or "none"
        times = forms.setdefault((row["batch"], rewrite), ["", ""])
        times[["torch.compile", "tensorrt"].index(row["backend"])] = time(row)
    lines = [[*key, *forms[key]] for key in sorted(forms, key=lambda key: -key[0])]
    return markdown(["Batch", "Rewrite", "`torch.compile`, ms", "TensorRT, ms"], lines)


@block
def citrinet() -> str:
    results = recorded("04")
    return by_batch(results.select(model=results.rows[0]["model"], scope="on device"))


@block
def speech_files() -> str:
    nemo, engine = rows = recorded("04").select(scope="files to text")
    gain = nemo["median_ms"] / engine["median_ms"]
    return f"{by_batch(rows)}\n\nThat is {gain:.2f}x NeMo's speed."


@block
def wav2vec2() -> str:
    return by_batch(recorded("04").select(model="wav2vec 2.0"), "wer", "Word error rate %")


@block
def eight_bits() -> str:
    results = recorded("06")
    half = min(row["median_ms"] for row in results.select(model="ViT-B/16", precision="fp16"))
    engine, compiled = (
        fastest(results.select(model="ViT-B/16", precision=["int8", "fp8"]), backend)
        for backend in ("tensorrt", "torch.compile")
    )
    return (
        f"On a pretrained ViT-B/16 at batch {engine['batch']}, **TensorRT in "
        f"{engine['precision'].upper()} has {half / engine['median_ms']:.2f}x the speed of the "
        f"best FP16 row**, and loses {engine['drop']:.2f} points of top-1. `torch.compile` in "
        f"{compiled['precision'].upper()} has {half / compiled['median_ms']:.2f}x, and loses "
        f"{compiled['drop']:.2f}."
    )


@block
def vit() -> str:
    return by_batch(recorded("06").select(model="ViT-B/16"), "top1", "Top-1 %")


@block
def minilm() -> str:
    rows: list[Row] = recorded("06").select(model="MiniLM")
    lines = [[row["label"], time(row), f"{row['cosine']:.3f}"] for row in rows]
    return markdown(["Variant", f"Batch {rows[0]['batch']}, ms", "Cosine with FP32"], lines)


@block
def precision() -> str:
    results = recorded("06")
    rows, recipes = results.select(model="ResNet-50"), results.notes["int8"]
    scored = markdown(list(recipes[0]), [list(recipe.values()) for recipe in recipes])
    return f"{by_batch(rows)}\n\n{scored}"


@block
def pretrained() -> str:
    found = {
        "ResNet-18, batch 32 (05)": recorded("05").select(model="resnet18 at 224"),
        "ResNet-50, batch 32 (05)": recorded("05").select(model="resnet50 at 224"),
        "DistilBERT, 8 texts of 64 tokens (08)": recorded("08").rows,
        "DETR, one 800x1056 picture (10)": recorded("10").rows,
    }
    detr: list[Row] = found["DETR, one 800x1056 picture (10)"]
    return (
        markdown(BEST_OF_EACH, [best_of_each(*item) for item in found.items()])
        + f"\n\nOn 50 images of COCO val2017, DETR's mAP is {detr[0]['map']:.1f} in FP32 and "
        f"{fastest(detr, 'tensorrt')['map']:.1f} in that engine."
    )


@block
def saved() -> str:
    lines = [
        [notebook, row["label"], time(row), three_figures(row["saved_ms"])]
        for notebook in ("08", "11")
        for row in recorded(notebook).select(saved=True)
    ]
    return markdown(["Notebook", "What was saved", "Its row, ms", "As saved, ms"], lines)


@block
def serving() -> str:
    peaks: dict[str, Row] = {}
    for load in sorted(recorded("11").notes["load"]["rows"], key=lambda row: row["per second"]):
        peaks[load["server"]] = load
    columns = ["per second", "p99 ms", "mean batch", "model busy %", "HTTP busy %"]
    lines = [
        [server, load["clients"], *(three_figures(load[column]) for column in columns)]
        for server, load in sorted(peaks.items(), key=lambda item: item[1]["per second"])
    ]
    head = ["Server", "Clients", "Replies a second", "p99 ms", "Mean batch"]
    gain = peaks["batching"]["per second"] / peaks["one at a time"]["per second"]
    table = markdown([*head, "Model busy %", "HTTP busy %"], lines)
    return f"{table}\n\nBatching gives {gain:.2f}x the replies."


@block
def batch_job() -> str:
    return by_batch(recorded("12").rows)


@block
def generation() -> str:
    results = recorded("13")
    scopes = {"one step": "One step", "first token": "First token", "whole reply": "32 tokens"}
    variants: dict[str, dict[str, Row]] = {}
    for row in results.select(scope=list(scopes)):
        variants.setdefault(row["label"], {})[row["scope"]] = row
    lines = [[label, *(time(found.get(s)) for s in scopes)] for label, found in variants.items()]
    ratio = best_of_each("", results.select(scope="one step"))[-1]
    table = markdown(["Variant", *(f"{name}, ms" for name in scopes.values())], lines)
    return f"{table}\n\nFor a step, TensorRT has {ratio}x the speed of `torch.compile`."


@block
def wrong_calls() -> str:
    probe = json.loads((ROOT / "data/probe/wrong_calls.json").read_bytes())
    rows = [row for row in probe["rows"] if "calls" in row.get("fp32", {})]

    def share(precision: str, among: list[Row]) -> str:
        wrong, calls = (sum(row[precision][key] for row in among) for key in ("wrong", "calls"))
        return f"{wrong:,} of {calls:,} calls"

    quiet = {row["condition"]: row["fp32"]["ms"] for row in rows if row["card"] == "quiet"}
    events = [row for row in rows if row["condition"] == "events between layers"]
    blocking = [row for row in rows if row["condition"] == "CUDA_LAUNCH_BLOCKING=1"]
    others = [row for row in rows if row not in events + blocking]
    return (
        f"In FP32, the H100 got {share('fp32', events)} wrong with events between layers, "
        f"{share('fp32', blocking)} with `CUDA_LAUNCH_BLOCKING=1`, and {share('fp32', others)} "
        f"under the other {len(quiet) - 2} conditions, which include a CUDA graph, a fixed batch "
        f"and no auxiliary streams. A call takes {three_figures(quiet['events between layers'])} "
        f"ms with the events, and {three_figures(quiet['fresh runner'])} ms without. In FP16 it "
        f"got {share('fp16', rows)} wrong."
    )


def updated(text: str) -> str:
    return BLOCK.sub(lambda found: f"{found[1]}\n{BLOCKS[found[2]]()}\n\n{found[3]}", text)


def main() -> None:
    for page in PAGES:
        page.write_text(updated(page.read_text(encoding="utf-8")), encoding="utf-8")
    report_benchmarks.save_chart(CHART)


if __name__ == "__main__":
    main()
