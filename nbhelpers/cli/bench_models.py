"""From the flags of `nbhelpers bench` to a model and inputs for it."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch

from nbhelpers.cli.bench_flags import BLOCK_SIZES, is_factory
from nbhelpers.errors import BadInput, brief
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.ort_runner import input_spec
from nbhelpers.vision.small import TransformerBlock, small_cnn
from nbhelpers.vision.zoo import Classifier, load_classifier

MAX_VALUES = 2**31 - 1  # in one input; TensorRT indexes a tensor with 32 bits


@dataclass
class Chosen:
    """A model, a line that says what it is, and a maker of inputs for a batch size."""

    name: str
    source: str
    model: torch.nn.Module | Path
    inputs: Callable[[int], list[torch.Tensor]]
    transform: Any = None


def choose(args: argparse.Namespace) -> Chosen:
    torch.manual_seed(0)
    side = args.image_size or 224
    if args.onnx_model:
        return _from_onnx(args)
    if is_factory(args.model):
        shapes = args.input_shape or [([3, side, side], None)]
        return Chosen(
            args.model,
            f"{args.model}, on random inputs",
            _from_factory(args.model),
            lambda batch: [_random([batch, *s], getattr(torch, t or "float32")) for s, t in shapes],
        )
    if args.model:
        name, classifier = args.model, load_classifier(args.model, not args.no_pretrained, side)
    else:
        make: Any = TransformerBlock if args.attention else small_cnn
        keys = [*BLOCK_SIZES, "layer_norm", "group", "separable", "residual"]
        settings = {key: getattr(args, key) for key in keys if getattr(args, key)}
        name = "transformer block" if args.attention else "small CNN"
        name += "".join(f", {key}={value}" for key, value in settings.items())
        transform = timm.data.create_transform(side)
        classifier = Classifier(make(**settings), transform, f"{name}, RANDOM weights")

    def photographs(batch: int) -> list[torch.Tensor]:
        _check_size([batch, 3, side, side])
        return [classifier.photo_batch(batch)]

    return Chosen(name, classifier.source, classifier.model, photographs, classifier.transform)


def _from_factory(target: str) -> torch.nn.Module:
    module, _, function = target.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        model = getattr(importlib.import_module(module), function)()
    except Exception as error:  # the user's own code
        raise BadInput(f"Calling the factory {target} failed. {brief(error)}") from error
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"{target} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def _from_onnx(args: argparse.Namespace) -> Chosen:
    file = OnnxFile(args.onnx_model)
    specs = [input_spec(value) for value in file.inputs]
    stated = args.input_shape or [(None, None)] * len(specs)
    if len(stated) != len(specs):
        raise BadInput(f"Give --input-shape once for each of {[spec.name for spec in specs]}.")

    def inputs(batch: int) -> list[torch.Tensor]:
        tensors = []
        for spec, (rest, _) in zip(specs, stated, strict=True):
            if rest is None and args.image_size and len(spec.low) == 4:
                rest = [spec.low[1], args.image_size, args.image_size]
            if rest is None and spec.low[1:] != spec.high[1:]:
                raise BadInput(f"Input {spec.name!r} has shape {spec.allowed}: give --input-shape.")
            fixed = spec.low[:1] == spec.high[:1] and not args.batch_size
            shape = [
                *(spec.low[:1] if fixed else [batch]),
                *(spec.low[1:] if rest is None else rest),
            ]
            tensor = _random(shape[: len(shape) if spec.low else 0], spec.dtype)
            tensors.append(spec.admit(tensor, torch.device("cpu")))
        return tensors

    return Chosen(
        file.path.name, f"{file.path}, {file.precision}, on random inputs", file.path, inputs
    )


def _random(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Return normal floats, or zeros and ones, which are valid as token ids and as masks."""
    _check_size(shape)
    return (torch.randn(shape) if dtype.is_floating_point else torch.randint(2, shape)).to(dtype)


def _check_size(shape: list[int]) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise BadInput(
            f"An input of shape {tuple(shape)} is past the limit of {MAX_VALUES:,} values."
        )
