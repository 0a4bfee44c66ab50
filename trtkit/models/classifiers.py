"""ImageNet classifiers from timm and torchvision, each with its own preprocessing."""

import difflib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import timm
import torch
import torchvision
from PIL import Image
from torchvision.models import get_model, get_model_weights, list_models

from trtkit import hub
from trtkit.errors import BadInput, Unavailable, brief
from trtkit.models.images import Transform, photo_crops
from trtkit.models.tensor_files import load_weights
from trtkit.paths import StrPath

IMAGENET_CLASSES = 1000
NEAR_MATCHES = 5
# torchvision turns `transform_input` on only with its own weights, and so every model that was
# fine-tuned from them has it. The auxiliary heads are used only in training.
AS_PRETRAINED = {"transform_input": True, "aux_logits": False, "init_weights": False}
AUXILIARY_HEADS = {"inception_v3": ("AuxLogits",), "googlenet": ("aux1", "aux2")}


@dataclass(frozen=True, repr=False)
class Classifier:
    """An image classifier, as `load_classifier` returns it.

    Attributes:
        model: The module, in evaluation mode.
        transform: The preprocessing that it was trained with, from a PIL image to a tensor.
        source: Where the model and its weights came from.
    """

    model: torch.nn.Module
    transform: Transform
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
    """List every name that `load_classifier` takes.

    Returns:
        The names, each with its zoo's prefix. timm's come first.

    Example:
        ```python
        resnets = [name for name in model_names() if "resnet" in name]
        ```
    """
    from_timm = sorted({*timm.list_models(), *timm.list_pretrained()})
    names = [f"timm:{name}" for name in from_timm]
    return names + [f"torchvision:{name}" for name in list_models(torchvision.models)]


def find_model(name: str) -> list[str]:
    """Look a model up in both zoos.

    Args:
        name: A name, with or without "timm:" or "torchvision:".

    Returns:
        The full names that it stands for.

    Raises:
        BadInput: If there are none. The message lists near matches.
    """
    found = [full for full in model_names() if name in (full, full.partition(":")[2])]
    if found:
        return found
    bare_names = list(dict.fromkeys(full.partition(":")[2] for full in model_names()))
    wanted = name.rpartition(":")[2].lower()
    near = difflib.get_close_matches(wanted, bare_names, NEAR_MATCHES)
    near += [bare for bare in bare_names if wanted in bare][:NEAR_MATCHES]
    hint = f" Near matches: {', '.join(dict.fromkeys(near))}" if near else ""
    raise BadInput(f"Neither timm nor torchvision has a model {name!r}.{hint}")


def has_fixed_size(name: str) -> bool:
    """Say whether a model is built for one image size, as a ViT is."""
    zoo, _, name = find_model(name)[0].partition(":")
    if zoo == "timm":
        return bool(timm.models.get_pretrained_cfg(name).fixed_input_size)
    return name.startswith("vit_")


def load_classifier(
    name: str,
    pretrained: bool = True,
    image_size: int | None = None,
    *,
    weights: StrPath | None = None,
    num_classes: int | None = None,
) -> Classifier:
    """Load an image classifier with its preprocessing.

    Args:
        name: One of `model_names()`. A name in both zoos means timm's, unless it starts with
            "torchvision:".
        pretrained: False gives random weights, and downloads nothing.
        image_size: Replaces the model's usual height and width, in pixels.
        weights: A checkpoint of your own. The model is built as its pretrained form is.
        num_classes: How many outputs that checkpoint's head has.

    Returns:
        Its `model`, its `transform` and their `source`.

    Raises:
        BadInput: If there is no such model, or the checkpoint does not fit it.
        Unavailable: If the pretrained weights cannot be downloaded.

    Example:
        ```python
        resnet = load_classifier("resnet50")
        logits = resnet.model(resnet.preprocess([load_image("cat.jpg")]))
        ```
    """
    zoo, _, name = find_model(name)[0].partition(":")
    download = pretrained and not weights
    if download and num_classes not in (None, IMAGENET_CLASSES):
        raise BadInput(f"No pretrained head has {num_classes} classes: give your own weights.")
    options: dict[str, object] = {"num_classes": num_classes} if num_classes else {}
    auxiliary_heads = AUXILIARY_HEADS.get(name, ()) if zoo == "torchvision" else ()
    if weights and auxiliary_heads:
        options |= AS_PRETRAINED
    load = _from_timm if zoo == "timm" else _from_torchvision
    loaded = load(name, pretrained=download, size=image_size, options=options)
    if weights:
        source = load_weights(loaded.model, weights, training_only=auxiliary_heads)
    elif pretrained:
        source = f"pretrained weights {loaded.source}"
    else:
        source = "RANDOM weights"
        _keep_signal_alive(loaded.model, loaded.photo_batch(4))
    model = loaded.model.eval().requires_grad_(False)
    return Classifier(model, loaded.transform, f"{zoo}:{name}, {source}")


def _keep_signal_alive(model: torch.nn.Module, example: torch.Tensor) -> None:
    """Make an untrained model's output depend on all of it, so that a check means something.

    Weights that start at or near zero switch off a head or a whole branch. And each batch norm
    needs its input's scale, or values may fade out of FP16's range. It is given 8 times that:
    near 1, untrained SiLU layers magnify rounding until no FP16 form can pass.
    """
    seeded = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_a_scale = name.endswith(("weight", "gamma", "layer_scale"))
        if not is_a_scale or weight.abs().max() > 1e-4:
            continue
        if weight.squeeze().ndim > 1:
            weight.data.normal_(0, weight[0].numel() ** -0.5, generator=seeded)
        else:
            weight.data.fill_(0.2)

    def adopt_scale(norm: torch.nn.BatchNorm2d, inputs: tuple[torch.Tensor, ...]) -> None:
        assert norm.running_var is not None
        norm.running_var.fill_(64 * inputs[0].square().mean((1, 2, 3)).max())

    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(adopt_scale) for norm in norms]
    # An image size that the model cannot take is reported where the model is run.
    with torch.no_grad(), suppress(RuntimeError, AssertionError):
        model.eval()(example)
    for hook in hooks:
        hook.remove()


def _from_timm(
    name: str, *, pretrained: bool, size: int | None, options: dict[str, object]
) -> Classifier:
    config = timm.models.get_pretrained_cfg(name)
    if size and config.fixed_input_size and size != config.input_size[-1]:
        options = options | {"img_size": size}
    if pretrained:
        if not config.hf_hub_id:
            raise Unavailable(f"Hugging Face has no timm weights for {name}. Try --no-pretrained.")
        file = hub.model_folder(config.hf_hub_id) / "model.safetensors"
        options = options | {"pretrained_cfg_overlay": {"file": str(file), "custom_load": False}}
    try:
        model = timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # a damaged file, or a size that the model cannot take
        raise BadInput(f"timm could not make {name}. {brief(error)}") from error
    settings = timm.data.resolve_model_data_config(model, {"img_size": size})
    return Classifier(model, timm.data.create_transform(**settings), config.hf_hub_id)


def _from_torchvision(
    name: str, *, pretrained: bool, size: int | None, options: dict[str, object]
) -> Classifier:
    weights = get_model_weights(name).DEFAULT
    transform = weights.transforms()
    if size:
        resize = round(size * transform.resize_size[0] / transform.crop_size[0])
        transform = weights.transforms(crop_size=size, resize_size=resize)
    if not pretrained and has_fixed_size(f"torchvision:{name}"):
        options = options | {"image_size": transform.crop_size[0]}
    try:
        model = get_model(name, weights=weights if pretrained else None, **options)
    except (OSError, RuntimeError) as error:
        raise Unavailable(
            f"torchvision's weights for {name} could not be downloaded. To use a local copy, put "
            f"{weights.url.rpartition('/')[2]} in {torch.hub.get_dir()}/checkpoints. "
            f"({brief(error, 120)})"
        ) from error
    except AssertionError as error:  # a size that is no multiple of the patch
        raise BadInput(f"torchvision could not make {name}. {brief(error)}") from error
    return Classifier(model, transform, str(weights))
