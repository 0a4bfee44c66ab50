"""The flags that name a model and its inputs, for every command that takes one."""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_SIZE = 100_000
INPUT_TYPES = ("float32", "int64", "int32", "uint8", "bool")


def path(text: str) -> Path:
    return Path(text).expanduser()


def size(text: str, most: int = MAX_SIZE) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most:,}")
    return int(text)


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


def add(parser: argparse.ArgumentParser, title: str) -> Callable[..., Any]:
    """Add the flags, and return the function that adds more to the model's group."""
    first = flag = parser.add_argument_group(title).add_argument
    flag(
        "--model",
        metavar="NAME",
        help="a timm or torchvision name (choose with timm:NAME or torchvision:NAME); a Hugging "
        "Face id or folder; a .pt2 or .onnx file; or package.module:factory, a function of yours",
    )
    flag("--onnx-model", metavar="FILE", type=path, help="an ONNX file, whatever its name")
    flag("--weights", metavar="FILE", type=path, help="your state dict or safetensors file")
    flag("--num-classes", type=size, metavar="N", help="how many outputs those weights have")
    flag("--no-pretrained", action="store_true", help="random weights; none are downloaded")
    flag("--precision", choices=("fp32", "fp16", "bf16"))
    flag("--keep-fp32", nargs="+", metavar="NODE", help="ONNX nodes or operators to leave in FP32")

    flag = parser.add_argument_group("the inputs").add_argument
    flag("--batch-size", type=sizes, nargs="+", metavar="N", help="bench takes several: 1,8 (1)")
    flag("--image-size", type=size, metavar="N", help="height and width (224)")
    many: Any = {"action": "append"}
    shape = "once for each input, without the batch axis: 3x64x64, 128:int64"
    flag("--input-shape", type=input_shape, metavar="SHAPE[:TYPE]", help=shape, **many)
    real = "a real call, in .pt, .npy, .npz or .safetensors; further ones are checked too"
    flag("--inputs", type=path, metavar="FILE", help=real, **many)
    flag("--batch-range", type=batch_range, metavar="MIN,OPT,MAX", help="a dynamic batch")
    whole = "any dynamic axes: input_ids=1x4,8x64,32x256"
    flag("--range", type=named_range, metavar="NAME=MIN,OPT,MAX", help=whole, **many)
    return first


def kind(args: argparse.Namespace) -> str | None:
    """Say how the model is named: onnx, pt2, factory, hub or zoo. None is a built-in one."""
    name = args.model or ""
    if args.onnx_model or getattr(args, "file", None) or name.lower().endswith(".onnx"):
        return "onnx"
    if name.lower().endswith(".pt2"):
        return "pt2"
    if name.startswith(("timm:", "timm/", "torchvision:")):
        return "zoo"
    if "/" in name or (name and (path(name) / "config.json").is_file()):
        return "hub"
    return "factory" if ":" in name else "zoo" if name else None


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
    source, alone = kind(args), args.command != "bench"
    shaped = given(args, "inputs", "input_shape", "image_size")
    low, _, high = args.batch_range or (1, 1, MAX_SIZE)
    rules = [
        (
            alone and len(given(args, "file", "model", "onnx_model")) != 1,
            "name one model: FILE.onnx, or --model NAME",
        ),
        (alone and len(batches(args)) > 1, "--batch-size: give one, or a --batch-range"),
        (any(not low <= (n or low) <= high for n in batches(args)), "--batch-size is out of range"),
        (args.input_shape and source in ("zoo", None), "--input-shape: only for your own model"),
        (len(shaped) > 1, f"{' and '.join(shaped)} both set the shape"),
        (
            args.no_pretrained and source in ("onnx", "pt2", "factory"),
            "--no-pretrained: only for a zoo's model",
        ),
        (args.no_pretrained and args.weights, "--no-pretrained and --weights both set the weights"),
        (args.weights and source in ("onnx", "pt2", None), "--weights: not for this kind of model"),
        (
            args.num_classes and source not in ("zoo", "hub"),
            "--num-classes: only for a zoo's model",
        ),
        (
            args.keep_fp32 and (source != "onnx" or args.precision not in (None, "fp16")),
            "--keep-fp32: only for an ONNX file, in FP16",
        ),
        (alone and args.keep_fp32 and not args.precision, "--keep-fp32 needs --precision fp16"),
    ]
    return next((message for broken, message in rules if broken), None)


def fault_command(args: argparse.Namespace, row: dict[str, Any]) -> str:
    """Return the `find-fault` command for the model of a row."""
    if not kind(args):
        return "nbhelpers.find_fault, on the model's ONNX file"
    words = ["nbhelpers", "find-fault", "--precision", row["precision"]]
    words += ["--batch-size", str(row["batch"]), *given(args, "no_pretrained")]
    for name in ("model", "onnx_model", "weights", "num_classes", "image_size"):
        words += [spelled(name), str(getattr(args, name))] if getattr(args, name) else []
    for shape, dtype in args.input_shape or ():
        words += ["--input-shape", f"{'x'.join(map(str, shape))}:{dtype or ''}".rstrip(":")]
    words += ["--inputs", str(args.inputs[0])] if args.inputs else []
    return shlex.join(words + (["--keep-fp32", *args.keep_fp32] if args.keep_fp32 else []))
