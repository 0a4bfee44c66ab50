"""Rebuilding a library's image preprocessing from saved.json. Saved folders carry a copy."""

from collections.abc import Callable

from PIL.Image import Image
from torch import Tensor

from ..manifest import Manifest

Transform = Callable[[Image], Tensor]


def make_transform(settings: Manifest) -> Transform:
    """Return the function from an RGB image to a model's pixels.

    Args:
        settings: The `library` that does it, and the `options` that it takes.
    """
    makers = {"timm": _timm, "torchvision": _torchvision, "transformers": _transformers}
    return makers[settings["library"]](settings["options"])


def _timm(options: Manifest) -> Transform:
    import timm.data

    return timm.data.create_transform(**options)


def _torchvision(options: Manifest) -> Transform:
    from torchvision import transforms

    interpolation = transforms.InterpolationMode(options["interpolation"])
    steps = [
        transforms.Resize(options["resize_size"], interpolation),
        transforms.CenterCrop(options["crop_size"]),
        transforms.PILToTensor(),
    ]
    return transforms.Compose(steps)


def _transformers(options: Manifest) -> Transform:
    import transformers

    processor = getattr(transformers, options["class"]).from_dict(dict(options["config"]))
    return lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0]
