"""The flags of `nbhelpers bench`, and which of them do not go together."""

import argparse
import math

from nbhelpers.cli import model_flags
from nbhelpers.cli.model_flags import given, path, size, spelled

BLOCK_SIZES = {
    "embed_dim": "embedding width (192)",
    "expansion": "how much wider the MLP is (1)",
    "patch_size": "side of a patch (16)",
    "num_heads": "attention heads (1)",
    "reduction_factor": "how much narrower the attention is inside (1)",
}


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def add(parser: argparse.ArgumentParser) -> None:
    flag = model_flags.add(parser, "the model (default: a small CNN)")
    flag("--attention", action="store_true", help="one transformer block")
    flag("--list-models", action="store_true", help="list the names that --model takes")
    flag("--find-model", metavar="NAME", help="look a name up; exit 1 with near matches if absent")

    flag = parser.add_argument_group("the small CNN and the transformer block").add_argument
    flag("--group", type=size, metavar="N", nargs="?", const=4, help="CNN: groups (1; alone, 4)")
    flag("--separable", action="store_true", help="CNN: depthwise-separable convolutions")
    flag("--residual", action="store_true", help="both: add shortcuts")
    for name, meaning in BLOCK_SIZES.items():
        flag(spelled(name), type=size, metavar="N", help=f"block: {meaning}")
    flag("--layer-norm", action="store_true", help="block: normalise before each half")

    flag = parser.add_argument_group(
        "back ends (eager FP32 always runs, as the reference)"
    ).add_argument
    flag("--onnx", action="store_true", help="ONNX Runtime")
    flag(
        "--tensorrt",
        action="store_true",
        help="Torch-TensorRT in FP16; with --onnx, ONNX Runtime's TensorRT provider where it "
        "loads, else the ONNX model through TensorRT directly",
    )
    flag("--all", action="store_true", help="every back end that this machine can run")
    flag("--backend", action="append", metavar="NAME", help="any, by name: tensorrt+tuned:fp16")
    flag("--search-seconds", type=amount, default=240, metavar="S", help="for +tuned (240)")
    flag("--exact", action="store_true", help="+tuned uses no rule that changes the arithmetic")
    flag("--device", choices=("cuda", "cpu"), help="default: cuda where there is a GPU")
    flag("--repetitions", type=size, default=100, metavar="N", help="timed calls (100)")

    flag = parser.add_argument_group("checks and output").add_argument
    flag("--compute-accuracy", action="store_true", help="top-1 and top-5 on every back end")
    flag("--imagenet", "--images", metavar="DIR", type=path, help="a folder for each class")
    flag("--tolerance", type=amount, metavar="X", help="the error allowed (by precision)")
    flag("--verbose", action="store_true", help="MACs and output shape of each module")
    flag("--json", metavar="FILE", type=path, help="write a results file; - is standard output")
    flag("--csv", metavar="FILE", type=path, help="write the rows for a spreadsheet")
    flag("--report", metavar="FILE", type=path, help="write a report: .html, or else Markdown")
    flag("--save", metavar="DIR", type=path, help="keep the fastest that passed, and run.py")


def conflict(args: argparse.Namespace) -> str | None:
    """Return what is wrong with this set of flags, if anything."""
    sources = given(args, "model", "onnx_model", "attention", "list_models", "find_model")
    block, cnn = given(args, *BLOCK_SIZES, "layer_norm"), given(args, "group", "separable")
    outputs = (args.json, args.csv, args.report, args.save, args.onnx_model, args.weights)
    files = [file.resolve() for file in (*outputs, *(args.inputs or ())) if file]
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
        (args.compute_accuracy and not args.imagenet, "--compute-accuracy needs --imagenet DIR"),
        (args.imagenet and not args.compute_accuracy, "--imagenet needs --compute-accuracy"),
        (
            args.compute_accuracy and model_flags.kind(args) not in ("zoo", None),
            "--compute-accuracy cannot know your own model's preprocessing; "
            "call nbhelpers.benchmark(score=...) instead",
        ),
        (
            args.attention and (args.patch_size or 16) > (args.image_size or 224),
            "--patch-size is larger than --image-size",
        ),
        (len(set(files)) < len(files), "each file that is read or written needs its own path"),
    ]
    found = (message for broken, message in rules if broken)
    return next(found, None) or model_flags.conflict(args)
