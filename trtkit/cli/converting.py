"""The steps that `export`, `build` and `find-fault` share, with what they print."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from trtkit.bench.conversion import Conversion
from trtkit.cli.loading import (
    describe_inputs,
    files_read,
    model_from_flags,
    require_not_read,
    score_from_flags,
)
from trtkit.deploy.folder import RESERVED, require_replaceable, require_unread
from trtkit.errors import BadInput, BuildFailed, WrongAnswer
from trtkit.export.exporters import export_onnx
from trtkit.measure.memory import frozen_heap
from trtkit.models.torch_model import TorchModel
from trtkit.paths import is_stream
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.runtime.trt_runner import TrtRunner

NO_CHECK = "To write it unchecked, give --no-check."


def require_free_outputs(args: argparse.Namespace, suffixes: Sequence[str] = ()) -> None:
    """Refuse an --out or a --save that would destroy something, before any work is done.

    Args:
        args: The parsed flags.
        suffixes: Those of other files that the command writes, named after --out.

    Raises:
        BadInput: If an output is a folder, an input, or a file that the other output writes.
    """
    if args.save:
        require_replaceable(args.save)
        require_unread(args.save, files_read(args))
    if not args.out:
        return
    if args.save and args.out.resolve() in [(args.save / name).resolve() for name in RESERVED]:
        raise BadInput(f"--save writes {args.out} itself. Leave --out out.")
    if args.out.is_dir() or is_stream(args.out):
        raise BadInput(f"{args.out} is a folder or a stream; give a file name.")
    beside = [args.out.with_suffix(suffix) for suffix in suffixes]
    for path in (args.out, Path(f"{args.out}.data"), Path(f"{args.out}.json"), *beside):
        require_not_read(path, args)


@contextmanager
def converted(
    args: argparse.Namespace,
    *,
    on_gpu: bool = False,
    rules: Sequence[str] = (),
    file_name: str = "",
) -> Iterator[Conversion]:
    """Load the model that the flags name, and write it as ONNX in their precision.

    Args:
        args: The parsed flags.
        on_gpu: Whether the result will be checked on a GPU. The reference then runs there too.
        rules: Rewrite rules to apply first.
        file_name: The file's name, after which external weights are named too.

    Yields:
        The conversion, whose file lasts until the block ends.
    """
    model = model_from_flags(args, device="cpu", task_shapes=True)
    score = score_from_flags(args, model)
    precision = model.precision_for(args.precision)
    if args.no_check:
        model = replace(model, check_exports=False)
    elif on_gpu:
        model = replace(model, reference_device="cuda")
    elif precision in ("fp16", "bf16") and args.command != "find-fault":
        # On a CPU, ONNX Runtime computes FP16 in FP32, so only the exporter can see an overflow.
        model = replace(model, check_exports=True)
    can_judge = score is not None or args.tolerance is not None
    model.require_quantization_inputs(precision, can_judge=can_judge)
    print(f"Inputs: {describe_inputs(model)}")
    print(f"Writing it as ONNX, in {precision}", flush=True)
    with closing(model), frozen_heap():
        yield Conversion(
            model=model,
            precision=precision,
            path=model.onnx(precision, rules, file_name),
            tolerance=model.tolerance_for(precision, args.tolerance),
            mismatch=args.mismatch,
            score=score,
        )


def check(conversion: Conversion, runner: OrtRunner | TrtRunner) -> None:
    """Check a runner against the reference, and print how it did.

    Raises:
        WrongAnswer: If it does not agree.
        BadInput: If the reference does not run.
    """
    unchecked = conversion.model.unchecked
    print(f"Checking it on {runner.what_ran()}", flush=True)
    try:
        outcome = conversion.judge(runner)
    except BadInput as error:
        if not unchecked:
            raise
        raise BadInput(f"Nothing was written. {error} Give a --reference. {NO_CHECK}") from None
    if outcome["reason"]:
        raise WrongAnswer(f"Nothing was written. {runner.what_ran()}: {outcome['reason']}")
    conversion.accept(runner, outcome)
    if "gate" in outcome:
        print(f"It keeps {outcome['gate']}, and loses {outcome['drop']:.2f} points.")
    error_size = "" if outcome["error"] is None else f", with error {outcome['error']:.1e}"
    print(f"It passes{error_size}. Checked on {outcome['checked']}. {unchecked}".strip())


def check_onnx(conversion: Conversion) -> None:
    """Check the ONNX file on the CPU.

    Raises:
        WrongAnswer: If it does not agree with the reference.
        BuildFailed: If it cannot be checked.
    """
    model = conversion.model
    try:
        runner = OrtRunner(conversion.path)
    except BuildFailed as error:
        if not isinstance(model, TorchModel):
            raise BuildFailed(f"Nothing was written. {error} {NO_CHECK}") from None
        if not model.exporter_checks:  # it has other ways to check a file, or refuses it
            module, call = model.converted(conversion.precision)
            export_onnx(module, call, conversion.path, model.inputs.shapes)
        return
    check(conversion, runner)
