"""From a command's flags to a model, inputs for it, and their ranges."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import timm
import torch
from torch.utils._pytree import tree_map_only

from nbhelpers.cli import model_flags
from nbhelpers.cli.bench_flags import BLOCK_SIZES
from nbhelpers.errors import BadInput, brief
from nbhelpers.measuring.cases import resized
from nbhelpers.measuring.tensors import tensors_in
from nbhelpers.paths import existing_file
from nbhelpers.progress import quietly
from nbhelpers.runtimes import calls, tracing
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.ort_runner import input_spec
from nbhelpers.tensor_files import load_weights, read_tensors
from nbhelpers.vision.small import TransformerBlock, small_cnn
from nbhelpers.vision.zoo import Classifier, load_classifier

MAX_VALUES = 2**31 - 1  # in one input; TensorRT indexes a tensor with 32 bits
COPIES = 8  # at least this many of a model's or an input's values are held at once


@dataclass
class Chosen:
    """A model, a line that says what it is, and a maker of inputs for a batch size, or its own."""

    name: str
    source: str
    model: Any
    inputs: Callable[[int | None], Any]
    transform: Any = None
    further: list[Any] = field(default_factory=list)
    ranges: dict[str, Any] = field(default_factory=dict)
    batch_range: list[int] | None = None

    def named(self, inputs: Any) -> dict[str, torch.Tensor]:
        if isinstance(self.model, Path):
            return calls.in_order(inputs, [v.name for v in OnnxFile(self.model).inputs], "It takes")
        return calls.name_inputs(self.model, inputs)

    def shapes(self, inputs: Any) -> dict[str, Any]:
        named = self.named(inputs) if self.batch_range else {}
        batched = {name: x.shape[1:] for name, x in named.items() if x.ndim}
        found = {k: [[n, *rest] for n in self.batch_range or ()] for k, rest in batched.items()}
        for *_, largest in (found | self.ranges).values():
            require_room(largest)
        return found | self.ranges

    def further_calls(self, inputs: Any) -> list[Any]:
        """Return the other files' calls, cut or repeated to the batch of `inputs`."""
        first = tensors_in(inputs)[0]
        return [at_batch(call, len(first) if first.ndim else None) for call in self.further]


def choose(args: argparse.Namespace) -> Chosen:
    torch.manual_seed(0)
    side, kind = args.image_size or 224, model_flags.kind(args)
    require_room([3, side, side])
    if kind == "hub":
        from nbhelpers.cli.hub_models import from_hub as make
    else:
        make = {"onnx": _onnx, "pt2": _program, "factory": _factory}.get(kind or "", _classifier)
    chosen: Chosen = make(args, side)
    if args.weights and kind != "zoo":
        load_weights(chosen.model, args.weights)
        chosen.source += f", weights from {args.weights}"
    if args.inputs:
        first, *chosen.further = (read_tensors(file, "inputs file") for file in args.inputs)
        if not tensors_in(first):
            raise BadInput(f"{args.inputs[0]} holds no tensor, nor a tuple or dict of them.")
        if isinstance(first, Mapping) and all(str(key).startswith("arr_") for key in first):
            first = list(first.values())  # np.savez, by position
        chosen.inputs = lambda batch: at_batch(first, batch)
        chosen.source += f", on the inputs in {args.inputs[0]}"
    elif kind in ("onnx", "factory") or args.input_shape:
        chosen.source += ", on random inputs"
    chosen.ranges, chosen.batch_range = dict(args.range or ()), args.batch_range
    if chosen.ranges and not (args.inputs or args.input_shape):
        chosen.inputs = _at_opt(chosen, chosen.inputs)
    return chosen


def at_batch(call: Any, batch: int | None) -> Any:
    """Return a call as tensors, each cut or repeated to `batch` rows. NumPy's floats narrow."""

    def fit(value: Any) -> torch.Tensor:
        (x,) = tensors_in(value)
        x = x.float() if x.dtype == torch.float64 else x
        return resized(x, require_room([batch, *x.shape[1:]])) if batch and x.ndim else x

    return tree_map_only(lambda value: hasattr(value, "ndim"), fit, call)


def random_inputs(args: argparse.Namespace, batch: int | None, side: int) -> list[torch.Tensor]:
    shapes = args.input_shape or [([3, side, side], None)]
    return [_random([batch or 1, *s], getattr(torch, t or "float32")) for s, t in shapes]


def require_room(shape: list[int], what: str = "An input") -> list[int]:
    most = min(MAX_VALUES, psutil.virtual_memory().total // (4 * COPIES))
    if math.prod(shape) > most:
        size = " x ".join(f"{n:,}" for n in shape)
        raise BadInput(f"{what} of {size} values is past this machine's limit of {most:,}.")
    return shape


def _at_opt(chosen: Chosen, make: Callable[[int | None], Any]) -> Callable[[int | None], Any]:
    def inputs(batch: int | None) -> Any:
        named = chosen.named(made := make(batch))
        for name in named.keys() & chosen.ranges.keys():
            if len(best := chosen.ranges[name][1]) == named[name].ndim > 0:
                named[name] = resized(named[name], require_room([batch or best[0], *best[1:]]))
        return named if isinstance(made, Mapping) else list(named.values())

    return inputs


def _classifier(args: argparse.Namespace, side: int) -> Chosen:
    if name := args.model:
        own: Any = {"weights": args.weights, "num_classes": args.num_classes}
        full = name.replace("timm/", "timm:")
        classifier = load_classifier(full, not args.no_pretrained, side, **own)
    else:
        make: Any = TransformerBlock if args.attention else small_cnn
        keys = [*BLOCK_SIZES, "layer_norm", "group", "separable", "residual"]
        settings = {key: getattr(args, key) for key in keys if getattr(args, key)}
        name = "transformer block" if args.attention else "small CNN"
        name += "".join(f", {key}={value}" for key, value in settings.items())
        with torch.device("meta"):
            require_room([sum(p.numel() for p in make(**settings).parameters())], "A model")
        if args.attention:
            require_room([(side // (args.patch_size or 16)) ** 2] * 2, "An attention matrix")
        transform = timm.data.create_transform(side)
        classifier = Classifier(make(**settings), transform, f"{name}, RANDOM weights")

    def photographs(batch: int | None) -> list[torch.Tensor]:
        return [classifier.photo_batch(require_room([batch or 1, 3, side, side])[0])]

    return Chosen(name, classifier.source, classifier.model, photographs, classifier.transform)


def _factory(args: argparse.Namespace, side: int) -> Chosen:
    module, _, function = args.model.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        model = getattr(importlib.import_module(module), function)()
    except Exception as error:  # the user's own code
        raise BadInput(f"Calling the factory {args.model} failed. {brief(error)}") from error
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"{args.model} returned a {type(model).__name__}, not a torch.nn.Module.")
    return Chosen(args.model, args.model, model, lambda batch: random_inputs(args, batch, side))


def _program(args: argparse.Namespace, side: int) -> Chosen:
    path = existing_file(args.model, "exported program")
    try:
        with quietly():
            program = torch.export.load(path)
    except Exception as error:  # zip, JSON and version errors
        raise BadInput(f"{path} is not a whole file from torch.export.save.") from error
    model, (values, keywords) = tracing.runnable(program), program.example_inputs or ((), {})
    example = calls.arguments(model, values) | keywords if keywords else values

    def inputs(batch: int | None) -> Any:
        stated = args.input_shape or args.image_size or not example
        return random_inputs(args, batch, side) if stated else at_batch(example, batch)

    return Chosen(path.name, str(path), model, inputs)


def _onnx(args: argparse.Namespace, side: int) -> Chosen:
    file, ranges = OnnxFile(args.onnx_model or args.model or args.file), dict(args.range or ())
    specs = [input_spec(value) for value in file.inputs]
    stated = args.input_shape or [(None, None)] * len(specs)
    if len(stated) != len(specs):
        raise BadInput(f"Give --input-shape once for each of {[spec.name for spec in specs]}.")

    def inputs(batch: int | None) -> list[torch.Tensor]:
        tensors = []
        for spec, (rest, _) in zip(specs, stated, strict=True):
            if rest is None and spec.name in ranges:
                rest = ranges[spec.name][1][1:]
            if rest is None and args.image_size and len(spec.low) == 4:
                rest = [spec.low[1], side, side]
            if rest is None and spec.low[1:] != spec.high[1:]:
                raise BadInput(
                    f"Input {spec.name!r} has shape {spec.allowed}: give --input-shape or --range."
                )
            shape = [batch or spec.low[0], *(rest or spec.low[1:])] if spec.low else []
            tensors.append(spec.admit(_random(shape, spec.dtype), torch.device("cpu")))
        return tensors

    return Chosen(file.path.name, f"{file.path}, {file.precision}", file.path, inputs)


def _random(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Return normal floats, or zeros and ones, which are valid as token ids and as masks."""
    require_room(shape)
    return (torch.randn(shape) if dtype.is_floating_point else torch.randint(2, shape)).to(dtype)
