"""The flags of `nbhelpers bench`, and which of them do not go together."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trtkit.cli import model_flags
from trtkit.cli.model_flags import amount, given, path, size, spelled

if TYPE_CHECKING:
    from trtkit.measure.rows import Row

GPU_REPETITIONS = 100
BLOCK_SIZES = {
    "embed_dim": "embedding width (192)",
    "expansion": "how much wider the MLP is (1)",
    "patch_size": "side of a patch (16)",
    "num_heads": "attention heads (1)",
    "reduction_factor": "how much narrower the attention is inside (1)",
}
TOY_SETTINGS = (*BLOCK_SIZES, "layer_norm", "group", "separable", "residual")


def add(parser: argparse.ArgumentParser) -> None:
    """Add all of the command's flags to its parser."""
    parser.usage = "%(prog)s --model NAME [--inputs FILE] [--all] [--save DIR] [other flags]"
    model_flags.add(parser)
    _add_own(parser)


def _add_own(parser: argparse.ArgumentParser) -> None:
    model_flags.add_accuracy(parser)
    _add_backends(parser)
    _add_outputs(parser)
    flag = parser.add_argument_group("looking up a name").add_argument
    flag("--list-models", action="store_true", help="list the names that --model takes")
    flag("--find-model", metavar="NAME", help="look a name up; exit 1 with near matches if absent")
    _add_toy_models(parser)


def _add_backends(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("backends (the reference always runs first)").add_argument
    flag("--all", action="store_true", help="every backend that this machine can run")
    flag("--backend", action="append", metavar="NAME", help="any, by name: tensorrt+tuned:fp16")
    flag("--search-seconds", type=amount, default=240, metavar="S", help="for +tuned (240)")
    flag("--approximate", action="store_true", help="+tuned may use rules that are not exact")
    flag("--onnx", action="store_true", help="ONNX Runtime")
    flag(
        "--tensorrt",
        action="store_true",
        help="Torch-TensorRT in FP16; with --onnx, ONNX Runtime's TensorRT provider where it "
        "loads, else the ONNX model through TensorRT directly",
    )
    flag("--device", choices=("cuda", "cpu"), help="default: cuda where there is a GPU")
    flag(
        "--repetitions",
        type=size,
        metavar="N",
        help=f"timed calls ({GPU_REPETITIONS} on a GPU, and two seconds' worth on a CPU)",
    )


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("output").add_argument
    flag("--save", metavar="DIR", type=path, help="keep the fastest that passed, and run.py")
    flag("--report", metavar="FILE", type=path, help="write a report: .html, or else Markdown")
    flag("--json", metavar="FILE", type=path, help="write a results file; - is standard output")
    flag("--csv", metavar="FILE", type=path, help="write the rows for a spreadsheet")
    flag("--verbose", action="store_true", help="MACs and output shape of each module")


def _add_toy_models(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("toy models (with no --model, a small CNN)").add_argument
    flag("--group", type=size, metavar="N", nargs="?", const=4, help="CNN: groups (1; alone, 4)")
    flag("--separable", action="store_true", help="CNN: depthwise-separable convolutions")
    flag("--residual", action="store_true", help="both: add shortcuts")
    flag("--attention", action="store_true", help="one transformer block in place of the CNN")
    for name, meaning in BLOCK_SIZES.items():
        flag(spelled(name), type=size, metavar="N", help=f"block: {meaning}")
    flag("--layer-norm", action="store_true", help="block: normalize before each half")


def fault_command(args: argparse.Namespace, row: Row) -> str:
    """Write the `find-fault` command for a wrong row.

    Args:
        args: The parsed flags of `bench`.
        row: The row.

    Returns:
        The same command line less `bench`'s own flags, with the row's precision, batch and rules.
    """
    if model_flags.kind(args) == "toy":
        return "nbhelpers.find_fault, on the model's ONNX file"
    dropped = argparse.ArgumentParser(allow_abbrev=False)
    _add_own(dropped)
    dropped.add_argument("--precision")
    _, words = dropped.parse_known_args(shlex.split(args.command_line)[2:])
    if row["precision"] in model_flags.PRECISIONS:
        words += ["--precision", str(row["precision"])]
    if len(model_flags.batch_sizes(args)) > 1:
        words += ["--batch-size", str(row["batch"])]  # the last one counts
    if row.get("rules"):
        words += ["--rules", *row["rules"]]
    return shlex.join(["nbhelpers", "find-fault", *words])


def conflicts(args: argparse.Namespace) -> Iterator[str]:
    """Yield what is wrong with this set of flags, if anything."""
    sources = given(args, "model", "attention", "list_models", "find_model")
    if len(sources) > 1:
        yield f"{' and '.join(sources)} cannot be used together"
    block_flags = given(args, *BLOCK_SIZES, "layer_norm")
    if block_flags and not args.attention:
        yield f"{', '.join(block_flags)}: only with --attention"
    cnn_flags = given(args, "group", "separable")
    if cnn_flags and sources:
        yield f"{', '.join(cnn_flags)}: only for the small CNN, not with {sources[0]}"
    if args.residual and args.model:
        yield "--residual: only for built-in models"
    if args.all and given(args, "onnx", "tensorrt", "backend"):
        yield "--all already includes --onnx, --tensorrt and every --backend"
    if args.tensorrt and args.device == "cpu":
        yield "--tensorrt cannot run with --device cpu"
    if args.attention and (args.patch_size or 16) > (args.image_size or 224):
        yield "--patch-size is larger than --image-size"
    read = (args.weights, args.reference, *(args.inputs or ()))
    written = (args.json, args.csv, args.report, args.save)
    files = [path(file).resolve() for file in (*read, *written) if file]
    if len(set(files)) < len(files):
        yield "each file that is read or written needs its own path"
    yield from model_flags.conflicts(args)
