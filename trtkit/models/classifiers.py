"""ImageNet classifiers from timm and torchvision, each with its own preprocessing."""

import difflib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import timm
import torch
import torchvision
from PIL import Image
from torchvision.models import get_model, get_model_weights, list_models

from trtkit import hub
from trtkit.errors import BadInput, Unavailable, brief
from trtkit.paths import StrPath
from trtkit.models.tensor_files import load_weights
from trtkit.models.images import photo_crops


@dataclass(frozen=True, repr=False)
class Classifier:
    """A model in evaluation mode, the transform that it was trained for, and where it is from."""

    model: torch.nn.Module
    transform: Callable[[Image.Image], torch.Tensor]
    source: str

    def preprocess(self, images: Sequence[Image.Image]) -> torch.Tensor:
        """Turn PIL images into one batch for the model."""
        return torch.stack([self.transform(image) for image in images])

    def photo_batch(self, size: int) -> torch.Tensor:
        """Return `size` different crops of the shipped photographs, ready for the model."""
        return self.preprocess(photo_crops(size))

    def __repr__(self) -> str:
        return self.source


@cache
def model_names() -> list[str]:
    """Return every name that `load_classifier` takes, with its zoo's prefix. timm's come first."""
    from_timm = sorted({*timm.list_models(), *timm.list_pretrained()})
    from_torchvision = list_models(torchvision.models)
    return [f"timm:{n}" for n in from_timm] + [f"torchvision:{n}" for n in from_torchvision]


def find_model(name: str) -> list[str]:
    """Return the full names that `name` stands for, or raise an error with near matches."""
    found = [full for full in model_names() if name in (full, full.partition(":")[2])]
    if not found:
        bare = list(dict.fromkeys(full.partition(":")[2] for full in model_names()))
        wanted = name.rpartition(":")[2].lower()
        near = difflib.get_close_matches(wanted, bare, 5) + [n for n in bare if wanted in n][:5]
        hint = f" Near matches: {', '.join(dict.fromkeys(near))}" if near else ""
        raise BadInput(f"Neither timm nor torchvision has a model {name!r}.{hint}")
    return found


def load_classifier(
    name: str,
    pretrained: bool = True,
    image_size: int | None = None,
    *,
    weights: StrPath | None = None,
    num_classes: int | None = None,
) -> Classifier:
    """Load an image classifier: its `model`, its `transform` and their `source`.

    A `name` in both zoos means timm's, unless it starts "torchvision:". Without `pretrained` the
    weights are random. `image_size` replaces the model's usual side, in pixels. `weights` is a
    checkpoint of your own, for a model with `num_classes` outputs.

    Example:

        resnet = load_classifier("resnet50")
        logits = resnet.model(resnet.preprocess([load_image("cat.jpg")]))
    """
    zoo, _, name = find_model(name)[0].partition(":")
    if pretrained and not weights and num_classes not in (None, 1000):
        raise BadInput(f"No pretrained head has {num_classes} classes: give your own weights.")
    load = _from_timm if zoo == "timm" else _from_torchvision
    options = {"num_classes": num_classes} if num_classes else {}
    model, transform, source = load(name, pretrained and not weights, image_size, options)
    described = f"pretrained weights {source}" if pretrained else "RANDOM weights"
    if weights:
        described = load_weights(model, weights)
    elif not pretrained:
        _keep_signal_alive(model, torch.stack([*map(transform, photo_crops(4))]))
    return Classifier(model.eval().requires_grad_(False), transform, f"{zoo}:{name}, {described}")


def _keep_signal_alive(model: torch.nn.Module, example: torch.Tensor) -> None:
    """Make an untrained model's output depend on all of it, so that a check means something.

    Weights that start at or near zero switch off a head or a whole branch. And each batch norm
    needs its input's scale, or values may fade out of FP16's range. It is given 8 times that:
    near 1, untrained SiLU layers magnify rounding until no FP16 form can pass.
    """
    seeded = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(("weight", "gamma", "layer_scale")) and weight.abs().max() <= 1e-4:
            if weight.squeeze().ndim > 1:
                weight.data.normal_(0, weight[0].numel() ** -0.5, generator=seeded)
            else:
                weight.data.fill_(0.2)

    def adopt(norm: Any, given: tuple[torch.Tensor, ...]) -> None:
        norm.running_var.fill_(64 * given[0].square().mean((1, 2, 3)).max())

    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(adopt) for norm in norms]
    # An image size that the model cannot take is reported where the model is run.
    with torch.no_grad(), suppress(RuntimeError, AssertionError):
        model.eval()(example)
    for hook in hooks:
        hook.remove()


def _from_timm(name: str, pretrained: bool, size: int | None, options: Any) -> Any:
    config = timm.models.get_pretrained_cfg(name)
    if size and config.fixed_input_size and size != config.input_size[-1]:
        options["img_size"] = size
    if pretrained:
        if not config.hf_hub_id:
            raise Unavailable(f"Hugging Face has no timm weights for {name}. Try --no-pretrained.")
        weights = hub.model_folder(config.hf_hub_id) / "model.safetensors"
        options["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": False}
    try:
        model = timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # a damaged file, or a size that the model cannot take
        raise BadInput(f"timm could not make {name}. {brief(error)}") from error
    settings = timm.data.resolve_model_data_config(model, {"img_size": size})
    return model, timm.data.create_transform(**settings), config.hf_hub_id


def _from_torchvision(name: str, pretrained: bool, size: int | None, options: Any) -> Any:
    weights = get_model_weights(name).DEFAULT
    try:
        model = get_model(name, weights=weights if pretrained else None, **options)
    except (OSError, RuntimeError) as error:
        raise Unavailable(
            f"torchvision's weights for {name} could not be downloaded. To use a local copy, put "
            f"{weights.url.rpartition('/')[2]} in {torch.hub.get_dir()}/checkpoints. "
            f"({brief(error, 120)})"
        ) from error
    transform = weights.transforms()
    if size:
        resize = round(size * transform.resize_size[0] / transform.crop_size[0])
        transform = weights.transforms(crop_size=size, resize_size=resize)
    return model, transform, str(weights)
