"""The flags that name a model and its inputs, for every command that takes one."""

import argparse
import math
from pathlib import Path
from typing import Any

MAX_SIZE = 100_000
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8")
TENSOR_FILES = (".pt", ".pth", ".npy", ".npz", ".safetensors")
INPUT_TYPES = ("float32", "int64", "int32", "uint8", "bool")


def path(text: str | Path) -> Path:
    return Path(text).expanduser()


def size(text: str, most: int = MAX_SIZE) -> int:
    if text.strip() == "0":
        raise argparse.ArgumentTypeError("a size of 0 leaves nothing to run or check: start at 1")
    if not (text.strip().isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {most:,}")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def sizes(text: str) -> list[int]:
    return [size(part) for part in text.replace("x", ",").split(",")]


def input_shape(text: str) -> tuple[list[int], str | None]:
    shape, _, kind = text.partition(":")
    if kind and kind not in INPUT_TYPES:
        raise argparse.ArgumentTypeError(f"the type {kind!r} is none of {', '.join(INPUT_TYPES)}")
    return sizes(shape) if shape else [], kind or None


def batch_range(text: str) -> list[int]:
    if len(found := sizes(text)) != 3 or found != sorted(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not MIN,OPT,MAX in rising order")
    return found


def named_range(text: str) -> tuple[str, list[list[int]]]:
    name, _, shapes = text.rpartition("=")
    if not name or shapes.count(",") != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not like ids=1x4,8x64,32x256")
    return name, [[size(n, 2**31 - 1) for n in s.split("x") if s] for s in shapes.split(",")]


def add(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(imagenet=None, compute_accuracy=False)
    flag = parser.add_argument_group("your model").add_argument
    flag(
        "--model",
        metavar="NAME",
        help="a timm or torchvision name (choose with timm:NAME or torchvision:NAME); a Hugging "
        "Face id or folder; a .pt2 or .onnx file; or package.module:factory, a function of yours",
    )
    flag("--weights", metavar="FILE", type=path, help="your checkpoint or safetensors file")
    flag("--num-classes", type=size, metavar="N", help="how many outputs those weights have")
    flag("--no-pretrained", action="store_true", help="random weights; none are downloaded")
    flag("--precision", choices=PRECISIONS)
    typical = "for 8 bits: a folder of images, or a file as for --inputs; may be repeated"
    flag("--calibrate", type=path, metavar="PATH", action="append", help=typical)
    flag("--keep-fp32", nargs="+", metavar="NODE", help="ONNX nodes or operators to leave in FP32")
    flag(
        "--reference",
        metavar="NAME",
        help="what an ONNX file must agree with: a model, named as for --model and with the same "
        "--weights, or a file of its outputs for --inputs",
    )
    flag("--tolerance", type=amount, metavar="X", help="the error allowed (by precision)")
    unequal = "the share of integers, such as labels, that may differ (0)"
    flag("--mismatch", type=amount, default=0.0, metavar="SHARE", help=unequal)

    flag = parser.add_argument_group("its inputs").add_argument
    flag("--batch-size", type=sizes, nargs="+", metavar="N", help="bench takes several: 1,8 (1)")
    flag("--image-size", type=size, metavar="N", help="height and width (224)")
    many: Any = {"action": "append"}
    shape = "once for each input, without the batch axis: 3x64x64, 128:int64"
    flag("--input-shape", type=input_shape, metavar="SHAPE[:TYPE]", help=shape, **many)
    real = "a real call, in .pt, .npy, .npz or .safetensors; further ones are checked too"
    flag("--inputs", type=path, metavar="FILE", help=real, **many)
    flag("--batch-range", type=batch_range, metavar="MIN,OPT,MAX", help="a dynamic batch")
    axes = "any dynamic axes: input_ids=1x4,8x64,32x256"
    flag("--range", type=named_range, metavar="NAME=MIN,OPT,MAX", help=axes, **many)


def add_accuracy(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("accuracy").add_argument
    flag("--compute-accuracy", action="store_true", help="judge by top-1, and show top-5")
    folder: Any = {"dest": "imagenet", "metavar": "DIR", "help": "a folder for each class"}
    flag("--images", "--imagenet", type=path, **folder)


def add_older_spellings(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("older spellings").add_argument
    flag("--onnx-model", metavar="FILE", type=path, help="--model, for an ONNX file")


def kind(args: argparse.Namespace) -> str | None:
    """Say how the model is named: onnx, pt2, factory, hub or zoo. None is a built-in one."""
    if args.onnx_model or getattr(args, "file", None):
        return "onnx"
    return kind_of(args.model) if args.model else None


def kind_of(name: str) -> str:
    """As `kind`, for one name; a file of tensors is "outputs"."""
    if name.lower().endswith((".onnx", ".pt2")):
        return name.lower().rpartition(".")[2]
    if name.lower().endswith(TENSOR_FILES):
        return "outputs"
    if name.startswith(("timm:", "timm/", "torchvision:")):
        return "zoo"
    if "/" in name or (path(name) / "config.json").is_file():
        return "hub"
    return "factory" if ":" in name else "zoo"


def kind_with_weights(args: argparse.Namespace) -> str | None:
    """Return the kind of the model that --weights and its like are for."""
    return kind_of(args.reference) if args.reference else kind(args)


def batches(args: argparse.Namespace) -> list[Any]:
    """Return the batch sizes asked for. None is the inputs' own."""
    asked = [size for part in args.batch_size or () for size in part]
    return list(dict.fromkeys(asked)) or [args.batch_range[1] if args.batch_range else None]


def given(args: argparse.Namespace, *names: str) -> list[str]:
    return [spelled(name) for name in names if getattr(args, name, None) not in (None, False)]


def spelled(name: str) -> str:
    return "FILE.onnx" if name == "file" else "--" + name.replace("_", "-")


def conflict(args: argparse.Namespace) -> str | None:
    """Return what is wrong with this set of flags, if anything."""
    source, weighted, single = kind(args), kind_with_weights(args), args.command != "bench"
    shaped = given(args, "inputs", "input_shape", "image_size")
    low, _, high = args.batch_range or (1, 1, MAX_SIZE)
    rules = [
        (
            single and len(given(args, "file", "model", "onnx_model")) != 1,
            "name one model: FILE.onnx, or --model NAME",
        ),
        (single and len(batches(args)) > 1, "--batch-size: give one, or a --batch-range"),
        (any(not low <= (n or low) <= high for n in batches(args)), "--batch-size is out of range"),
        (args.compute_accuracy and not args.imagenet, "--compute-accuracy needs --images DIR"),
        (args.imagenet and not args.compute_accuracy, "--images needs --compute-accuracy"),
        (
            args.compute_accuracy and weighted not in ("zoo", None),
            "--compute-accuracy cannot know your own model's preprocessing; "
            "call nbhelpers.benchmark(score=...) instead",
        ),
        (args.mismatch > 1, "--mismatch is a share, from 0 to 1"),
        (args.input_shape and source in ("zoo", None), "--input-shape: only for your own model"),
        (source == "outputs", "--model names the architecture; give its checkpoint as --weights"),
        (args.reference and source != "onnx", "--reference: only for an ONNX file"),
        (weighted == "outputs" and not args.inputs, "--reference: those outputs need --inputs"),
        (len(shaped) > 1, f"{' and '.join(shaped)} both set the shape"),
        (
            args.no_pretrained and weighted not in ("zoo", "hub", None),
            "--no-pretrained: only for a zoo's model",
        ),
        (args.no_pretrained and args.weights, "--no-pretrained and --weights both set the weights"),
        (
            args.weights and weighted not in ("zoo", "hub", "factory"),
            "--weights: not for this model",
        ),
        (
            args.num_classes and weighted not in ("zoo", "hub"),
            "--num-classes: only for a zoo's model",
        ),
        (
            args.keep_fp32 and (source != "onnx" or args.precision not in (None, "fp16")),
            "--keep-fp32: only for an ONNX file, in FP16",
        ),
        (single and args.keep_fp32 and not args.precision, "--keep-fp32 needs --precision fp16"),
        (args.command == "build" and not (args.out or args.save), "give --out, --save or both"),
    ]
    return next((message for broken, message in rules if broken), None)
