"""ImageNet's classes, and accuracy on a folder of its images."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from timm.data import ImageNetInfo

from trtkit.errors import BadInput
from trtkit.measure.accuracy import hits, in_whole_batches
from trtkit.models.images import Transform, images_in, load_image
from trtkit.paths import StrPath
from trtkit.prefetch import in_groups, read_ahead
from trtkit.progress import progress

CLASSES = 1000
KEPT_VALUES = 100_000_000  # a folder this small is decoded once, for every model that it scores
NEAR_CHANCE = 0.009  # a top-1 share this little above chance gets a warning
INFO = ImageNetInfo("imagenet-1k")
LABELS = {wordnet_id: label for label, wordnet_id in enumerate(INFO.label_names())}

Sample = tuple[Path, int]  # an image file and its label
Batch = tuple[torch.Tensor, torch.Tensor]  # images and their labels
Classify = Callable[[torch.Tensor], torch.Tensor]


def top_labels(logits: torch.Tensor, k: int = 1) -> list[list[tuple[str, float]]]:
    """Name the likeliest ImageNet classes of each image.

    Args:
        logits: A classifier's output, of shape (images, 1000).
        k: How many classes to give for each image.

    Returns:
        For each image, `k` pairs of a name and a probability, the likeliest first.

    Raises:
        BadInput: If `logits` has another shape.

    Example:
        ```python
        for [(name, probability)] in top_labels(model(images)):
            print(f"{name}: {probability:.0%}")
        ```
    """
    _require_classes(logits)
    probabilities, labels = logits.float().softmax(-1).topk(k)
    return [
        list(zip(map(_short_name, image_labels), image_probabilities, strict=True))
        for image_labels, image_probabilities in zip(
            labels.tolist(), probabilities.tolist(), strict=True
        )
    ]


def _short_name(label: int) -> str:
    return str(INFO.index_to_description(label)).split(",")[0]


def _require_classes(logits: object, names: Sequence[str] = ()) -> None:
    shape = tuple(getattr(logits, "shape", ()))
    classes = len(names) or CLASSES
    if len(shape) != 2 or shape[1] != classes:
        whose = f"Scores for the folders {', '.join(names):.200}" if names else "ImageNet scores"
        raise BadInput(f"{whose} have shape (images, {classes}), not {shape}.")


@dataclass(frozen=True, repr=False)
class Accuracy:
    """How many of `images` had their class first (`top1`), and among the first five (`top5`)."""

    top1: int
    top5: int
    images: int

    def as_fields(self) -> dict[str, float]:
        """Return the entries for a results row, in percent."""
        return {
            "top1": 100 * self.top1 / self.images,
            "top5": 100 * self.top5 / self.images,
            "images": self.images,
        }

    def __repr__(self) -> str:
        return f"top-1 {self.top1}/{self.images}, top-5 {self.top5}/{self.images}"


class ImageNetFolder:
    """Scores classifiers on images that are sorted into a folder for each class.

    Args:
        root: Holds the class folders, or a `val` folder that does. They are named by WordNet id,
            such as n01440764, and any may be missing.
        transform: Turns a PIL image into a tensor.
        own_classes: The folders have any names, and are numbered in sorted order as torchvision's
            `ImageFolder` does it. None may then be missing.

    Raises:
        BadInput: If there are no labelled images, or `root` holds splits and not classes.

    Example:
        ```python
        resnet = load_classifier("resnet50")
        folder = ImageNetFolder("imagenet", resnet.transform)
        print(folder.accuracy(resnet.model, like=resnet.photo_batch(16)))
        ```
    """

    def __init__(self, root: StrPath, transform: Transform, own_classes: bool = False) -> None:
        root = Path(root).expanduser()
        if not root.is_dir():
            raise BadInput(f"The image folder {root} does not exist.")
        folders = _subfolders(root / "val") or _subfolders(root)
        self.transform = transform
        self.classes: list[str] = []
        if own_classes:
            _refuse_splits(root, folders)
            self.classes = [folder.name for folder in folders]
            labels = {folder: label for label, folder in enumerate(folders)}
        else:
            known = [folder for folder in folders if folder.name.lower() in LABELS]
            labels = {folder: LABELS[folder.name.lower()] for folder in known}
        self.samples = _samples(labels)
        if not self.samples:
            raise BadInput(
                f"{root} has no labelled images. Give each class a folder, for ImageNet named by "
                "its WordNet id, such as val/n01440764/. Given the devkit, "
                "torchvision.datasets.ImageNet(root, split='val') sorts the flat ILSVRC2012 files."
            )

    def __len__(self) -> int:
        return len(self.samples)

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield transformed images and their labels, `size` at a time. The last may be short."""
        return self._load(in_groups(self.samples, size))

    def sample(self, count: int) -> Batch:
        """Return up to `count` images and their labels, spread evenly over the classes."""
        stride = math.ceil(len(self) / count)
        return next(self._load([self.samples[::stride]]))

    def accuracy(self, model: Classify, like: torch.Tensor) -> Accuracy:
        """Run a classifier on every image.

        Args:
            model: Takes a batch of images, and returns their logits.
            like: A batch whose size, type and device the model takes.

        Returns:
            The counts of right answers.

        Raises:
            BadInput: If the model has another number of classes.
        """

        def classify(images: torch.Tensor) -> torch.Tensor:
            logits = model(images.to(like, copy=True))
            _require_classes(logits, self.classes)
            return logits

        classes = len(self.classes) or CLASSES
        is_small = len(self) * like[0].numel() <= KEPT_VALUES
        batches = self._decoded if is_small else self.batches(len(like))
        top1 = 0
        top5 = 0
        with torch.no_grad(), progress(None, "Scoring", total=len(self), unit=" images") as bar:
            for images, labels in batches:
                logits = in_whole_batches(classify, images, len(like))
                top1 += hits(logits, labels)
                top5 += hits(logits, labels, min(5, classes))
                bar.update(len(labels))
        if top1 <= len(self) * (1 / classes + NEAR_CHANCE):
            warnings.warn(
                f"Top-1 is {top1}/{len(self)}, which is near chance. Check that the weights are "
                "pretrained, and that each image is in its class's folder.",
                stacklevel=2,
            )
        return Accuracy(top1=top1, top5=top5, images=len(self))

    def score(self, model: Classify, like: torch.Tensor) -> dict[str, float]:
        """Return `accuracy` as a row's fields: this is a `score` for `Trial` and `benchmark`."""
        return self.accuracy(model, like).as_fields()

    @cached_property
    def _decoded(self) -> list[Batch]:
        return list(self.batches(128))

    def _load(self, groups: Sequence[Sequence[Sample]]) -> Iterator[Batch]:
        def read(sample: Sample) -> torch.Tensor:
            path, _ = sample
            return self.transform(load_image(path))

        for group, images in zip(groups, read_ahead(read, groups), strict=True):
            yield torch.stack(images), torch.tensor([label for _, label in group])


def _subfolders(root: Path) -> list[Path]:
    found = (path for path in root.glob("*") if path.is_dir() or path.is_symlink())
    return sorted(path for path in found if not path.name.startswith((".", "__MACOSX")))


def _refuse_splits(root: Path, folders: list[Path]) -> None:
    splits = [
        folder
        for folder in folders
        if re.search("train|test|val", folder.name.lower()) and _subfolders(folder)
    ]
    if splits:
        held_out = min(splits, key=lambda folder: "train" in folder.name.lower())
        raise BadInput(f"{root} holds splits, not classes. Give one of them, such as {held_out}.")


def _samples(labels: dict[Path, int]) -> list[Sample]:
    """List the images at any depth in each folder, and warn of links that lead nowhere."""
    found = [(path, label) for folder, label in labels.items() for path in images_in(folder)]
    found.sort(key=lambda sample: sample[1])
    lost = [path for path in (*labels, *dict(found)) if not path.exists()]
    if lost:
        warnings.warn(f"Left out {len(lost)} links to nothing, such as {lost[0]}.", stacklevel=3)
    return [(path, label) for path, label in found if path.exists()]
