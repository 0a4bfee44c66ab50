"""The flags of `nbhelpers bench`, and which of them do not go together."""

import argparse
from pathlib import Path

MAX_SIZE = 100_000
INPUT_TYPES = ("float32", "int64", "int32", "uint8", "bool")
BLOCK_SIZES = {
    "embed_dim": "embedding width (192)",
    "expansion": "how much wider the MLP is (1)",
    "patch_size": "side of a patch (16)",
    "num_heads": "attention heads (1)",
    "reduction_factor": "how much narrower the attention is inside (1)",
}


def size(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= MAX_SIZE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_SIZE:,}")
    return int(text)


def sizes(text: str) -> list[int]:
    return [size(part) for part in text.replace("x", ",").split(",")]


def input_shape(text: str) -> tuple[list[int], str | None]:
    shape, _, kind = text.partition(":")
    if kind and kind not in INPUT_TYPES:
        raise argparse.ArgumentTypeError(
            f"the type {kind!r} is not one of {', '.join(INPUT_TYPES)}"
        )
    return sizes(shape) if shape else [], kind or None


def add(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("the model (default: a small CNN)").add_argument
    flag(
        "--model",
        metavar="NAME",
        help="a pretrained timm or torchvision model (choose with timm:NAME or torchvision:NAME), "
        "or package.module:factory, a function that returns your own",
    )
    flag("--no-pretrained", action="store_true", help="random weights; nothing is downloaded")
    flag("--onnx-model", metavar="FILE", type=Path, help="an ONNX file")
    flag("--attention", action="store_true", help="one transformer block")
    flag("--list-models", action="store_true", help="list the names that --model takes")
    flag("--find-model", metavar="NAME", help="look a name up; exit 1 with near matches if absent")

    flag = parser.add_argument_group("the small CNN and the transformer block").add_argument
    flag("--group", type=size, metavar="N", nargs="?", const=4, help="CNN: groups (1; alone, 4)")
    flag("--separable", action="store_true", help="CNN: depthwise-separable convolutions")
    flag("--residual", action="store_true", help="both: add shortcuts")
    for name, meaning in BLOCK_SIZES.items():
        flag(_spelled(name), type=size, metavar="N", help=f"block: {meaning}")
    flag("--layer-norm", action="store_true", help="block: normalise before each half")

    flag = parser.add_argument_group("the inputs").add_argument
    flag("--batch-size", type=sizes, nargs="+", metavar="N", help="one or more: 1,8,32 (1)")
    flag("--image-size", type=size, metavar="N", help="height and width (224)")
    flag(
        "--input-shape",
        type=input_shape,
        action="append",
        metavar="SHAPE[:TYPE]",
        help="for your own model, once for each input, without the batch axis: 3x64x64, 128:int64",
    )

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
    flag("--precision", choices=("fp32", "fp16", "bf16"), help="of the chosen back ends")
    flag("--device", choices=("cuda", "cpu"), help="default: cuda where there is a GPU")
    flag("--repetitions", type=size, default=100, metavar="N", help="timed calls (100)")

    flag = parser.add_argument_group("checks and output").add_argument
    flag("--compute-accuracy", action="store_true", help="top-1 and top-5 on every back end")
    flag("--imagenet", metavar="DIR", type=Path, help="validation images, a folder for each class")
    flag("--verbose", action="store_true", help="MACs and output shape of each module")
    flag("--json", metavar="FILE", type=Path, help="write a results file")
    flag("--csv", metavar="FILE", type=Path, help="write the rows for a spreadsheet")
    flag(
        "--save", metavar="DIR", type=Path, help="keep the fastest variant that passed, and run.py"
    )


def is_factory(model: str | None) -> bool:
    return model is not None and ":" in model and not model.startswith(("timm:", "torchvision:"))


def conflict(args: argparse.Namespace) -> str | None:
    """Return what is wrong with this set of flags, if anything."""

    def given(*names: str) -> list[str]:
        return [_spelled(name) for name in names if getattr(args, name) not in (None, False)]

    sources = given("model", "onnx_model", "attention", "list_models", "find_model")
    block, cnn = given(*BLOCK_SIZES, "layer_norm"), given("group", "separable")
    is_own = is_factory(args.model) or args.onnx_model
    outputs = [path.resolve() for path in (args.json, args.csv, args.save, args.onnx_model) if path]
    rules = [
        (len(sources) > 1, f"{' and '.join(sources)} cannot be used together"),
        (block and not args.attention, f"{', '.join(block)}: only with --attention"),
        (cnn and sources, f"{', '.join(cnn)}: only for the small CNN, not with {''.join(sources)}"),
        (args.residual and (args.model or args.onnx_model), "--residual: only for built-in models"),
        (args.all and given("onnx", "tensorrt"), "--all already includes --onnx and --tensorrt"),
        (args.tensorrt and args.device == "cpu", "--tensorrt cannot run with --device cpu"),
        (args.compute_accuracy and not args.imagenet, "--compute-accuracy needs --imagenet DIR"),
        (args.imagenet and not args.compute_accuracy, "--imagenet needs --compute-accuracy"),
        (
            args.compute_accuracy and is_own,
            "--compute-accuracy cannot know your own model's preprocessing; "
            "call nbhelpers.benchmark(score=...) instead",
        ),
        (args.input_shape and not is_own, "--input-shape: only with a factory or --onnx-model"),
        (args.input_shape and args.image_size, "--input-shape and --image-size both set the shape"),
        (args.no_pretrained and is_own, "--no-pretrained: only for timm and torchvision models"),
        (
            args.onnx_model and args.precision,
            "an ONNX file has its own precision: drop --precision",
        ),
        (
            args.attention and (args.patch_size or 16) > (args.image_size or 224),
            "--patch-size is larger than --image-size",
        ),
        (
            len(set(outputs)) < len(outputs),
            "--json, --csv, --save and --onnx-model need different paths",
        ),
    ]
    return next((message for broken, message in rules if broken), None)


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")
