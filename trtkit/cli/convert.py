"""`nbhelpers export`, `build` and `find-fault`, which all start from a model's ONNX form."""

import argparse
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trtkit.bench import bisect as faults
from trtkit.bench.subject import Subject
from trtkit.bench.subjects import subject_of
from trtkit.bench.variant import Variant
from trtkit.cli import model_flags
from trtkit.deploy.contents import write_plan
from trtkit.deploy.folder import (
    RESERVED,
    is_rebuild,
    rehash_plan,
    require_replaceable,
    require_unread,
)
from trtkit.deploy.save import Candidate
from trtkit.errors import BadInput, BuildFailed, NbhelpersError, WrongAnswer
from trtkit.export.exporters import export_onnx
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.compare import limit_for
from trtkit.measure.results import Results, Row, failed_row
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, like
from trtkit.measure.trial import Trial
from trtkit.models.chosen import Chosen
from trtkit.models.load import calibration, choose, files_read, made_from, require_not_read
from trtkit.paths import atomic_write, is_stream
from trtkit.rewrites.rules import RULES
from trtkit.runtime.builder import build_engine
from trtkit.runtime.capabilities import why_missing
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.runtime.plan import Plan, require_own_metadata
from trtkit.runtime.trt_runner import TrtRunner

NO_CHECK = "To write it unchecked, give --no-check."
NOT_RUN = (
    "As saved, the engine has not run yet, since it was built with no GPU. On the target, "
    "nbhelpers verify or python run.py settles whether it is right."
)


@dataclass
class _Job:
    """The model that the flags name, as an ONNX file in the precision that they ask for."""

    args: argparse.Namespace
    chosen: Chosen
    subject: Subject
    precision: str
    path: Path
    outcome: Row = field(default_factory=Row)  # of the last check
    answer: Any = None  # to the timed input, in that check

    @property
    def tolerance(self) -> float | None:
        return self.subject.tolerance_for(self.precision, self.args.tolerance)

    @cached_property
    def trial(self) -> Trial:
        further = self.chosen.further_calls(self.subject.inputs.examples)
        limits = {"tolerance": self.tolerance, "mismatch": self.args.mismatch}
        return self.subject.trial(Results(), further, score=self.chosen.score, **limits)

    def build(self) -> Plan:
        workarounds = not self.args.no_workarounds
        return build_engine(self.path, self.subject.inputs.shapes, workarounds=workarounds)

    def judge(self, runner: OrtRunner | TrtRunner) -> Row:
        return self.trial.judge(runner, *self.subject.inputs_for(self.precision).call)

    def check(self, runner: OrtRunner | TrtRunner) -> None:
        """Raise an error unless the runner agrees with the reference."""
        print(f"Checking it on {runner.what_ran()}", flush=True)
        try:
            self.outcome = outcome = self.judge(runner)
        except BadInput as error:
            if not self.subject.unchecked:
                raise
            raise BadInput(f"Nothing was written. {error} Give a --reference. {NO_CHECK}") from None
        if outcome["reason"]:
            raise WrongAnswer(f"Nothing was written. {runner.what_ran()}: {outcome['reason']}")
        self.answer = tensors_in(runner(*self.subject.inputs_for(self.precision).call))
        if "gate" in outcome:
            print(f"It keeps {outcome['gate']}, and loses {outcome['drop']:.2f} points.")
        size = "" if outcome["error"] is None else f", with error {outcome['error']:.1e}"
        print(f"It passes{size}. Checked on {outcome['checked']}. {self.subject.unchecked}".strip())

    def check_onnx(self) -> None:
        """Check the ONNX file on the CPU, or refuse it."""
        try:
            runner = OrtRunner(self.path)
        except BuildFailed as error:
            if isinstance(self.chosen.model, Path):
                raise BuildFailed(f"Nothing was written. {error} {NO_CHECK}") from None
            # The exporter checks an FP32 export in its place, or refuses.
            model, inputs = self.subject.as_module().module(self.precision)
            export_onnx(model, inputs, self.path, self.subject.inputs.shapes)
            return
        self.check(runner)

    def check_without_workaround(self, plan: Plan) -> None:
        """Refuse a bare plan that is right only through this package's runner."""
        runner = TrtRunner(plan)
        if not runner.serialize_kernels:
            return
        runner.serialize_kernels = False
        if self.judge(runner)["reason"]:
            raise WrongAnswer(
                "Nothing was written. On this GPU the FP32 plan is wrong when TensorRT runs it "
                "alone, because its kernels overlap. Use --save, whose run.py keeps them in "
                "order, or build with --precision fp16."
            )


def export(args: argparse.Namespace) -> int:
    with _job(args) as job:
        if not args.no_check:
            job.check_onnx()
        for weights in OnnxFile(job.path).weight_files:
            atomic_write(args.out.parent / weights.name, weights.read_bytes())
        atomic_write(args.out, job.path.read_bytes())
    inputs = ", ".join(f"{spec.name} {spec.allowed}" for spec in job.subject.inputs.specs)
    print(f"Wrote {args.out}, in {job.precision}. Inputs: {inputs}")
    return 0


def build(args: argparse.Namespace) -> int:
    rebuilds_folder = bool(args.out and args.file) and is_rebuild(args.file, args.out)
    if args.out:
        require_own_metadata(args.out)
    if args.save:
        require_replaceable(args.save)
        require_unread(args.save, files_read(args))
        if args.out and args.out.resolve() in [(args.save / name).resolve() for name in RESERVED]:
            raise BadInput(f"--save writes {args.out} itself. Leave --out out.")
    with _job(args) as job:
        stated = job.chosen.ranges or model_flags.given(args, "batch_size", "batch_range", "inputs")
        for spec in OnnxFile(job.path).specs:
            if spec.low[:1] != spec.high[:1] and not stated:
                raise BadInput(
                    f"Input {spec.name!r} has the dynamic shape {spec.allowed}. Give its sizes, "
                    "such as --batch-range 1,8,32, or --range for other axes too."
                )
        print("Building the engine", flush=True)
        plan = job.build()
        if reason := why_missing("gpu"):
            is_converted = job.precision != job.subject.precision_for(None)
            if (is_converted or not job.subject.unchecked) and not args.no_check:
                job.check_onnx()
            print(f"The engine is NOT CHECKED, since it cannot run here: {reason}.")
        elif not args.no_check:
            job.check(TrtRunner(plan))
            if args.out and not rebuilds_folder:
                job.check_without_workaround(plan)
        if args.out:
            print(f"Wrote {plan.save(args.out)}: {plan}")
        if rebuilds_folder:
            rehash_plan(args.out.parent)
        if args.save:
            _save(job, plan, has_run=not (reason or args.no_check))
            verify = shlex.join(["nbhelpers", "verify", str(args.save)])
            print(f"Saved {args.save}: {plan}\nOn the machine that will serve it, run: {verify}")
    return 0


def _save(job: _Job, plan: Plan, has_run: bool) -> None:
    source, precision = made_from(job.chosen, job.args), job.precision
    keeper = job.subject.keeper(job.trial, job.args.save, source)
    keeper.caveats += [] if has_run else [NOT_RUN]
    label, reason = Variant("tensorrt", precision).label, "nbhelpers build times nothing"
    fields = job.trial.fields | {"precision": precision, "model": job.chosen.name}
    row = job.outcome | failed_row(label, "tensorrt", reason, device="cuda", **fields)
    row |= {"status": "not timed", "cuda_graph": True}
    tolerance, inputs = job.tolerance, job.subject.inputs_for(precision)
    if "gate" in row and row["excused"]:
        # The stored answer is then this graph's own, and the target will round it another way.
        tolerance = max(tolerance or limit_for(inputs.call[0].dtype), 2 * (row["error"] or 0))
    candidate = Candidate(row, partial(write_plan, plan, job.path), inputs, tolerance)
    keeper.keep_untimed(candidate, job.answer)


def find_fault(args: argparse.Namespace) -> int:
    """Exit 0 once there is a verdict, whether or not it is a fault."""
    args.out = args.out or Path("fault.onnx")
    if args.rules and (model_flags.kind(args) == "onnx" or set(args.rules) - RULES.keys()):
        raise BadInput(f"--rules is for a PyTorch model, and takes any of {list(RULES)}.")
    with _job(args) as job:
        inputs = job.subject.inputs_for(job.precision).call
        if not why_missing("gpu"):
            inputs = _failing_call(job, inputs)
        options: Any = {"tolerance": job.tolerance, "workarounds": not args.no_workarounds}
        options["mismatch"] = args.mismatch
        print(faults.find_fault(job.path, inputs, out=args.out, **options))
    return 0


def _failing_call(job: _Job, timed: Call) -> Call:
    """Build and check the engine as `bench` does, and return the call on which it does worst."""
    try:
        outcome = job.judge(TrtRunner(job.build(), cuda_graph=True))
    except NbhelpersError as error:  # cutting may still find the nodes
        print(f"The whole model fails: {error}")
        return timed
    print(f"The whole model, across its ranges: {outcome['reason'] or 'it passes'}.")
    cases = {case.name: case for case in job.trial.cases()}
    return like(cases[outcome["worst_call"]].inputs, timed) if outcome["reason"] else timed


@contextmanager
def _job(args: argparse.Namespace) -> Iterator[_Job]:
    if args.out:
        if args.out.is_dir() or is_stream(args.out):
            raise BadInput(f"{args.out} is a folder or a stream; give a file name.")
        written = [Path(f"{args.out}{ending}") for ending in ("", ".data", ".json")]
        if args.command == "find-fault":
            written += [args.out.with_suffix(s) for s in (".inputs.npz", ".expected.npz", ".txt")]
        for path in written:
            require_not_read(path, args)
    chosen = choose(args)
    inputs = chosen.inputs(batch := model_flags.batches(args)[0])
    with tempfile.TemporaryDirectory() as folder:
        settings = "cpu", Path(folder), chosen.reference_at(batch), args.keep_fp32 or ()
        subject = subject_of(chosen.model, inputs, chosen.shapes(inputs), *settings)
        subject.check_exports = not getattr(args, "no_check", False)
        subject.calibration = calibration(chosen, args, inputs)
        precision = subject.precision_for(args.precision)
        subject.require_judge(precision, chosen.score is not None or args.tolerance is not None)
        name = args.out.name if args.command == "export" else ""
        print(f"Writing it as ONNX, in {precision}", flush=True)
        path = subject.onnx(precision, getattr(args, "rules", None) or (), name)
        yield _Job(args, chosen, subject, precision, path)
