"""`nbhelpers bench`: a thin shell over `nbhelpers.benchmark`."""

import argparse
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path

from trtkit import machine
from trtkit.bench.benchmark import benchmark_model, choose_device
from trtkit.bench.recommendation import recommend
from trtkit.bench.saving import source_of
from trtkit.cli import model_flags
from trtkit.cli.bench_flags import GPU_REPETITIONS, fault_command
from trtkit.cli.loading import (
    describe_inputs,
    files_read,
    model_from_flags,
    require_not_read,
    score_from_flags,
)
from trtkit.deploy.contents import source_in_words
from trtkit.deploy.folder import RESERVED, require_replaceable, require_unread
from trtkit.error_hints import explain
from trtkit.errors import BadInput, NbhelpersError
from trtkit.export.calls import Flat
from trtkit.measure.complexity import count
from trtkit.measure.metrics import Score
from trtkit.measure.reports import report
from trtkit.measure.results import Results
from trtkit.measure.rows import Row, passed
from trtkit.measure.tables import caveat, table
from trtkit.models.classifiers import find_model, model_names
from trtkit.models.model import Model
from trtkit.models.onnx_model import OnnxModel
from trtkit.paths import is_stream
from trtkit.runtime.ort_runner import has_provider

COLUMNS = [
    "precision",
    "median_ms",
    "p99_ms",
    "speedup",
    "saved_ms",
    "per_second",
    "memory_mb",
    "build_s",
    "error",
    "ran",
]
CPU_SECONDS = 2.0  # for each variant's timing, unless --repetitions is given


class _Journal(Results):
    """Results that are written out after every row, so that a crash loses no finished one."""

    json_path: Path | None = None
    csv_path: Path | None = None

    def add(self, row: Row) -> None:
        super().add(row)
        self.write(streams_too=False)

    def write(self, *, streams_too: bool) -> None:
        """Write the files. A stream can be written only once, so it waits for the last call."""
        for path, save in ((self.json_path, self.save), (self.csv_path, self.save_csv)):
            if path and (streams_too or not is_stream(path)):
                save(path)


def bench(args: argparse.Namespace) -> int:
    """Run the command.

    Args:
        args: The parsed flags.

    Returns:
        0 if every row passed and every save succeeded, and otherwise 1.
    """
    if args.list_models:
        print("\n".join(model_names()))
        return 0
    if args.find_model is not None:
        print("\n".join(find_model(args.find_model)))
        return 0
    outputs = {str(path) for path in (args.json, args.csv, args.report)}
    stdout_is_taken = bool(outputs & {"-", "/dev/stdout"})
    with redirect_stdout(sys.stderr if stdout_is_taken else sys.stdout):
        return _bench(args)


def _bench(args: argparse.Namespace) -> int:
    batches: list[int | None] = [*model_flags.batch_sizes(args)] or [None]
    folders = _save_folders(args.save, batches)
    _require_free_outputs(args, list(folders.values()))
    model = model_from_flags(args, device=choose_device(args.device), task_shapes=False)
    score = score_from_flags(args, model)
    if args.verbose:
        _print_modules(model)
    if args.all and model.device == "cuda" and not has_provider("cuda"):
        fix = machine.onnxruntime_gpu_command()
        print(f"ONNX Runtime is left out: this build has no GPU provider. Run: {fix}")

    source = source_of(model, args.command_line)
    results = _Journal(notes={"source": model.description, "made_from": source}, echo=True)
    results.json_path = args.json
    results.csv_path = args.csv
    problems = []
    saved = {}
    for batch in batches:
        rows_before = len(results.rows)
        try:
            at_batch = model.at_batch(batch or model.batch)
            _bench_one_batch(at_batch, args, score, folders.get(batch), results)
        except NbhelpersError as error:  # one batch size may not fit where the others do
            problems.append(f"batch {batch}: {error}" if len(batches) > 1 else str(error))
        for row in results.rows[rows_before:]:
            if row.get("saved"):
                saved[folders[batch]] = row["label"]

    for row in results.rows:
        if row["status"] == "wrong" and row["backend"] == "tensorrt":
            row["reason"] += f". To find the nodes, run: {fault_command(args, row)}"
        if "save_error" in row:
            problems.append(f"{row['label']} was not saved. {row['save_error']}")
    if results.rows:
        results.write(streams_too=True)
        _print_outcome(results, saved)
        if args.report:
            report(results, args.report, [*_advice(results), source_in_words(source)])
    for problem in problems:
        print(f"nbhelpers bench: {problem}", file=sys.stderr)
    return 0 if all(map(passed, results.rows)) and not problems else 1


def _bench_one_batch(
    model: Model,
    args: argparse.Namespace,
    score: Score | None,
    folder: Path | None,
    results: Results,
) -> None:
    print(f"Inputs: {describe_inputs(model)}")
    print("Running the reference, then building, timing and checking each backend", flush=True)
    repetitions = args.repetitions
    if repetitions is None and model.device == "cuda":
        repetitions = GPU_REPETITIONS
    benchmark_model(
        model,
        backends=_backends(args),
        precision=args.precision,
        repetitions=repetitions,
        seconds=CPU_SECONDS if repetitions is None else 0.5,
        tolerance=args.tolerance,
        mismatch=args.mismatch,
        score=score,
        search_seconds=args.search_seconds,
        exact=not args.approximate,
        save=folder,
        results=results,
        command=args.command_line,
    )


def _backends(args: argparse.Namespace) -> list[str] | None:
    if args.all:
        return None
    named = args.backend or []
    is_onnx_file = model_flags.kind(args) == "onnx"
    if args.tensorrt and args.onnx:
        return ["onnxruntime-tensorrt", *named]
    if args.tensorrt:
        return ["tensorrt" if is_onnx_file else "torch-tensorrt", *named]
    if args.onnx:
        return ["onnxruntime", *named]
    return named or ["onnxruntime" if is_onnx_file else "eager"]


def _save_folders(save: Path | None, batches: list[int | None]) -> dict[int | None, Path]:
    if save is None:
        return {}
    if len(batches) == 1:
        return {batches[0]: save}
    return {batch: save / f"batch-{batch}" for batch in batches}


def _require_free_outputs(args: argparse.Namespace, folders: list[Path]) -> None:
    """Find an output path that will not do now, not after the benchmark."""
    resolved_folders = [folder.resolve() for folder in folders]
    for path in (args.json, args.csv, args.report):
        if path is None:
            continue
        if path.is_dir():
            raise BadInput(f"{path} is a folder; give a file name.")
        require_not_read(path, args)
        if path.name in RESERVED and path.resolve().parent in resolved_folders:
            raise BadInput(f"--save writes {path} itself. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
    for folder in folders:
        require_replaceable(folder)
        require_unread(folder, files_read(args))


def _print_modules(model: Model) -> None:
    if isinstance(model, OnnxModel):
        nodes = Counter(node.op_type for node in model.onnx_file.model.graph.node)
        print("Nodes:", ", ".join(f"{number} {kind}" for kind, number in nodes.most_common()))
        return
    example = model.example
    try:
        flat = Flat(model.as_torch().module, example)
        work = count(flat, *model.name_inputs(example).values())
    except Exception as error:  # the user's own code
        raise BadInput(f"The model does not run on these inputs. {explain(error)}") from error
    modules = work.modules.drop(columns="values")
    modules["module"] = modules["module"].str.removeprefix("model.")
    with_commas = {"params": "{:,}".format, "macs": "{:,}".format}
    print(modules.to_string(index=False, formatters=with_commas))


def _advice(results: Results) -> list[str]:
    batches = dict.fromkeys(row["batch"] for row in results.rows)
    compared = [batch for batch in batches if len(results.select(batch=batch)) > 1]
    return [f"Batch {batch}. {recommend(results, batch=batch)}" for batch in compared]


def _print_outcome(results: Results, saved: Mapping[Path, str]) -> None:
    first = results.rows[0]
    macs = "unknown" if first.get("macs") is None else f"{first['macs']:,}"
    print(f"\n{first['params']:,} parameters; {macs} MACs a sample (a MAC is two FLOPs)\n")
    print(table(results, COLUMNS))
    for line in (*_advice(results), caveat(results)):
        if line:
            print(line)
    for folder, label in saved.items():
        print(f"Saved {label}. Try it: {shlex.join(['python', str(folder / 'run.py')])}")
