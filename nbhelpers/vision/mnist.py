"""MNIST digits: all of them where they can be had, else the 5,000 that are shipped."""

import os
import tempfile
import zlib
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import mnist
from torchvision.datasets.utils import extract_archive

from trtkit.errors import BadInput
from trtkit.paths import DATA, StrPath, cache_folder

Labelled = tuple[torch.Tensor, torch.Tensor]  # images and their labels
SHIPPED_FOR_TRAINING = 4000  # of 5,000, where the others have to be the test set


@dataclass(frozen=True, repr=False)
class Digits:
    """Images (N, 1, 28, 28) from 0 to 1, and their labels. No test digit is a training digit."""

    train_images: torch.Tensor
    train_labels: torch.Tensor
    test_images: torch.Tensor
    test_labels: torch.Tensor
    source: str

    def __repr__(self) -> str:
        sizes = f"{len(self.train_labels):,} digits to train on, {len(self.test_labels):,} held out"
        return f"{sizes}: {self.source}"


def shipped_digits() -> Labelled:
    """Load the 5,000 of MNIST's training digits that come with the course, shuffled.

    Returns:
        The images, (5000, 1, 28, 28) from 0 to 1, and their labels.

    Example:
        ```python
        images, labels = shipped_digits()
        ```
    """
    table = np.loadtxt(DATA / "digits" / "mnist_5k.csv.gz", delimiter=",", dtype=np.uint8)
    shuffled = torch.from_numpy(table[np.random.RandomState(0).permutation(len(table))])
    return _as_images(shuffled[:, :-1]), shuffled[:, -1].long()


def load_mnist(folder: StrPath | None = None) -> Digits:
    """Load MNIST from a folder, else from torchvision's download, else the shipped digits.

    Args:
        folder: Holds MNIST's idx files, gzipped or not. The test set's two are enough.

    Returns:
        `train_images`, `train_labels`, `test_images` and `test_labels`, and their `source`.

    Raises:
        BadInput: If `folder` lacks the test set, or a file is damaged.

    Example:
        ```python
        digits = load_mnist()
        scores = model(digits.test_images)
        ```
    """
    root = Path(folder or os.environ.get("NBHELPERS_MODELS") or cache_folder()).expanduser()
    if not folder and not download(root):
        return _split_of_shipped_digits()
    test = _read_set(root, "t10k")
    if test is None:
        raise BadInput(f"{root} lacks t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte (or .gz).")
    train = _read_set(root, "train")
    if train is None:
        return Digits(*shipped_digits(), *test, source="the shipped digits, and MNIST's test set")
    return Digits(*train, *test, source="full MNIST")


def download(root: Path) -> bool:
    """Have torchvision download MNIST into `root`, unless offline. Say whether it is there."""
    online = os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("", "0", "false")
    try:
        with redirect_stderr(StringIO()):  # its progress bars
            mnist.MNIST(root, download=online)
    except (RuntimeError, OSError):
        return False
    return True


def _split_of_shipped_digits() -> Digits:
    images, labels = shipped_digits()
    return Digits(
        train_images=images[:SHIPPED_FOR_TRAINING],
        train_labels=labels[:SHIPPED_FOR_TRAINING],
        test_images=images[SHIPPED_FOR_TRAINING:],
        test_labels=labels[SHIPPED_FOR_TRAINING:],
        source="a split of the shipped digits, since full MNIST could not be downloaded",
    )


def _read_set(root: Path, prefix: str) -> Labelled | None:
    images_file = _find(root, f"{prefix}-images*ubyte*")
    labels_file = _find(root, f"{prefix}-labels*ubyte*")
    if images_file is None or labels_file is None:
        return None
    images = _read_idx(images_file)
    labels = _read_idx(labels_file)
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1]:
        raise BadInput(f"{images_file} and {labels_file} do not hold a label for each 28x28 digit.")
    return _as_images(images), labels.long()


def _find(root: Path, pattern: str) -> Path | None:
    for folder in (root, root / "raw", root / "MNIST" / "raw"):
        for path in sorted(folder.glob(pattern)):
            if path.is_file():
                return path
    return None


def _read_idx(path: Path) -> torch.Tensor:
    try:
        with tempfile.TemporaryDirectory() as folder:
            plain = extract_archive(path, folder) if path.suffix == ".gz" else path
            return mnist.read_sn3_pascalvincent_tensor(str(plain))
    except (AssertionError, EOFError, KeyError, OSError, RuntimeError, ValueError, zlib.error):
        raise BadInput(f"{path} is not a whole MNIST idx file. Download it again.") from None


def _as_images(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.reshape(-1, 1, 28, 28) / 255
