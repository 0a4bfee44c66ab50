"""`nbhelpers export`, `build` and `find-fault`, which all start from a model's ONNX form."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nbhelpers.benchmarking import faults
from nbhelpers.benchmarking.reference import trial_for
from nbhelpers.benchmarking.subject import Subject
from nbhelpers.cli import model_flags
from nbhelpers.cli.bench_models import Chosen, choose
from nbhelpers.errors import BadInput, BuildFailed, WrongAnswer
from nbhelpers.measuring.results import Results
from nbhelpers.paths import is_stream, write_whole
from nbhelpers.runtimes.build import build_engine
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.ort_runner import OrtRunner, input_spec
from nbhelpers.runtimes.self_test import why_missing
from nbhelpers.runtimes.trt_runner import TrtRunner


def export(args: argparse.Namespace) -> int:
    with _as_onnx(args) as (chosen, subject, path, precision):
        try:
            runner = OrtRunner(path)
        except BuildFailed as error:
            if precision != "bf16":
                raise
            print(f"NOT CHECKED. {error}")
        else:
            _check(chosen, subject, runner, precision)
        file = OnnxFile(path)
        for weights in file.weight_files:
            write_whole(args.out.parent / weights.name, weights.read_bytes())
        write_whole(args.out, path.read_bytes())
    inputs = ", ".join(f"{spec.name} {spec.allowed}" for spec in subject.specs(precision))
    print(f"Wrote {args.out}, in {precision}. Inputs: {inputs}")
    return 0


def build(args: argparse.Namespace) -> int:
    with _as_onnx(args) as (chosen, subject, path, precision):
        specs = [input_spec(value) for value in OnnxFile(path).inputs]
        stated = model_flags.given(args, "batch_size", "batch_range", "range", "inputs")
        for spec in (spec for spec in specs if spec.low[:1] != spec.high[:1] and not stated):
            raise BadInput(
                f"Input {spec.name!r} has the dynamic shape {spec.allowed}. Give its sizes, such "
                "as --batch-range 1,8,32, or --range for other axes too."
            )
        plan = build_engine(path, subject.shapes, workarounds=not args.no_workarounds)
        if reason := why_missing("gpu"):
            print(f"NOT CHECKED, since it cannot run here: {reason}.")
        else:
            _check(chosen, subject, TrtRunner(plan), precision)
    print(f"Wrote {plan.save(args.out)}: {plan}")
    return 0


def find_fault(args: argparse.Namespace) -> int:
    """Exit 0 once there is a verdict, whether or not it is a fault."""
    args.out = args.out or Path("fault.onnx")
    with _as_onnx(args) as (_, subject, path, precision):
        inputs, mended = subject.inputs_for(precision), not args.no_workarounds
        print(faults.find_fault(path, inputs, out=args.out, workarounds=mended))
    return 0


@contextmanager
def _as_onnx(args: argparse.Namespace) -> Iterator[tuple[Chosen, Subject, Path, str]]:
    if args.out.is_dir() or is_stream(args.out):
        raise BadInput(f"{args.out} is a folder or a stream; give a file name.")
    read = (args.file, args.onnx_model, args.model, args.weights, *(args.inputs or ()))
    if args.out.resolve() in (Path(path).expanduser().resolve() for path in read if path):
        raise BadInput(f"{args.out} is what this command reads. Write to another file.")
    chosen = choose(args)
    print(f"Model: {chosen.source}")
    inputs = chosen.inputs(model_flags.batches(args)[0])
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject.of(chosen.model, inputs, chosen.shapes(inputs), "cpu", Path(folder))
        subject.keep_fp32 = args.keep_fp32 or ()
        precision = subject.precisions(args.precision)[-1]
        subject.file_name = args.out.with_suffix(".onnx").name
        yield chosen, subject, subject.onnx(precision), precision


def _check(chosen: Chosen, subject: Subject, runner: OrtRunner | TrtRunner, kind: str) -> None:
    """Raise an error unless the runner agrees with the model that it was made from."""
    try:
        trial, _ = trial_for(subject, None, chosen.further_calls(subject.inputs), Results())
    except BadInput as error:
        if not isinstance(subject.model, Path):
            raise
        print(f"NOT CHECKED, for want of a reference. {error}")
        return
    with torch.no_grad():
        outcome = trial.judge(runner, *subject.inputs_for(kind))
    if outcome["reason"]:
        raise WrongAnswer(f"Nothing was written. {runner.what_ran()}: {outcome['reason']}")
    size = "" if outcome["error"] is None else f", with error {outcome['error']:.1e}"
    print(f"Ran {runner.what_ran()}{size}. Checked on {outcome['checked']}.")
