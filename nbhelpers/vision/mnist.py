"""MNIST digits: all of them where they can be had, else the 5,000 that are shipped."""

import gzip
import os
import socket
import zlib
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
import torch
import torchvision

from trtkit.errors import BadInput
from trtkit.paths import DATA, StrPath, cache_folder

Part = tuple[torch.Tensor, torch.Tensor]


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


def shipped_digits() -> Part:
    """Return 5,000 of MNIST's training images, (5000, 1, 28, 28) from 0 to 1, and their labels."""
    table = np.loadtxt(DATA / "digits" / "mnist_5k.csv.gz", delimiter=",", dtype=np.uint8)
    table = table[np.random.RandomState(0).permutation(len(table))]
    return _as_part(table[:, :-1], table[:, -1])


def load_mnist(folder: StrPath | None = None) -> Digits:
    """Load the idx files in `folder`, else torchvision's download, else the shipped digits.

    The result has `train_images`, `train_labels`, `test_images`, `test_labels` and `source`.
    """
    found = Path(folder or os.environ.get("NBHELPERS_MODELS") or cache_folder()).expanduser()
    train = test = None
    if folder or download(found):
        train, test = _read_part(found, "train"), _read_part(found, "t10k")
    if folder and test is None:
        raise BadInput(f"{found} lacks t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte (or .gz).")
    if train and test:
        return Digits(*train, *test, "full MNIST")
    images, labels = shipped_digits()
    if test:
        return Digits(images, labels, *test, "the shipped digits, and MNIST's test set")
    source = "a split of the shipped digits, since full MNIST could not be downloaded"
    return Digits(images[:4000], labels[:4000], images[4000:], labels[4000:], source)


def download(root: Path) -> bool:
    """Try torchvision's download into `root`, unless offline; say whether MNIST is there."""
    online = os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("", "0", "false")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(10)  # torchvision would wait for ever on a dead network
    try:
        with redirect_stderr(StringIO()):
            torchvision.datasets.MNIST(root, download=online)
    except (RuntimeError, OSError):
        return False
    finally:
        socket.setdefaulttimeout(timeout)
    return True


def _read_part(folder: Path, prefix: str) -> Part | None:
    places = (folder, folder / "raw", folder / "MNIST" / "raw")
    files = [p for place in places for p in sorted(place.glob(f"{prefix}-*ubyte*")) if p.is_file()]
    images = next((file for file in files if "images" in file.name), None)
    labels = next((file for file in files if "labels" in file.name), None)
    if images is None or labels is None:
        return None
    part = _as_part(_read_idx(images, 3, 784), _read_idx(labels, 1, 1))
    if len(part[0]) != len(part[1]):
        raise BadInput(f"{images} and {labels} hold different numbers of digits.")
    return part


def _read_idx(path: Path, rank: int, item_bytes: int) -> np.ndarray:
    data = path.read_bytes()
    with suppress(OSError, EOFError, zlib.error):  # not compressed, or damaged: checked below
        data = gzip.decompress(data)
    start, items = 4 + 4 * rank, int.from_bytes(data[4:8], "big")
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) != start + items * item_bytes:
        raise BadInput(f"{path} is not a whole MNIST idx file. Download it again.")
    return np.frombuffer(data, np.uint8, offset=start)


def _as_part(images: np.ndarray, labels: np.ndarray) -> Part:
    return torch.tensor(images).reshape(-1, 1, 28, 28) / 255, torch.tensor(labels).long()
