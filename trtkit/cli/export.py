"""`nbhelpers export`: a checked ONNX file, or a folder that runs it on a CPU."""

import argparse
import shlex
from functools import partial
from pathlib import Path

from trtkit.bench.conversion import Conversion
from trtkit.cli.converting import check, check_onnx, converted, require_free_outputs
from trtkit.cli.loading import describe_inputs
from trtkit.deploy.contents import write_onnx_runtime
from trtkit.errors import BuildFailed
from trtkit.export.onnx_file import OnnxFile
from trtkit.paths import atomic_write
from trtkit.runtime.ort_runner import OrtRunner

NOT_CHECKED = (
    "It was saved with --no-check. nbhelpers verify or python run.py settles whether it is right."
)


def export(args: argparse.Namespace) -> int:
    """Run the command.

    Args:
        args: The parsed flags.

    Returns:
        The exit status.
    """
    require_free_outputs(args)
    with converted(args, file_name=args.out.name if args.out else "") as conversion:
        if args.save:
            _save_folder(conversion, args)
        elif not args.no_check:
            check_onnx(conversion)
        if args.out:
            _write_file(conversion, args.out)
    return 0


def _save_folder(conversion: Conversion, args: argparse.Namespace) -> None:
    try:
        runner = OrtRunner(conversion.path)
    except BuildFailed as error:
        raise BuildFailed(
            f"Nothing was written, since the folder would not run on a CPU. {error} "
            "Give --out alone, or use nbhelpers build."
        ) from None
    if not args.no_check:
        check(conversion, runner)
    print(f"Saving {args.save}", flush=True)
    conversion.save(
        args.save,
        partial(write_onnx_runtime, conversion.path),
        backend="onnxruntime",
        command=args.command_line,
        caveats=[NOT_CHECKED] if args.no_check else [],
    )
    verify = shlex.join(["nbhelpers", "verify", str(args.save)])
    print(f"Saved {args.save}, for ONNX Runtime on a CPU. Try it: {verify}")


def _write_file(conversion: Conversion, out: Path) -> None:
    for weights in OnnxFile(conversion.path).weight_files:
        atomic_write(out.parent / weights.name, weights.read_bytes())
    atomic_write(out, conversion.path.read_bytes())
    print(f"Wrote {out}, in {conversion.precision}. Inputs: {describe_inputs(conversion.model)}")
