"""`nbhelpers bench`: a thin shell over `nbhelpers.benchmark`."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from nbhelpers import machine
from nbhelpers.benchmarking.keep import earlier_files
from nbhelpers.benchmarking.run import benchmark, recommend
from nbhelpers.cli.bench_models import Chosen, choose
from nbhelpers.display.tables import table
from nbhelpers.errors import BadInput, NbhelpersError
from nbhelpers.measuring.complexity import count
from nbhelpers.measuring.results import Results, Row, passed
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.ort_runner import has_provider
from nbhelpers.vision import zoo
from nbhelpers.vision.imagenet import ImageNetFolder

COLUMNS = "precision median_ms p99_ms speedup per_second memory_mb build_s error top1 top5 ran note"


class _Journal(Results):
    """Results that are written out after every row, so that a crash loses no finished one."""

    args: argparse.Namespace

    def add(self, row: Row) -> None:
        super().add(row)
        self.write()

    def write(self) -> None:
        if self.args.json:
            self.save(self.args.json)
        if self.args.csv:
            self.save_csv(self.args.csv)


def bench(args: argparse.Namespace) -> int:
    if args.list_models or args.find_model is not None:
        print(*zoo.model_names() if args.list_models else zoo.find_model(args.find_model), sep="\n")
        return 0
    batches = list(dict.fromkeys(size for part in args.batch_size or [[1]] for size in part))
    folders = {
        b: args.save and (args.save / f"batch-{b}" if batches[1:] else args.save) for b in batches
    }
    _check_outputs(args, [folder for folder in folders.values() if folder])
    chosen = choose(args)
    print(f"Model: {chosen.source}")
    images = ImageNetFolder(args.imagenet, chosen.transform) if args.imagenet else None
    if args.verbose:
        _print_modules(chosen, batches[0])
    if args.all and args.device != "cpu" and machine.gpu() and not has_provider("cuda"):
        print("ONNX Runtime is left out: this build has no GPU provider. Run: make onnxruntime-gpu")

    def score(fn: Any, like: Any) -> dict[str, Any]:
        assert images is not None
        accuracy = images.accuracy(fn, like)
        print(f"Scored {accuracy}:")
        return accuracy.as_fields()

    results = _Journal(notes={"source": chosen.source}, echo=True)
    results.args = args
    problems = []
    for batch in batches:
        try:
            benchmark(
                chosen.model,
                chosen.inputs(batch),
                name=chosen.name,
                backends=_backends(args),
                precision=args.precision,
                device=args.device,
                repetitions=args.repetitions,
                score=score if images else None,
                save=folders[batch],
                results=results,
            )
        except NbhelpersError as error:  # one batch size may not fit where the others do
            problems.append(f"batch {batch}: {error}" if batches[1:] else str(error))
    if results.rows:
        results.write()
        _report(results, folders)
    problems += [
        f"{r['label']} was not saved. {r['save_error']}" for r in results.rows if "save_error" in r
    ]
    for problem in problems:
        print(f"nbhelpers bench: {problem}", file=sys.stderr)
    return 0 if all(map(passed, results.rows)) and not problems else 1


def _backends(args: argparse.Namespace) -> list[str] | None:
    if args.all:
        return None
    if args.tensorrt and args.onnx:
        return ["onnxruntime-tensorrt"]
    if args.tensorrt:
        return ["tensorrt" if args.onnx_model else "torch-tensorrt"]
    return ["onnxruntime" if args.onnx or args.onnx_model else "eager"]


def _check_outputs(args: argparse.Namespace, folders: list[Path]) -> None:
    """Find an output path that will not do now, not after the benchmark."""
    for path in filter(None, (args.json, args.csv)):
        if path.is_dir():
            raise BadInput(f"{path} is a folder; give a file name.")
        if any(path.resolve().is_relative_to(folder.resolve()) for folder in folders):
            raise BadInput(f"{path} is inside the --save folder, which holds only the saved model.")
        path.parent.mkdir(parents=True, exist_ok=True)
    for folder in folders:
        earlier_files(folder)


def _print_modules(chosen: Chosen, batch: int) -> None:
    if isinstance(chosen.model, Path):
        nodes = Counter(node.op_type for node in OnnxFile(chosen.model).model.graph.node)
        print("Nodes:", ", ".join(f"{number} {kind}" for kind, number in nodes.most_common()))
        return
    modules = count(chosen.model, *chosen.inputs(batch)).modules.drop(columns="values")
    print(
        modules.to_string(index=False, formatters=dict.fromkeys(["params", "macs"], "{:,}".format))
    )


def _report(results: Results, folders: dict[int, Path | None]) -> None:
    first = results.rows[0]
    macs = "unknown" if first["macs"] is None else f"{first['macs']:,}"
    print(f"\n{first['params']:,} parameters; {macs} MACs a sample (a MAC is two FLOPs)\n")
    print(table(results, COLUMNS.split()))
    for batch in dict.fromkeys(row["batch"] for row in results.rows):
        if len(results.select(batch=batch)) > 1:
            print(f"Batch {batch}. {recommend(results, batch=batch)}")
    for row in results.select(saved=True):
        folder = folders.get(row["batch"]) or folders[1]
        print(f"Saved {row['label']}. Try it: python {folder}/run.py")
