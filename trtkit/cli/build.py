"""`nbhelpers build`: a TensorRT plan, or a folder that runs one."""

import argparse
import shlex
from functools import partial

from trtkit.bench.conversion import Conversion
from trtkit.cli import model_flags
from trtkit.cli.converting import check, check_onnx, converted, require_free_outputs
from trtkit.deploy.contents import write_plan
from trtkit.deploy.folder import is_rebuild, rehash_plan
from trtkit.errors import BadInput, WrongAnswer
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime.builder import build_engine
from trtkit.runtime.capabilities import why_missing
from trtkit.runtime.plan import Plan, require_own_metadata
from trtkit.runtime.trt_runner import TrtRunner

NOT_RUN = (
    "As saved, the engine has not run yet, since it was built with no GPU or with --no-check. On "
    "the target, nbhelpers verify or python run.py settles whether it is right."
)


def build(args: argparse.Namespace) -> int:
    """Run the command.

    Args:
        args: The parsed flags.

    Returns:
        The exit status.
    """
    rebuilds_folder = bool(args.out and args.file) and is_rebuild(args.file, args.out)
    if args.out:
        require_own_metadata(args.out)
    require_free_outputs(args)
    no_gpu_because = why_missing("gpu")
    with converted(args, on_gpu=not no_gpu_because) as conversion:
        _require_stated_batch(conversion, args)
        print("Building the engine", flush=True)
        shapes = conversion.model.inputs.shapes
        plan = build_engine(conversion.path, shapes, workarounds=not args.no_workarounds)
        if no_gpu_because:
            if _onnx_has_a_reference(conversion) and not args.no_check:
                check_onnx(conversion)
            print(f"The engine is NOT CHECKED, since it cannot run here: {no_gpu_because}.")
        elif not args.no_check:
            check(conversion, TrtRunner(plan))
            if args.out and not rebuilds_folder:
                _check_without_workaround(conversion, plan)
        if args.out:
            print(f"Wrote {plan.save(args.out)}: {plan}")
        if rebuilds_folder:
            rehash_plan(args.out.parent)
        if args.save:
            _save_folder(conversion, plan, args, has_run=not (no_gpu_because or args.no_check))
    return 0


def _require_stated_batch(conversion: Conversion, args: argparse.Namespace) -> None:
    """Refuse to fix a dynamic batch at a size that nobody chose."""
    if conversion.model.ranges or model_flags.given(args, "batch_size", "batch_range", "inputs"):
        return
    for spec in OnnxFile(conversion.path).specs:
        if spec.low[:1] != spec.high[:1]:
            raise BadInput(
                f"Input {spec.name!r} has the dynamic shape {spec.allowed}. Give its sizes, "
                "such as --batch-range 1,8,32, or --range for other axes too."
            )


def _onnx_has_a_reference(conversion: Conversion) -> bool:
    """A file that came with no reference can still be compared with its own converted form."""
    model = conversion.model
    return not model.unchecked or conversion.precision != model.precision


def _check_without_workaround(conversion: Conversion, plan: Plan) -> None:
    """Refuse a bare plan that is right only through this package's runner."""
    runner = TrtRunner(plan)
    if not runner.serialize_kernels:
        return
    print("Checking it as TensorRT alone would run it", flush=True)
    runner.serialize_kernels = False
    if conversion.judge(runner)["reason"]:
        raise WrongAnswer(
            "Nothing was written. On this GPU the FP32 plan is wrong when TensorRT runs it "
            "alone, because its kernels overlap. Use --save, whose run.py keeps them in "
            "order, or build with --precision fp16."
        )


def _save_folder(
    conversion: Conversion, plan: Plan, args: argparse.Namespace, *, has_run: bool
) -> None:
    print(f"Saving {args.save}", flush=True)
    conversion.save(
        args.save,
        partial(write_plan, plan, conversion.path),
        backend="tensorrt",
        command=args.command_line,
        caveats=[] if has_run else [NOT_RUN],
    )
    verify = shlex.join(["nbhelpers", "verify", str(args.save)])
    print(f"Saved {args.save}: {plan}\nOn the machine that will serve it, run: {verify}")
