"""`nbhelpers bench`: a thin shell over `nbhelpers.benchmark`."""

import argparse
import shlex
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from trtkit import machine
from trtkit.bench.benchmark import benchmark, recommend
from trtkit.cli import model_flags
from trtkit.cli.bench_flags import fault_command
from trtkit.deploy.contents import source_in_words
from trtkit.deploy.folder import RESERVED, require_replaceable, require_unread
from trtkit.error_hints import explain
from trtkit.errors import BadInput, NbhelpersError
from trtkit.export.calls import Flat, name_inputs
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.complexity import count
from trtkit.measure.reports import report
from trtkit.measure.results import Results, Row, passed
from trtkit.measure.tables import caveat, table
from trtkit.models import classifiers as zoo
from trtkit.models.chosen import Chosen
from trtkit.models.load import calibration, choose, files_read, made_from, require_not_read
from trtkit.paths import is_stream
from trtkit.runtime.ort_runner import has_provider

COLUMNS = "precision median_ms p99_ms speedup saved_ms per_second memory_mb build_s error ran"


class _Journal(Results):
    """Results that are written out after every row, so that a crash loses no finished one."""

    args: argparse.Namespace

    def add(self, row: Row) -> None:
        super().add(row)
        self.write(last=False)

    def write(self, last: bool) -> None:
        for path, save in ((self.args.json, self.save), (self.args.csv, self.save_csv)):
            if path and (last or not is_stream(path)):
                save(path)


def bench(args: argparse.Namespace) -> int:
    if args.list_models or args.find_model is not None:
        print(*zoo.model_names() if args.list_models else zoo.find_model(args.find_model), sep="\n")
        return 0
    taken = {"-", "/dev/stdout"} & {str(path) for path in (args.json, args.csv, args.report)}
    with redirect_stdout(sys.stderr if taken else sys.stdout):
        return _bench(args)


def _bench(args: argparse.Namespace) -> int:
    batches = model_flags.batches(args)
    folders = {
        b: args.save and (args.save / f"batch-{b}" if batches[1:] else args.save) for b in batches
    }
    _check_outputs(args, [folder for folder in folders.values() if folder])
    chosen = choose(args)
    if args.verbose:
        _print_modules(chosen, batches[0])
    if args.all and args.device != "cpu" and machine.gpu() and not has_provider("cuda"):
        fix = machine.onnxruntime_gpu_command()
        print(f"ONNX Runtime is left out: this build has no GPU provider. Run: {fix}")

    notes: dict[str, Any] = {"source": chosen.source, "made_from": made_from(chosen, args)}
    results = _Journal(notes=notes, echo=True)
    results.args, problems, saved = args, [], []
    same = "precision device repetitions tolerance mismatch search_seconds"
    options: Any = {name: getattr(args, name) for name in same.split()}
    options |= {"keep_fp32": args.keep_fp32 or (), "score": chosen.score}
    options["exact"] = not args.approximate
    for batch in batches:
        done = len(results.rows)
        try:
            inputs = chosen.inputs(batch)
            benchmark(
                chosen.model,
                inputs,
                name=chosen.name,
                backends=_backends(args),
                shapes=chosen.shapes(inputs),
                check_inputs=chosen.further_calls(inputs),
                reference=chosen.reference_at(batch),
                calibration=calibration(chosen, args, inputs),
                save=folders[batch],
                results=results,
                **options,
            )
        except NbhelpersError as error:  # one batch size may not fit where the others do
            problems.append(f"batch {batch}: {error}" if batches[1:] else str(error))
        saved += [(row, folders[batch]) for row in results.rows[done:] if row.get("saved")]
    for row in results.rows:
        if row["status"] == "wrong" and row["backend"] == "tensorrt":
            row["reason"] += f". To find the nodes, run: {fault_command(args, row)}"
        if "save_error" in row:
            problems.append(f"{row['label']} was not saved. {row['save_error']}")
    if results.rows:
        results.write(last=True)
        _print_outcome(results, saved)
        if args.report:
            report(results, args.report, [*_advice(results), source_in_words(notes["made_from"])])
    for problem in problems:
        print(f"nbhelpers bench: {problem}", file=sys.stderr)
    return 0 if all(map(passed, results.rows)) and not problems else 1


def _backends(args: argparse.Namespace) -> list[str] | None:
    named, is_file = args.backend or [], model_flags.kind(args) == "onnx"
    if args.all:
        return None
    if args.tensorrt and args.onnx:
        return ["onnxruntime-tensorrt", *named]
    if args.tensorrt:
        return ["tensorrt" if is_file else "torch-tensorrt", *named]
    if args.onnx:
        return ["onnxruntime", *named]
    return named or ["onnxruntime" if is_file else "eager"]


def _check_outputs(args: argparse.Namespace, folders: list[Path]) -> None:
    """Find an output path that will not do now, not after the benchmark."""
    for path in filter(None, (args.json, args.csv, args.report)):
        if path.is_dir():
            raise BadInput(f"{path} is a folder; give a file name.")
        require_not_read(path, args)
        if path.name in RESERVED and path.resolve().parent in map(Path.resolve, folders):
            raise BadInput(f"--save writes {path} itself. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
    for folder in folders:
        require_replaceable(folder)
        require_unread(folder, files_read(args))


def _print_modules(chosen: Chosen, batch: int | None) -> None:
    if isinstance(chosen.model, Path):
        nodes = Counter(node.op_type for node in OnnxFile(chosen.model).model.graph.node)
        print("Nodes:", ", ".join(f"{number} {kind}" for kind, number in nodes.most_common()))
        return
    inputs = chosen.inputs(batch)
    try:
        work = count(Flat(chosen.model, inputs), *name_inputs(chosen.model, inputs).values())
    except Exception as error:  # the user's own code
        raise BadInput(f"The model does not run on these inputs. {explain(error)}") from error
    modules = work.modules.drop(columns="values")
    modules["module"] = modules["module"].str.removeprefix("model.")
    print(
        modules.to_string(index=False, formatters=dict.fromkeys(["params", "macs"], "{:,}".format))
    )


def _advice(results: Results) -> list[str]:
    batches = dict.fromkeys(row["batch"] for row in results.rows)
    raced = [batch for batch in batches if len(results.select(batch=batch)) > 1]
    return [f"Batch {batch}. {recommend(results, batch=batch)}" for batch in raced]


def _print_outcome(results: Results, saved: list[tuple[Row, Any]]) -> None:
    first = results.rows[0]
    macs = "unknown" if first.get("macs") is None else f"{first['macs']:,}"
    print(f"\n{first['params']:,} parameters; {macs} MACs a sample (a MAC is two FLOPs)\n")
    print(table(results, COLUMNS.split()), *_advice(results), sep="\n")
    if text := caveat(results):
        print(text)
    for row, folder in saved:
        print(f"Saved {row['label']}. Try it: {shlex.join(['python', str(folder / 'run.py')])}")
