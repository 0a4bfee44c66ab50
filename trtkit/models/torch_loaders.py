"""From a name to a PyTorch module and example inputs, for each place that modules come from."""

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import timm
import torch

from trtkit.errors import BadInput, brief
from trtkit.export import calls, tracing
from trtkit.export.calls import Inputs
from trtkit.models.classifiers import Classifier, has_fixed_size, load_classifier
from trtkit.models.example_inputs import (
    DEFAULT_IMAGE_SIZE,
    InputShape,
    at_batch,
    random_inputs,
    require_room,
)
from trtkit.models.kinds import kind_of
from trtkit.models.pt2 import load_program
from trtkit.models.tensor_files import load_weights
from trtkit.models.torch_model import TorchModel
from trtkit.models.toy import PATCH_SIZE, Toy
from trtkit.paths import existing_file


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `load_model` that the loaders need.

    Attributes:
        own_image_size: Whether a zoo's model defaults to the size that it was trained on.
        pairs: Whether a text model is to take pairs of texts.
        max_length: The most tokens that a text model is to take, if the user stated that.
    """

    pretrained: bool
    weights: Path | None
    num_classes: int | None
    labels: list[str] | None
    image_size: int | None
    own_image_size: bool
    input_shapes: Sequence[InputShape]
    pairs: bool
    max_length: int | None
    with_task: bool

    @property
    def side(self) -> int:
        """The image size for a model that has none of its own."""
        return self.image_size or DEFAULT_IMAGE_SIZE

    def random_inputs(self, batch: int | None) -> Inputs:
        """Return random tensors of the stated shapes, or else one batch of images."""
        return random_inputs(self.input_shapes or [InputShape([3, self.side, self.side])], batch)


def load_torch_model(name: str | Toy, options: LoadOptions) -> TorchModel:
    """Load any model but an ONNX file.

    Args:
        name: A name as `load_model` takes it.
        options: Its weights, and the sizes of its inputs.

    Returns:
        The model, with no ranges yet.

    Raises:
        BadInput: If the name, the weights or a size will not do.
        Unavailable: If the model cannot be downloaded.
    """
    torch.manual_seed(0)  # so that random weights are the same in an export and in its reference
    if isinstance(name, Toy):
        return _load_toy(name, options.side)
    kind = kind_of(name)
    if kind == "zoo":
        return _load_from_zoo(name, options)
    if kind == "hugging_face":
        return _load_from_hugging_face(name, options)
    if kind == "pt2":
        return _load_pt2(name, options)
    if kind == "factory":
        return _load_from_factory(name, options)
    raise BadInput(f"{name} holds tensors, not a model. Name the model, and give it as weights.")


def _with_photos(name: str, classifier: Classifier, side: int) -> TorchModel:
    def photos(batch: int | None) -> Inputs:
        require_room([batch or 1, 3, side, side])
        return [classifier.photo_batch(batch or 1)]

    return TorchModel(
        name=name,
        description=classifier.source,
        module=classifier.model,
        make_inputs=photos,
        transform=classifier.transform,
    )


def _load_toy(toy: Toy, side: int) -> TorchModel:
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in toy.build().parameters())
    require_room([weights], "A model")
    if toy.attention:
        tokens = (side // toy.settings.get("patch_size", PATCH_SIZE)) ** 2
        require_room([tokens, tokens], "An attention matrix")
    transform = timm.data.create_transform(side)
    classifier = Classifier(toy.build(), transform, f"{toy.name}, RANDOM weights")
    return _with_photos(toy.name, classifier, side)


def _load_from_zoo(name: str, options: LoadOptions) -> TorchModel:
    zoo_name = name.replace("timm/", "timm:")
    # A ViT's checkpoint holds an embedding for each position, so it fits only one size.
    size_is_in_the_weights = options.weights is not None and has_fixed_size(zoo_name)
    use_own_size = options.own_image_size or size_is_in_the_weights
    classifier = load_classifier(
        zoo_name,
        pretrained=options.pretrained,
        image_size=options.image_size if use_own_size else options.side,
        weights=options.weights,
        num_classes=options.num_classes,
    )
    model = _with_photos(name, classifier, options.side)
    model.file = options.weights
    if options.with_task:
        from trtkit.models.tasks import image_task

        model.task = image_task(
            classifier.model,
            classifier.transform,
            labels=options.labels,
            own_weights=options.weights is not None,
        )
    return model


def _load_from_hugging_face(name: str, options: LoadOptions) -> TorchModel:
    from trtkit.models.hugging_face import load_hugging_face  # Transformers takes seconds

    loaded = load_hugging_face(
        name,
        pretrained=options.pretrained,
        weights=options.weights,
        num_classes=options.num_classes,
        image_size=options.image_size,
        labels=options.labels,
        pairs=options.pairs,
        max_length=options.max_length,
    )
    return TorchModel(
        name=name,
        description=loaded.description,
        module=loaded.module,
        file=options.weights,
        make_inputs=options.random_inputs if options.input_shapes else loaded.make_inputs,
        transform=loaded.transform,
        tokenizer=loaded.tokenizer,
        task=loaded.task if options.with_task else None,
    )


def _load_from_factory(name: str, options: LoadOptions) -> TorchModel:
    module_name, _, function_name = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        factory = getattr(importlib.import_module(module_name), function_name)
        module = factory()
    except Exception as error:  # the user's own code
        raise BadInput(f"Calling the factory {name} failed. {brief(error)}") from error
    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"{name} returned a {type(module).__name__}, not a torch.nn.Module.")
    description = name
    if options.weights:
        description += f", {load_weights(module, options.weights)}"
    return TorchModel(
        name=name,
        description=description,
        module=module,
        file=options.weights,
        make_inputs=options.random_inputs,
    )


def _load_pt2(name: str, options: LoadOptions) -> TorchModel:
    path = existing_file(name, "exported program")
    program = load_program(path)
    module = tracing.runnable(program)
    model = TorchModel(
        name=path.name,
        description=str(path),
        module=module,
        file=path,
        make_inputs=options.random_inputs,
    )
    positional, keywords = program.example_inputs or ((), {})
    example = calls.arguments(module, positional) | keywords if keywords else positional
    if options.input_shapes or options.image_size or not example:
        return model
    return replace(model, make_inputs=lambda batch: at_batch(example, batch))
