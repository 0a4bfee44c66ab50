"""The flags that name a model and its inputs, for every command that takes one."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

from trtkit.models.kinds import Kind, kind_of

MAX_SIZE = 100_000
MAX_AXIS = 2**31 - 1
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8")
INPUT_TYPES = ("float32", "int64", "int32", "uint8", "bool")


def path(text: str | Path) -> Path:
    """Parse a path, which may start with ~."""
    return Path(text).expanduser()


def size(text: str, most: int = MAX_SIZE) -> int:
    """Parse an integer from 1 to `most`."""
    if text.strip() == "0":
        raise argparse.ArgumentTypeError("a size of 0 leaves nothing to run or check: start at 1")
    if not (text.strip().isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {most:,}")
    return int(text)


def amount(text: str) -> float:
    """Parse a finite number from 0 up."""
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def sizes(text: str) -> list[int]:
    """Parse sizes such as 1,8 or 3x64x64."""
    return [size(part) for part in text.replace("x", ",").split(",")]


def input_shape(text: str) -> tuple[list[int], str | None]:
    """Parse SHAPE[:TYPE], such as 128:int64."""
    shape, _, dtype = text.partition(":")
    if dtype and dtype not in INPUT_TYPES:
        raise argparse.ArgumentTypeError(f"the type {dtype!r} is none of {', '.join(INPUT_TYPES)}")
    return sizes(shape) if shape else [], dtype or None


def batch_range(text: str) -> list[int]:
    """Parse MIN,OPT,MAX."""
    limits = sizes(text)
    if len(limits) != 3 or limits != sorted(limits):
        raise argparse.ArgumentTypeError(f"{text!r} is not MIN,OPT,MAX in rising order")
    return limits


def named_range(text: str) -> tuple[str, list[list[int]]]:
    """Parse NAME=MIN,OPT,MAX, in which each of the three is a shape."""
    name, _, shapes = text.rpartition("=")
    if not name or shapes.count(",") != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not like ids=1x4,8x64,32x256")

    def parse(shape: str) -> list[int]:
        return [size(part, MAX_AXIS) for part in shape.split("x") if part]

    return name, [parse(shape) for shape in shapes.split(",")]


def add(parser: argparse.ArgumentParser) -> None:
    """Add the flags of the model and of its inputs to a command's parser."""
    # Not every command has these flags.
    parser.set_defaults(file=None, save=None, no_check=False, imagenet=None, compute_accuracy=False)
    _add_model(parser)
    _add_inputs(parser)


def _add_model(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("your model").add_argument
    flag(
        "--model",
        metavar="NAME",
        help="a timm or torchvision name (choose with timm:NAME or torchvision:NAME); a Hugging "
        "Face id or folder; a .pt2 or .onnx file; or package.module:factory, a function of yours",
    )
    flag("--weights", metavar="FILE", type=path, help="your checkpoint or safetensors file")
    flag("--num-classes", type=size, metavar="N", help="how many outputs those weights have")
    flag("--labels", metavar="FILE", type=path, help="their names, one on each line, for --save")
    flag("--no-pretrained", action="store_true", help="random weights; none are downloaded")
    flag("--precision", choices=PRECISIONS)
    flag(
        "--calibrate",
        type=path,
        metavar="PATH",
        action="append",
        help="for int8 and fp8: a folder of images, or a file as for --inputs; may be repeated",
    )
    flag("--keep-fp32", nargs="+", metavar="NODE", help="ONNX nodes or operators to leave in FP32")
    flag(
        "--reference",
        metavar="NAME",
        help="what an ONNX file must agree with: a model, named as for --model and with the same "
        "--weights, or a file of its outputs for --inputs",
    )
    flag("--tolerance", type=amount, metavar="X", help="the error allowed (by precision)")
    flag(
        "--mismatch",
        type=amount,
        default=0.0,
        metavar="SHARE",
        help="the share of integers, such as labels, that may differ (0)",
    )


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("its inputs").add_argument
    flag("--batch-size", type=sizes, nargs="+", metavar="N", help="bench takes several: 1,8 (1)")
    flag(
        "--image-size",
        type=size,
        metavar="N",
        help="height and width (224; with export --save and build --save, the model's own)",
    )
    flag(
        "--input-shape",
        type=input_shape,
        metavar="SHAPE[:TYPE]",
        action="append",
        help="once for each input, without the batch axis: 3x64x64, 128:int64",
    )
    flag(
        "--inputs",
        type=path,
        metavar="FILE",
        action="append",
        help="a real call, in .pt, .npy, .npz or .safetensors; further ones are checked too",
    )
    flag("--batch-range", type=batch_range, metavar="MIN,OPT,MAX", help="a dynamic batch")
    flag(
        "--range",
        type=named_range,
        metavar="NAME=MIN,OPT,MAX",
        action="append",
        help="any dynamic axes: input_ids=1x4,8x64,32x256",
    )


def add_accuracy(parser: argparse.ArgumentParser) -> None:
    """Add the flags that judge a classifier by its accuracy."""
    flag = parser.add_argument_group("accuracy").add_argument
    flag("--compute-accuracy", action="store_true", help="judge by top-1, and show top-5")
    flag(
        "--images",
        "--imagenet",
        dest="imagenet",
        type=path,
        metavar="DIR",
        help="a folder for each class",
    )


def model_name(args: argparse.Namespace) -> str | Path | None:
    """Return the path of FILE.onnx or the text of --model, whichever was given."""
    return args.file or args.model


def kind(args: argparse.Namespace) -> Kind:
    """Say what kind of model the flags name."""
    if args.file:
        return "onnx"
    return kind_of(args.model) if args.model else "toy"


def batch_sizes(args: argparse.Namespace) -> list[int]:
    """Return each size of --batch-size once, in order."""
    return list(dict.fromkeys(batch for part in args.batch_size or () for batch in part))


def given(args: argparse.Namespace, *names: str) -> list[str]:
    """Return those of these flags that the user gave, as they are typed."""
    return [spelled(name) for name in names if getattr(args, name) not in (None, False)]


def spelled(name: str) -> str:
    """Turn an attribute of the parsed flags into the flag as it is typed."""
    return "FILE.onnx" if name == "file" else "--" + name.replace("_", "-")


def conflicts(args: argparse.Namespace) -> Iterator[str]:
    """Yield what is wrong with this set of flags, if anything."""
    if args.command != "bench":
        yield from _conflicts_of_one_conversion(args)
    yield from _conflicts_of_inputs(args)
    yield from _conflicts_of_weights(args)
    yield from _conflicts_of_checks(args)


def _conflicts_of_one_conversion(args: argparse.Namespace) -> Iterator[str]:
    if len(given(args, "file", "model")) != 1:
        yield "name one model: FILE.onnx, or --model NAME"
    if len(batch_sizes(args)) > 1:
        yield "--batch-size: give one, or a --batch-range"
    if args.keep_fp32 and not args.precision:
        yield "--keep-fp32 needs --precision fp16"
    if not (args.out or args.save):
        yield "give --out, --save or both"


def _conflicts_of_inputs(args: argparse.Namespace) -> Iterator[str]:
    low, _, high = args.batch_range or (1, 1, MAX_SIZE)
    if not all(low <= batch <= high for batch in batch_sizes(args)):
        yield "--batch-size is out of range"
    if args.input_shape and kind(args) in ("zoo", "toy"):
        yield "--input-shape: only for your own model"
    shape_flags = given(args, "inputs", "input_shape", "image_size")
    if len(shape_flags) > 1:
        yield f"{' and '.join(shape_flags)} both set the shape"


def _conflicts_of_weights(args: argparse.Namespace) -> Iterator[str]:
    if kind(args) == "tensors":
        yield "--model names the architecture; give its checkpoint as --weights"
    owner = _kind_with_weights(args)
    if args.no_pretrained and owner not in ("zoo", "hugging_face", "toy"):
        yield "--no-pretrained: only for a zoo's model"
    if args.no_pretrained and args.weights:
        yield "--no-pretrained and --weights both set the weights"
    if args.weights and owner not in ("zoo", "hugging_face", "factory"):
        yield "--weights: not for this model"
    if args.num_classes and owner not in ("zoo", "hugging_face"):
        yield "--num-classes: only for a zoo's model"
    if args.labels and kind(args) not in ("zoo", "hugging_face"):
        yield "--labels: only for a classifier from timm, torchvision or Hugging Face"
    if args.keep_fp32 and (kind(args) != "onnx" or args.precision not in (None, "fp16")):
        yield "--keep-fp32: only for an ONNX file, in FP16"


def _conflicts_of_checks(args: argparse.Namespace) -> Iterator[str]:
    if args.compute_accuracy and not args.imagenet:
        yield "--compute-accuracy needs --images DIR"
    if args.imagenet and not args.compute_accuracy:
        yield "--images needs --compute-accuracy"
    if args.compute_accuracy and _kind_with_weights(args) not in ("zoo", "toy"):
        yield (
            "--compute-accuracy cannot know your own model's preprocessing; "
            "call nbhelpers.benchmark(score=...) instead"
        )
    if args.mismatch > 1:
        yield "--mismatch is a share, from 0 to 1"
    if args.reference and kind(args) != "onnx":
        yield "--reference: only for an ONNX file"
    if args.reference and kind_of(args.reference) == "tensors" and not args.inputs:
        yield "--reference: those outputs need --inputs"


def _kind_with_weights(args: argparse.Namespace) -> Kind:
    """Return the kind of the model that --weights and its like are for."""
    return kind_of(args.reference) if args.reference else kind(args)
