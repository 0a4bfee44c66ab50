"""The flags of `nbhelpers bench`, and which of them do not go together."""

import argparse
import shlex
from collections.abc import Mapping
from typing import Any

from trtkit.cli import model_flags
from trtkit.cli.model_flags import amount, given, path, size, spelled

BLOCK_SIZES = {
    "embed_dim": "embedding width (192)",
    "expansion": "how much wider the MLP is (1)",
    "patch_size": "side of a patch (16)",
    "num_heads": "attention heads (1)",
    "reduction_factor": "how much narrower the attention is inside (1)",
}


def add(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model NAME [--inputs FILE] [--all] [--save DIR] [other flags]"
    model_flags.add(parser)
    _add_own(parser)


def _add_own(parser: argparse.ArgumentParser) -> None:
    model_flags.add_accuracy(parser)
    flag = parser.add_argument_group("back ends (the reference always runs first)").add_argument
    flag("--all", action="store_true", help="every back end that this machine can run")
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
    flag("--repetitions", type=size, default=100, metavar="N", help="timed calls (100)")

    flag = parser.add_argument_group("output").add_argument
    flag("--save", metavar="DIR", type=path, help="keep the fastest that passed, and run.py")
    flag("--report", metavar="FILE", type=path, help="write a report: .html, or else Markdown")
    flag("--json", metavar="FILE", type=path, help="write a results file; - is standard output")
    flag("--csv", metavar="FILE", type=path, help="write the rows for a spreadsheet")
    flag("--verbose", action="store_true", help="MACs and output shape of each module")

    flag = parser.add_argument_group("looking up a name").add_argument
    flag("--list-models", action="store_true", help="list the names that --model takes")
    flag("--find-model", metavar="NAME", help="look a name up; exit 1 with near matches if absent")

    flag = parser.add_argument_group("toy models (with no --model, a small CNN)").add_argument
    flag("--group", type=size, metavar="N", nargs="?", const=4, help="CNN: groups (1; alone, 4)")
    flag("--separable", action="store_true", help="CNN: depthwise-separable convolutions")
    flag("--residual", action="store_true", help="both: add shortcuts")
    flag("--attention", action="store_true", help="one transformer block in place of the CNN")
    for name, meaning in BLOCK_SIZES.items():
        flag(spelled(name), type=size, metavar="N", help=f"block: {meaning}")
    flag("--layer-norm", action="store_true", help="block: normalise before each half")


def fault_command(args: argparse.Namespace, row: Mapping[str, Any]) -> str:
    """Return the `find-fault` command for a row: the same command line, less `bench`'s flags."""
    if not model_flags.kind(args):
        return "nbhelpers.find_fault, on the model's ONNX file"
    _add_own(own := argparse.ArgumentParser(allow_abbrev=False))
    own.add_argument("--precision")
    _, words = own.parse_known_args(shlex.split(args.command_line)[2:])
    if row["precision"] in model_flags.PRECISIONS:
        words += ["--precision", row["precision"]]
    if len(model_flags.batches(args)) > 1:
        words += ["--batch-size", str(row["batch"])]  # the last one counts
    if row.get("rules"):
        words += ["--rules", *row["rules"]]
    return shlex.join(["nbhelpers", "find-fault", *words])


def conflict(args: argparse.Namespace) -> str | None:
    """Return what is wrong with this set of flags, if anything."""
    sources = given(args, "model", "onnx_model", "attention", "list_models", "find_model")
    block, cnn = given(args, *BLOCK_SIZES, "layer_norm"), given(args, "group", "separable")
    read = (args.onnx_model, args.weights, args.reference, *(args.inputs or ()))
    written = (args.json, args.csv, args.report, args.save)
    files = [path(file).resolve() for file in (*read, *written) if file]
    rules = [
        (len(sources) > 1, f"{' and '.join(sources)} cannot be used together"),
        (block and not args.attention, f"{', '.join(block)}: only with --attention"),
        (cnn and sources, f"{', '.join(cnn)}: only for the small CNN, not with {''.join(sources)}"),
        (args.residual and (args.model or args.onnx_model), "--residual: only for built-in models"),
        (
            args.all and given(args, "onnx", "tensorrt", "backend"),
            "--all already includes --onnx, --tensorrt and every --backend",
        ),
        (args.tensorrt and args.device == "cpu", "--tensorrt cannot run with --device cpu"),
        (
            args.attention and (args.patch_size or 16) > (args.image_size or 224),
            "--patch-size is larger than --image-size",
        ),
        (len(set(files)) < len(files), "each file that is read or written needs its own path"),
    ]
    found = (message for broken, message in rules if broken)
    return next(found, None) or model_flags.conflict(args)
