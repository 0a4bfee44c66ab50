"""ImageNet's classes, and accuracy on a folder of its images."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo

from trtkit.errors import BadInput
from trtkit.prefetch import in_groups, read_ahead
from trtkit.measure.accuracy import hits, in_whole_batches
from trtkit.paths import StrPath
from trtkit.progress import progress
from trtkit.models.images import images_in, load_image

CLASSES = 1000
KEPT_VALUES = 100_000_000  # a folder this small is decoded once, for every model that it scores
INFO = ImageNetInfo("imagenet-1k")
LABELS = {wordnet_id: label for label, wordnet_id in enumerate(INFO.label_names())}


def top_labels(logits: torch.Tensor, k: int = 1) -> list[list[tuple[str, float]]]:
    """Return each image's `k` likeliest (name, probability), from `logits` of (images, 1000)."""
    _require_classes(logits)
    chances, classes = logits.float().softmax(-1).topk(k)
    names = [[INFO.index_to_description(n).split(",")[0] for n in row] for row in classes.tolist()]
    return [list(zip(*pair, strict=True)) for pair in zip(names, chances.tolist(), strict=True)]


def _require_classes(logits: Any, names: Sequence[str] = ()) -> None:
    shape, classes = tuple(getattr(logits, "shape", ())), len(names) or CLASSES
    if len(shape) != 2 or shape[1] != classes:
        whose = f"Scores for the folders {', '.join(names):.200}" if names else "ImageNet scores"
        raise BadInput(f"{whose} have shape (images, {classes}), not {shape}.")


@dataclass(frozen=True, repr=False)
class Accuracy:
    """How many of `images` had their class first, and among the first five."""

    top1: int
    top5: int
    images: int

    def as_fields(self) -> dict[str, Any]:
        """Return the entries for a results row, in percent."""
        top1, top5 = (100 * right / self.images for right in (self.top1, self.top5))
        return {"top1": top1, "top5": top5, "images": self.images}

    def __repr__(self) -> str:
        return f"top-1 {self.top1}/{self.images}, top-5 {self.top5}/{self.images}"


class ImageNetFolder:
    """Scores models on the images in `root`, or `root`/val, with a folder for each class.

    `transform` turns a PIL image into a tensor. Folders are named by WordNet id, such as
    n01440764, and any may be missing. With `own_classes` they have any names and are numbered in
    sorted order, as torchvision's `ImageFolder` does it, so none may be missing.
    """

    def __init__(
        self, root: StrPath, transform: Callable[..., torch.Tensor], own_classes: bool = False
    ) -> None:
        root = Path(root).expanduser()
        if not root.is_dir():
            raise BadInput(f"The image folder {root} does not exist.")
        folders = _folders(root / "val") or _folders(root)
        splits = [f for f in folders if re.search("train|test|val", f.name.lower()) and _folders(f)]
        if own_classes and splits:
            split = min(splits, key=lambda folder: "train" in folder.name.lower())
            raise BadInput(f"{root} holds splits, not classes. Give one of them, such as {split}.")
        if own_classes:
            labels = {folder: label for label, folder in enumerate(folders)}
        else:
            labels = {f: LABELS[f.name.lower()] for f in folders if f.name.lower() in LABELS}
        self.classes = [folder.name for folder in folders] if own_classes else []
        self.transform, self.samples = transform, _images(labels)
        if not self.samples:
            raise BadInput(
                f"{root} has no labelled images. Give each class a folder, for ImageNet named by "
                "its WordNet id, such as val/n01440764/. Given the devkit, "
                "torchvision.datasets.ImageNet(root, split='val') sorts the flat ILSVRC2012 files."
            )

    def __len__(self) -> int:
        return len(self.samples)

    def batches(self, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield transformed images and their labels, `size` at a time. The last may be short."""
        return self._load(in_groups(self.samples, size))

    def _load(self, groups: list[Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        loaded = read_ahead(lambda sample: self.transform(load_image(sample[0])), groups)
        for group, images in zip(groups, loaded, strict=True):
            yield torch.stack(images), torch.tensor([label for _, label in group])

    @cached_property
    def _decoded(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(self.batches(128))

    def sample(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return up to `count` images and their labels, spread evenly over the classes."""
        return next(self._load([self.samples[:: math.ceil(len(self) / count)]]))

    def accuracy(self, model: Callable[..., Any], like: torch.Tensor) -> Accuracy:
        """Count `model`'s `top1` and `top5` hits, in batches of `like`'s size, type and device."""

        def score(images: torch.Tensor) -> torch.Tensor:
            logits = model(images.to(like, copy=True))
            _require_classes(logits, self.classes)
            return logits

        top1 = top5 = 0
        classes = len(self.classes) or CLASSES
        small = len(self) * like[0].numel() <= KEPT_VALUES
        with torch.no_grad(), progress(None, "Scoring", total=len(self), unit=" images") as bar:
            for images, labels in self._decoded if small else self.batches(len(like)):
                logits = in_whole_batches(score, images, len(like))
                top1 += hits(logits, labels)
                top5 += hits(logits, labels, min(5, classes))
                bar.update(len(labels))
        if top1 <= len(self) * (1 / classes + 0.009):
            warnings.warn(
                f"Top-1 is {top1}/{len(self)}, which is near chance. Check that the weights are "
                "pretrained, and that each image is in its class's folder.",
                stacklevel=2,
            )
        return Accuracy(top1, top5, len(self))

    def score(self, model: Callable[..., Any], like: torch.Tensor) -> dict[str, Any]:
        """Return `accuracy` as a row's fields: this is a `score` for `Trial` and `benchmark`."""
        return self.accuracy(model, like).as_fields()


def _folders(root: Path) -> list[Path]:
    found = (path for path in root.glob("*") if path.is_dir() or path.is_symlink())
    return sorted(path for path in found if not path.name.startswith((".", "__MACOSX")))


def _images(labels: dict[Path, int]) -> list[tuple[Path, int]]:
    """List the images at any depth in each folder, and warn of links that lead nowhere."""
    found = [(path, n) for folder, n in labels.items() for path in images_in(folder)]
    found.sort(key=lambda sample: sample[1])
    if lost := [path for path in (*labels, *dict(found)) if not path.exists()]:
        warnings.warn(f"Left out {len(lost)} links to nothing, such as {lost[0]}.", stacklevel=3)
    return [(path, label) for path, label in found if path.exists()]
