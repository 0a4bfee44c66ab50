"""From a command's flags to a model, inputs for it, and their ranges."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils._pytree import tree_map_only

from trtkit.cli import model_flags
from trtkit.cli.bench_flags import BLOCK_SIZES
from trtkit.models.chosen import Chosen, at_batch, random_inputs, require_room
from trtkit.models.onnx_models import from_onnx
from trtkit.models.pt2 import load_program
from trtkit.errors import BadInput, brief
from trtkit.prefetch import in_groups
from trtkit.measure.test_inputs import resized
from trtkit.measure.tensors import tensors_in
from trtkit.paths import existing_file
from trtkit.export import calls
from trtkit.export import tracing
from trtkit.export.inputs import follow
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.deploy.contents import Facts, describe_source
from trtkit.models.tensor_files import load_weights, read_tensors
from trtkit.models.imagenet import ImageNetFolder
from trtkit.models.images import images_in, load_image
from trtkit.models.toy import TransformerBlock, small_cnn
from trtkit.models.classifiers import Classifier, load_classifier

CALIBRATION_IMAGES = 128


def choose(args: argparse.Namespace) -> Chosen:
    torch.manual_seed(0)
    side, kind = args.image_size or 224, model_flags.kind(args)
    require_room([3, side, side])
    chosen = from_onnx(args) if kind == "onnx" else _module(args, side)
    chosen.ranges, chosen.batch_range = chosen.ranges or dict(args.range or ()), args.batch_range
    if args.inputs:
        first, *chosen.further = (_read_call(file, "inputs file") for file in args.inputs)
        chosen.inputs = lambda batch: at_batch(first, batch)
        chosen.source += f", on the inputs in {args.inputs[0]}"
    make = chosen.inputs
    if args.range:
        shapes = {name: x.shape for name, x in chosen.named(make(None)).items()}
        chosen.ranges = follow(chosen.ranges, shapes)
    if chosen.ranges and not (args.inputs or args.input_shape):
        chosen.inputs = lambda batch: chosen.at_opt(make(batch), batch)
    made_up = not args.inputs and (kind in ("onnx", "factory") or args.input_shape)
    if args.reference:
        _add_reference(chosen, args)
    elif made_up:
        chosen.source += ", on random inputs"
    print(f"Model: {chosen.source}", flush=True)
    if args.imagenet:
        own = args.num_classes not in (None, 1000)
        images = ImageNetFolder(args.imagenet, chosen.transform, own)
        chosen.score = images.score
        if own:
            print("Classes, numbered from 0:", ", ".join(images.classes))
    return chosen


def calibration(chosen: Chosen, args: argparse.Namespace, inputs: Any) -> list[Any]:
    """Return the calls of --calibrate: each file's, and a spread of each folder's images."""
    calls, batch = [], len(torch.atleast_1d(tensors_in(inputs)[0]))
    for path in args.calibrate or ():
        if not path.is_dir():
            calls += _in_batches(at_batch(_read_call(path, "calibration file"), None), batch)
            continue
        files = images_in(path)
        if not (files and chosen.transform):
            cause = "this model's preprocessing is not known" if files else "it holds no images"
            raise BadInput(f"Cannot calibrate on {path}: {cause}. Give a file of tensors.")
        files = files[:: math.ceil(len(files) / CALIBRATION_IMAGES)]
        groups = [group for group in in_groups(files, batch) if len(group) == batch] or [files]
        calls += [torch.stack([chosen.transform(load_image(f)) for f in group]) for group in groups]
    return calls


def _in_batches(call: Any, batch: int) -> list[Any]:
    """Split a call into calls of `batch` samples. The last is filled up from the first ones."""
    samples = len(torch.atleast_1d(tensors_in(call)[0]))

    def part(start: int) -> Any:
        rows = torch.arange(start, start + batch) % samples
        return tree_map_only(
            torch.Tensor, lambda x: x[rows] if x.shape[:1] == (samples,) else x, call
        )

    return [part(start) for start in range(0, samples, batch)]


def made_from(chosen: Chosen, args: argparse.Namespace) -> Facts:
    """Return the `source` of saved.json."""
    file = chosen.model if isinstance(chosen.model, Path) else args.weights
    if model_flags.kind(args) == "pt2":
        file = model_flags.path(args.model)
    source = describe_source(chosen.name, file, args.command_line)
    tokenizer = {"tokenizer": str(chosen.tokenizer)} if chosen.tokenizer else {}
    return source | {"description": chosen.source} | tokenizer


def files_read(args: argparse.Namespace) -> list[Path]:
    """List the files that the flags name, with the weights of each ONNX file among them."""
    named = [getattr(args, "file", None), args.onnx_model, args.model, args.weights, args.reference]
    tensors = [*(args.inputs or ()), *(args.calibrate or ())]
    files = [model_flags.path(name) for name in (*named, *tensors) if name]
    graphs = [OnnxFile(file) for file in files if model_flags.kind_of(file.name) == "onnx"]
    files += [weights for graph in graphs for weights in graph.weight_files]
    for name in filter(None, (args.model, args.reference)):
        if model_flags.kind_of(name) == "hub":
            files += filter(Path.is_file, model_flags.path(name).rglob("*"))
        elif model_flags.kind_of(name) == "factory":
            files.append(Path(*name.partition(":")[0].split(".")).with_suffix(".py"))
    return files


def require_not_read(output: Path, args: argparse.Namespace) -> None:
    """Refuse to write over a file that the command reads, under any of its names."""
    if output.is_file() and any(f.is_file() and f.samefile(output) for f in files_read(args)):
        raise BadInput(f"{output} is what this command reads. Write to another file.")


def _module(args: argparse.Namespace, side: int) -> Chosen:
    torch.manual_seed(0)  # so that random weights are the same in an export and in its reference
    if (kind := model_flags.kind(args)) in ("zoo", None):
        return _classifier(args, side)
    if kind == "hub":
        from trtkit.models.hugging_face import from_hub  # Transformers takes seconds to import

        return from_hub(args, side)
    chosen = _program(args, side) if kind == "pt2" else _factory(args, side)
    if args.weights:
        chosen.source += f", {load_weights(chosen.model, args.weights)}"
    return chosen


def _read_call(file: Path, kind: str) -> Any:
    call = read_tensors(file, kind)
    if not tensors_in(call):
        raise BadInput(f"{file} holds no tensor, nor a tuple or dict of them.")
    if isinstance(call, Mapping) and all(str(key).startswith("arr_") for key in call):
        return list(call.values())  # np.savez, by position
    return call


def _add_reference(chosen: Chosen, args: argparse.Namespace) -> None:
    """Give an ONNX file its reference, and that model's real inputs if none were given."""
    kind, make = model_flags.kind_of(args.reference), chosen.inputs
    if kind in ("outputs", "onnx"):
        file = model_flags.path(args.reference)
        if kind == "onnx" and OnnxFile(file).fingerprint() == OnnxFile(chosen.model).fingerprint():
            return  # it is its own reference, as if none had been given
        chosen.reference = OrtRunner(file) if kind == "onnx" else _read_call(file, "outputs file")
        chosen.source += f", against {file}"
        return
    first = tensors_in(make(None))[0]
    flags = vars(args) | {"model": args.reference, "onnx_model": None, "file": None}
    original = _module(argparse.Namespace(**flags), first.shape[-1] if first.ndim == 4 else 224)
    chosen.reference, chosen.transform = original.model, original.transform
    chosen.source += f", against {original.source}"
    chosen.tokenizer = original.tokenizer

    def inputs(batch: int | None) -> dict[str, torch.Tensor]:
        made = chosen.named(make(batch))
        real = original.named(original.inputs(batch or len(first)))
        if real.keys().isdisjoint(made):
            real = dict(zip(made, real.values(), strict=False))
        for name, x in made.items():
            if name in real and real[name].ndim == x.ndim:
                made[name] = resized(real[name], x.shape).to(x.dtype)
        return made

    if kind != "factory" and first.ndim and not (args.inputs or args.input_shape):
        chosen.inputs = inputs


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
    program = load_program(path)
    model, (values, keywords) = tracing.runnable(program), program.example_inputs or ((), {})
    example = calls.arguments(model, values) | keywords if keywords else values

    def inputs(batch: int | None) -> Any:
        stated = args.input_shape or args.image_size or not example
        return random_inputs(args, batch, side) if stated else at_batch(example, batch)

    return Chosen(path.name, str(path), model, inputs)
