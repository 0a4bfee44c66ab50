"""A model's task, as its own library defines it: the preprocessing, the labels and the answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import timm.data
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms._presets import ImageClassification

from trtkit.deploy.manifest import Manifest
from trtkit.deploy.tasks.image_transforms import Transform, make_transform
from trtkit.deploy.tasks.pipeline import IMAGE_CLASSIFICATION, Answer, Item
from trtkit.errors import BadInput
from trtkit.export.calls import name_inputs
from trtkit.models.task_probes import image_probes, open_probe
from trtkit.paths import StrPath, existing_file

IMAGE_BATCHES = (1, 8, 32)
IMAGENET_CLASSES = 1000

# What the library gives for one item, with texts cut at a length: the embedding or the logits,
# and a classifier's own label and score.
Reference = Callable[[Item, int | None], tuple[Tensor, Answer | None]]


@dataclass
class Task:
    """What a saved folder needs in order to answer raw input, and to be checked on it.

    Attributes:
        kind: One of the constants in `trtkit.deploy.tasks.pipeline`.
        module: The model, in FP32 on the CPU.
        settings: The part of saved.json's "task" that the library decides.
        shapes: Each input's default (min, opt, max) shapes.
        reference: The library's own call.
        reference_name: That call, in words.
        max_length: The number of tokens at which texts are to be cut.
        tokenizer: The model's tokenizer.json.
    """

    kind: str
    module: nn.Module
    settings: Manifest
    shapes: dict[str, list[list[int]]]
    reference: Reference
    reference_name: str
    max_length: int | None = None
    tokenizer: Path | None = None


def read_labels(path: StrPath) -> list[str]:
    """Read a UTF-8 file with one class name on each line.

    Raises:
        BadInput: If it is not UTF-8, or a name is missing.
    """
    path = existing_file(path, "labels file")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    labels = [line.strip() for line in text.rstrip().split("\n")]
    if "" in labels:
        raise BadInput(f"Line {labels.index('') + 1} of {path} is blank. Name a class on each.")
    return labels


def require_one_for_each(labels: Sequence[str], classes: int) -> list[str]:
    """Return the labels, or refuse them if the model has another number of classes."""
    if len(labels) != classes:
        raise BadInput(f"--labels names {len(labels)} classes, and the model has {classes}.")
    return list(labels)


def image_task(
    module: nn.Module, transform: Transform, labels: Sequence[str] | None, own_weights: bool = False
) -> Task:
    """Describe a timm or torchvision classifier.

    Args:
        module: The classifier.
        transform: Its library's preprocessing.
        labels: A name for each class. By default a head of 1,000 has ImageNet's, and any other
            has numbers.
        own_weights: Whether the weights are the user's, whose classes need not be ImageNet's.

    Raises:
        BadInput: If `labels` does not have one name for each class.
    """
    pixels = transform(Image.new("RGB", (64, 64)))
    with torch.no_grad():
        classes = module(pixels[None]).shape[1]
    names = require_one_for_each(labels or _default_labels(classes, own_weights), classes)
    activation = "sigmoid" if classes == 1 else "softmax"  # the softmax of one logit is always 1

    @torch.no_grad()
    def reference(item: Item, _: int | None) -> tuple[Tensor, Answer]:
        (logits,) = module(transform(open_probe(item).convert("RGB"))[None])
        scores = logits.sigmoid() if classes == 1 else logits.softmax(0)
        return logits, {"label": names[logits.argmax()], "score": scores.max().item()}

    if isinstance(transform, ImageClassification):
        preprocessing = _torchvision_preprocessing(transform)
    else:
        preprocessing = _timm_preprocessing(module, pixels)
    library = preprocessing["transform"]["library"]
    return Task(
        kind=IMAGE_CLASSIFICATION,
        module=module,
        settings=preprocessing | {"labels": names, "activation": activation},
        shapes=image_shapes(_first_argument(module), pixels),
        reference=reference,
        reference_name=f"the model with {library}'s transform",
    )


def image_shapes(name: str, pixels: Tensor) -> dict[str, list[list[int]]]:
    """Return the default range of an input that takes batches of such images."""
    return {name: [[batch, *pixels.shape] for batch in IMAGE_BATCHES]}


def scale_and_shift(
    mean: Sequence[float], std: Sequence[float], rescale: float = 1 / 255
) -> list[list[float]]:
    """Write (pixels * rescale - mean) / std as pixels * scale + shift, for each channel."""
    scale = [rescale / deviation for deviation in std]
    shift = [-center / deviation for center, deviation in zip(mean, std, strict=True)]
    return [scale, shift]


def reproduces(preprocessing: Manifest, transform: Transform) -> bool:
    """Say whether resizing to 8 bits and normalizing afterwards gives what `transform` gives."""
    image = open_probe(next(iter(image_probes().values()))).convert("RGB")
    scale, shift = torch.tensor(preprocessing["normalize"])[:, :, None, None]
    pixels = make_transform(preprocessing["transform"])(image) * scale + shift
    return torch.allclose(pixels, transform(image), atol=1e-4)


def _first_argument(module: nn.Module) -> str:
    (name,) = name_inputs(module, [torch.empty(0)])
    return name


def _default_labels(classes: int, own_weights: bool) -> list[str]:
    if own_weights or classes != IMAGENET_CLASSES:
        return [str(number) for number in range(classes)]
    imagenet = timm.data.ImageNetInfo()
    return [imagenet.index_to_description(number) for number in range(classes)]


def _timm_preprocessing(module: nn.Module, pixels: Tensor) -> Manifest:
    config = timm.data.resolve_model_data_config(module, {"input_size": tuple(pixels.shape)})
    options = config | {"normalize": False}
    normalize = scale_and_shift(config["mean"], config["std"])
    return {"transform": {"library": "timm", "options": options}, "normalize": normalize}


def _torchvision_preprocessing(transform: ImageClassification) -> Manifest:
    options = {
        "resize_size": transform.resize_size,
        "crop_size": transform.crop_size,
        "interpolation": transform.interpolation.value,
    }
    return {
        "transform": {"library": "torchvision", "options": options},
        "normalize": scale_and_shift(transform.mean, transform.std),
    }
