"""Reading calibration data for quantization: files of tensors, and folders of images."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from trtkit.errors import BadInput
from trtkit.export.calls import Inputs
from trtkit.models.example_inputs import batch_size_of, read_call
from trtkit.models.images import Transform, images_in, load_image
from trtkit.prefetch import in_groups

MAX_IMAGES = 128  # from each folder


def read_calibration(
    paths: Sequence[Path], batch: int, transform: Transform | None
) -> list[Inputs]:
    """Read calibration data as calls of one batch size.

    Args:
        paths: Files of tensors, and folders of images, of which an even spread is taken.
        batch: The number of samples in each call.
        transform: The model's preprocessing, which a folder needs.

    Returns:
        The calls.

    Raises:
        BadInput: If a file cannot be read, or a folder has no images or no `transform`.
    """
    calls: list[Inputs] = []
    for path in paths:
        if path.is_dir():
            calls += _image_batches(path, batch, transform)
        else:
            calls += _split(read_call(path, "calibration file"), batch)
    return calls


def _image_batches(folder: Path, batch: int, transform: Transform | None) -> list[torch.Tensor]:
    files = images_in(folder)
    if not files or transform is None:
        cause = "this model's preprocessing is not known" if files else "it holds no images"
        raise BadInput(f"Cannot calibrate on {folder}: {cause}. Give a file of tensors.")
    files = files[:: math.ceil(len(files) / MAX_IMAGES)]
    whole_groups = [group for group in in_groups(files, batch) if len(group) == batch]
    return [
        torch.stack([transform(load_image(file)) for file in group])
        for group in whole_groups or [files]
    ]


def _split(call: Inputs, batch: int) -> list[Inputs]:
    """Split a call into calls of `batch` samples. The last is filled up from the first ones."""
    samples = batch_size_of(call)

    def part(start: int) -> Inputs:
        rows = torch.arange(start, start + batch) % samples

        def take_rows(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[rows] if tensor.shape[:1] == (samples,) else tensor

        return tree_map_only(torch.Tensor, take_rows, call)

    return [part(start) for start in range(0, samples, batch)]
