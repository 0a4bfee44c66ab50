"""From a model's name to the model, its inputs and their ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from trtkit.errors import BadInput
from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes, as_ranges
from trtkit.export.shapes import resolve_shapes
from trtkit.measure.test_inputs import resized
from trtkit.models.example_inputs import InputShape, read_call, require_room
from trtkit.models.kinds import Kind, kind_of
from trtkit.models.model import Model
from trtkit.models.onnx_loader import add_reference, load_onnx_model
from trtkit.models.onnx_model import OnnxModel
from trtkit.models.torch_loaders import LoadOptions, load_torch_model
from trtkit.models.torch_model import TorchModel
from trtkit.models.toy import Toy

SomeModel = TypeVar("SomeModel", bound=Model)


def load_model(
    name: str | Path | Toy,
    *,
    pretrained: bool = True,
    weights: Path | None = None,
    num_classes: int | None = None,
    labels: list[str] | None = None,
    image_size: int | None = None,
    input_shapes: Sequence[InputShape] = (),
    input_files: Sequence[Path] = (),
    batch_sizes: Sequence[int] = (),
    batch_range: Sequence[int] | None = None,
    ranges: Shapes | None = None,
    reference: str | None = None,
    keep_fp32: Sequence[str] = (),
    calibration_paths: Sequence[Path] = (),
    device: str = "cpu",
    with_task: bool = False,
    task_shapes: bool = False,
) -> TorchModel | OnnxModel:
    """Load a model by its name, with example inputs and their ranges.

    Args:
        name: A timm or torchvision name, a Hugging Face id or folder, an .onnx or .pt2 file,
            "package.module:factory", or a `Toy`. A `Path` is an ONNX file, whatever its suffix.
        pretrained: False gives a zoo's or Hugging Face's model random weights.
        weights: A checkpoint of your own.
        num_classes: How many outputs that checkpoint's head has.
        labels: The name of each class, for a classification task.
        image_size: The height and width of an image.
        input_shapes: A shape for each input, which then gets random values.
        input_files: Real calls. The first is the example, and the others are checked too.
        batch_sizes: The batch sizes that will be used. The model starts at the first.
        batch_range: The (min, opt, max) of a dynamic batch.
        ranges: The (min, opt, max) shapes of inputs, by name. Inputs that share a dynamic axis
            inherit its range.
        reference: What an ONNX file must agree with: a model's name, another ONNX file, or a file
            of outputs. `pretrained`, `weights` and `num_classes` then apply to that model.
        keep_fp32: The nodes or operators of an ONNX file that stay in FP32.
        calibration_paths: Files of tensors and folders of images, for quantization.
        device: Where the model runs.
        with_task: Whether to give the model its task, if it has one that these inputs fit.
        task_shapes: Whether that task supplies each size that no argument states.

    Returns:
        An `OnnxModel` for an ONNX file, and otherwise a `TorchModel`.

    Raises:
        BadInput: If the name, a file or a size will not do.
        Unavailable: If the model cannot be downloaded.

    Example:
        ```python
        model = load_model("resnet18", batch_range=(1, 8, 32))
        path = model.onnx("fp16")
        ```
    """
    torch.manual_seed(0)
    if image_size:
        require_room([3, image_size, image_size])
    ranges = as_ranges(ranges)
    calls = [read_call(file, "inputs file") for file in input_files]
    shapes_are_stated = bool(calls or input_shapes)
    kind = _kind(name)
    options = LoadOptions(
        pretrained=pretrained,
        weights=weights,
        num_classes=num_classes,
        labels=labels,
        image_size=image_size,
        own_image_size=with_task and task_shapes,
        input_shapes=input_shapes,
        pairs="token_type_ids" in ranges,
        max_length=_longest_text(ranges),
        with_task=kind != "onnx" and (with_task or labels is not None),
    )

    model: TorchModel | OnnxModel
    if kind == "onnx":
        model = load_onnx_model(
            str(name),
            example=calls[0] if calls else None,
            input_shapes=input_shapes,
            image_size=image_size,
            ranges=ranges,
            batch_range=batch_range,
            batch_sizes=batch_sizes,
        )
        model = _with_real_calls(replace(model, keep_fp32=keep_fp32), calls, input_files)
        if reference:
            model = add_reference(model, reference, options, borrow_inputs=not shapes_are_stated)
    else:
        model = load_torch_model(name if isinstance(name, Toy) else str(name), options)
        model = _with_real_calls(model, calls, input_files)
        if shapes_are_stated and not _fits_its_task(model):
            model.task = None
            model.description += "; these inputs do not fit its task, so it has none"
        if model.task and task_shapes and not (shapes_are_stated or ranges):
            model = _with_task_ranges(model, model.task.shapes, batch_sizes, batch_range)
        elif ranges or batch_range:
            model = _with_ranges(model, ranges, batch_range, resize=not shapes_are_stated)

    if labels is not None and not (model.task and "classification" in model.task.kind):
        raise BadInput(f"--labels names classes, but {model.name} has no classification task here.")
    inputs_are_random = kind in ("onnx", "factory") or bool(input_shapes)
    if inputs_are_random and not (calls or reference):
        model.description += ", on random inputs"
    batch = _first_batch(batch_sizes, batch_range) or model.batch
    return replace(model, batch=batch, device=device, calibration_paths=calibration_paths)


def _kind(name: str | Path | Toy) -> Kind:
    if isinstance(name, Toy):
        return "toy"
    if isinstance(name, Path):
        return "onnx"
    return kind_of(name)


def _first_batch(batch_sizes: Sequence[int], batch_range: Sequence[int] | None) -> int | None:
    if batch_sizes:
        return batch_sizes[0]
    return batch_range[1] if batch_range else None


def _longest_text(ranges: Shapes) -> int | None:
    if "input_ids" not in ranges:
        return None
    _, _, largest = ranges["input_ids"]
    return largest[-1] if largest else None


def _with_real_calls(model: SomeModel, calls: list[Inputs], files: Sequence[Path]) -> SomeModel:
    if not calls:
        return model
    return replace(
        model,
        description=f"{model.description}, on the inputs in {files[0]}",
        make_inputs=lambda batch: model.resize(calls[0], batch),
        further_calls=calls[1:],
    )


def _fits_its_task(model: TorchModel) -> bool:
    """Say whether the task's preprocessing could have made the inputs. No task fits any."""
    if model.task is None:
        return True
    tensors = model.name_inputs(model.make_inputs(None))
    if tensors.keys() != model.task.shapes.keys():
        return False
    takes_images = model.transform is not None
    for name, (low, _, high) in model.task.shapes.items():
        tensor = tensors[name]
        if tensor.ndim != len(low) or tensor.is_floating_point() != takes_images:
            return False
        for axis in range(1, tensor.ndim):
            if not low[axis] <= tensor.shape[axis] <= high[axis]:
                return False
    return True


def _with_task_ranges(
    model: TorchModel,
    shapes: Shapes,
    batch_sizes: Sequence[int],
    batch_range: Sequence[int] | None,
) -> TorchModel:
    """Take the task's ranges, but for the batch if that is stated."""
    ranges = as_ranges(shapes)
    if batch_sizes and not batch_range:
        batch_range = [min(batch_sizes), batch_sizes[0], max(batch_sizes)]
    if batch_range:
        for limits in ranges.values():
            for shape, batch in zip(limits, batch_range, strict=True):
                shape[0] = batch
    _, opt, _ = next(iter(ranges.values()))
    dynamic = {name: limits for name, limits in ranges.items() if limits[0] != limits[2]}
    return replace(_at_opt(replace(model, ranges=dynamic)), batch=opt[0])


def _with_ranges(
    model: TorchModel, ranges: Shapes, batch_range: Sequence[int] | None, *, resize: bool
) -> TorchModel:
    examples = {name: x.shape for name, x in model.name_inputs(model.make_inputs(None)).items()}
    resolved = resolve_shapes(ranges, examples=examples, batch_range=batch_range)
    model = replace(model, ranges=resolved)
    return _at_opt(model) if resize and ranges else model


def _at_opt(model: TorchModel) -> TorchModel:
    """Cut or repeat the made-up inputs to the shapes that their ranges are tuned for."""

    def make_inputs(batch: int | None) -> Inputs:
        made = model.make_inputs(batch)
        tensors = model.name_inputs(made)
        for name, (_, opt, _) in model.ranges.items():
            if name in tensors and tensors[name].ndim == len(opt) > 0:
                shape = [batch or opt[0], *opt[1:]]
                require_room(shape)
                tensors[name] = resized(tensors[name], shape)
        return tensors if isinstance(made, Mapping) else list(tensors.values())

    return replace(model, make_inputs=make_inputs)
