"""An ONNX file that the flags name. Its own axes say which sizes are open, and which are one."""

import argparse

import torch

from trtkit.cli import model_flags
from trtkit.models.chosen import Chosen, random_tensor
from trtkit.errors import BadInput
from trtkit.export.inputs import Shapes, as_ranges
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.plain_onnx import is_placeholder
from trtkit.runtime.engine import InputSpec


def from_onnx(args: argparse.Namespace) -> Chosen:
    file = OnnxFile(args.onnx_model or args.model or args.file)
    specs, given = file.specs, [rest for rest, _ in args.input_shape or ()]
    if given and len(given) != len(specs):
        raise BadInput(f"Give --input-shape once for each of {[spec.name for spec in specs]}.")
    # The sizes after the first axis that a flag states.
    stated = {spec.name: rest for spec, rest in zip(specs, given, strict=False)}
    if args.image_size:
        stated = {s.name: _picture(s, args.image_size) for s in specs if len(s.low) == 4}
    open_batch = [spec.name for spec in specs if spec.low[:1] != spec.high[:1]]
    if args.range:
        ranges = _follow_names(file, dict(args.range))
    else:
        ranges = _stored_ranges(file, args, stated)

    def inputs(batch: int | None) -> list[torch.Tensor]:
        tensors = []
        for spec in specs:
            if spec.name not in (*stated, *ranges) and spec.low[1:] != spec.high[1:]:
                raise BadInput(
                    f"Input {spec.name!r} has shape {spec.allowed}: give --input-shape or --range."
                )
            shape = list(ranges[spec.name][1] if spec.name in ranges else spec.low)
            shape[1:] = stated.get(spec.name) or shape[1:]
            if batch and shape and spec.name in (open_batch or [spec.name]):
                shape[0] = batch
            tensors.append(spec.validate_input(random_tensor(shape, spec.dtype), torch.device("cpu")))
        return tensors

    source = f"{file.path}, {file.precision}"
    return Chosen(file.path.name, source, file.path, inputs, ranges=ranges, open_batch=open_batch)


def _picture(spec: InputSpec, side: int) -> list[int]:
    """Give `side` to the open axes after the first, wherever the channels are."""
    limits = list(zip(spec.low[1:], spec.high[1:], strict=True))
    sizes = [low if low == high else side for low, high in limits]
    if sizes.count(side) < 2 or all(low != high for low, high in limits):
        raise BadInput(
            f"Input {spec.name!r} has shape {spec.allowed}, in which --image-size finds no height "
            f"and width to set to {side}. Give --input-shape or --range."
        )
    return sizes


def _follow_names(file: OnnxFile, ranges: Shapes) -> Shapes:
    """Add a range for each input whose open axes all have the name of an axis that has one."""
    axes = {value.name: value.type.tensor_type.shape.dim for value in file.inputs}
    known = {
        axis.dim_param: sizes
        for name, shapes in ranges.items()
        for axis, *sizes in zip(axes.get(name, ()), *shapes, strict=False)
        if not is_placeholder(axis.dim_param)
    }
    followed = {}
    for name, dims in axes.items():
        sizes = [[d.dim_value] * 3 if d.dim_value > 0 else known.get(d.dim_param, []) for d in dims]
        if all(sizes) and any(axis.dim_param for axis in dims):
            followed[name] = list(zip(*sizes, strict=True))
    return followed | dict(ranges)


def _stored_ranges(
    file: OnnxFile, args: argparse.Namespace, stated: dict[str, list[int]]
) -> Shapes:
    """Return the ranges that `export` left in the file, but for the sizes that flags state."""
    ranges, asked = as_ranges(file.shapes), model_flags.batches(args)
    batches = args.batch_range or (args.batch_size and [min(asked), asked[0], max(asked)])
    for name, shapes in ranges.items():
        for place, shape in enumerate(filter(None, shapes)):
            shape[0] = batches[place] if batches else shape[0]
            shape[1:] = stated.get(name, shape[1:])
    return ranges
