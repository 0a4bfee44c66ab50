"""Finding and reading image files, and the photographs that ship with the package."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from trtkit.errors import BadInput
from trtkit.models.image_decoding import FORMATS, decode_image
from trtkit.paths import DATA, StrPath, existing_file

if TYPE_CHECKING:
    import torch

Transform = Callable[[Image.Image], "torch.Tensor"]  # a model's preprocessing of one image
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
MAX_MARGIN = 0.25  # the most that a crop takes from each side
PHOTOS = sorted((DATA / "photos").glob("*.png"))
"""The paths of the four shipped photographs: an astronaut, a camera, a cat and a coffee."""


def load_image(path: StrPath) -> Image.Image:
    """Read an image file.

    Args:
        path: A JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF, HEIC or PPM file of up to 80 megapixels.

    Returns:
        An upright 8-bit RGB `PIL.Image`, with transparent parts white.

    Raises:
        BadInput: If the file is missing, damaged, too large or no image.

    Example:
        ```python
        image = load_image("cat.jpg")
        ```
    """
    return decode_image(existing_file(path, "image"))


def images_in(folder: Path) -> list[Path]:
    """List a folder's image files at any depth, in sorted order, but for hidden ones.

    Links to other folders are followed.

    Raises:
        BadInput: If a folder cannot be read.
    """
    return list(_walk(folder, inside=()))


def _walk(folder: Path, inside: tuple[Path, ...]) -> Iterator[Path]:
    target = folder.resolve()
    if target in inside:  # a link back to a folder that is being listed
        return
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise BadInput(f"{folder} cannot be read: {error.strerror}.") from None
    for path in paths:
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, inside=(*inside, target))
        elif path.suffix.lower() in SUFFIXES:
            yield path


def photo_crops(count: int) -> list[Image.Image]:
    """Make sample images, with no download.

    Args:
        count: How many.

    Returns:
        Different PIL images: the shipped photographs, and then seeded crops of them.

    Example:
        ```python
        batch = load_classifier("resnet18").preprocess(photo_crops(8))
        ```
    """
    photos = [load_image(path) for path in PHOTOS]
    random = np.random.RandomState(0)
    crops = photos[:count]
    for index in range(len(crops), count):
        photo = photos[index % len(photos)]
        left, top, right, bottom = random.uniform(0, MAX_MARGIN, 4) * np.tile(photo.size, 2)
        crops.append(photo.crop((left, top, photo.width - right, photo.height - bottom)))
    return crops
