"""From an ONNX file to an `OnnxModel`. The file's own axes say which sizes are dynamic."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from trtkit.errors import BadInput
from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.shapes import batch_axes, resolve_shapes
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import resized
from trtkit.models.example_inputs import InputShape, random_tensor, read_call
from trtkit.models.kinds import kind_of
from trtkit.models.onnx_model import OnnxModel
from trtkit.models.torch_loaders import LoadOptions, load_torch_model
from trtkit.models.torch_model import TorchModel
from trtkit.runtime.input_spec import InputSpec
from trtkit.runtime.ort_runner import OrtRunner

SampleShapes = Mapping[str, Sequence[int]]  # by input: the sizes after the first axis


def load_onnx_model(
    path: str | Path,
    *,
    example: Inputs | None,
    input_shapes: Sequence[InputShape],
    image_size: int | None,
    ranges: Shapes,
    batch_range: Sequence[int] | None,
    batch_sizes: Sequence[int],
) -> OnnxModel:
    """Open an ONNX file, and work out its ranges.

    Args:
        path: The file.
        example: A real call, if the user gave one.
        input_shapes: As for `load_model`, like the rest.
        image_size: The size of each image's dynamic height and width.
        ranges: These replace all the ranges that an export left in the file.
        batch_range: This replaces the batch's part of those.
        batch_sizes: So do these, if there is no `batch_range`.

    Returns:
        The model, with random inputs and no reference.

    Raises:
        BadInput: If the file is damaged, or the stated sizes do not suit it.
    """
    file = OnnxFile(path)
    sample_shapes = _sample_shapes(file.specs, input_shapes, image_size)
    stored = {} if ranges else file.shapes
    if stored and batch_sizes and not batch_range:
        batch_range = [min(batch_sizes), batch_sizes[0], max(batch_sizes)]

    def make_inputs(batch: int | None) -> Inputs:
        return _random_inputs(file, model.ranges, sample_shapes, batch)

    model = OnnxModel(
        name=file.path.name,
        description=f"{file.path}, {file.precision}",
        onnx_file=file,
        file=file.path,
        make_inputs=make_inputs,
    )
    examples = {} if example is None else model.name_inputs(example)
    model.ranges = resolve_shapes(
        ranges,
        examples={name: x.shape for name, x in examples.items()},
        dims=file.dims,
        batch_range=batch_range,
        sample_shapes=sample_shapes,
        stored=stored,
    )
    return model


def add_reference(
    model: OnnxModel, reference: str, options: LoadOptions, *, borrow_inputs: bool
) -> OnnxModel:
    """Give an ONNX file what it must agree with.

    Args:
        model: The file, with its inputs.
        reference: A model's name, another ONNX file, or a file of outputs.
        options: How to load a model.
        borrow_inputs: Whether that model's real inputs are to replace the random ones.

    Returns:
        A copy of `model`, with the reference, and with its preprocessing if that is known.
    """
    kind = kind_of(reference)
    if kind in ("onnx", "tensors"):
        return _against_a_file(model, Path(reference).expanduser())
    first = tensors_in(model.make_inputs(None))[0]
    if first.ndim == 4 and kind == "zoo":
        options = replace(options, image_size=first.shape[-1])
    original = load_torch_model(reference, options)
    checked = replace(
        model,
        description=f"{model.description}, against {original.description}",
        original=original.module,
        transform=original.transform,
        tokenizer=original.tokenizer,
    )
    if not borrow_inputs or kind == "factory" or first.ndim == 0:
        return checked
    return replace(checked, make_inputs=lambda batch: _borrowed_inputs(model, original, batch))


def _against_a_file(model: OnnxModel, path: Path) -> OnnxModel:
    description = f"{model.description}, against {path}"
    if kind_of(path) == "tensors":
        return replace(model, description=description, original=read_call(path, "outputs file"))
    if OnnxFile(path).fingerprint() == model.onnx_file.fingerprint():
        return model  # it is its own reference, as if none had been given
    return replace(model, description=description, original=OrtRunner(path))


def _borrowed_inputs(model: OnnxModel, original: TorchModel, batch: int | None) -> Inputs:
    """Return the original's real inputs, in the names, shapes and types of the file's."""
    inputs = model.name_inputs(model.make_inputs(batch))
    samples = len(next(iter(inputs.values())))
    real = original.name_inputs(original.make_inputs(samples))
    if real.keys().isdisjoint(inputs):
        real = dict(zip(inputs, real.values(), strict=False))
    for name, made_up in inputs.items():
        if name in real and real[name].ndim == made_up.ndim:
            inputs[name] = resized(real[name], made_up.shape).to(made_up.dtype)
    return inputs


def _sample_shapes(
    specs: Sequence[InputSpec], input_shapes: Sequence[InputShape], image_size: int | None
) -> SampleShapes:
    if input_shapes and len(input_shapes) != len(specs):
        raise BadInput(f"Give --input-shape once for each of {[spec.name for spec in specs]}.")
    if image_size:
        return {spec.name: _image_shape(spec, image_size) for spec in specs if len(spec.low) == 4}
    return {spec.name: shape.sizes for spec, shape in zip(specs, input_shapes, strict=False)}


def _image_shape(spec: InputSpec, side: int) -> list[int]:
    """Give `side` to the dynamic axes after the first, wherever the channels are."""
    limits = list(zip(spec.low[1:], spec.high[1:], strict=True))
    sizes = [low if low == high else side for low, high in limits]
    channels_are_unknown = all(low != high for low, high in limits)
    if sizes.count(side) < 2 or channels_are_unknown:
        raise BadInput(
            f"Input {spec.name!r} has shape {spec.allowed}, in which --image-size finds no height "
            f"and width to set to {side}. Give --input-shape or --range."
        )
    return sizes


def _random_inputs(
    file: OnnxFile, ranges: Shapes, sample_shapes: SampleShapes, batch: int | None
) -> list[torch.Tensor]:
    axes = batch_axes(file.dims)
    tensors = []
    for spec in file.specs:
        own_batch_axes = axes.get(spec.name, [])
        if spec.name in ranges:
            _, opt, _ = ranges[spec.name]
            shape = list(opt)
        else:
            shape = list(spec.low)
        if spec.name in sample_shapes:
            shape[1:] = sample_shapes[spec.name] or shape[1:]
        elif spec.name not in ranges:
            _require_known_sizes(spec, own_batch_axes)
        if batch:
            for axis in own_batch_axes:
                shape[axis] = batch
        tensor = random_tensor(shape, spec.dtype)
        tensors.append(spec.validate_input(tensor, torch.device("cpu")))
    return tensors


def _require_known_sizes(spec: InputSpec, own_batch_axes: Sequence[int]) -> None:
    for axis in range(1, len(spec.low)):
        if spec.low[axis] != spec.high[axis] and axis not in own_batch_axes:
            raise BadInput(
                f"Input {spec.name!r} has shape {spec.allowed}: give --input-shape or --range."
            )
