"""Example inputs for a model: random ones, ones read from a file, and either at any batch size."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch.utils._pytree import tree_map_only

from trtkit.errors import BadInput
from trtkit.export.calls import Inputs
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import resized
from trtkit.models.tensor_files import read_tensors

MAX_VALUES = 2**31 - 1  # in one input; TensorRT indexes a tensor with 32 bits
COPIES = 8  # at least this many copies of a model's or an input's values are held at once
DEFAULT_IMAGE_SIZE = 224


class InputShape(NamedTuple):
    """One input's sizes without the batch axis, and the name of its type. None is float32."""

    sizes: list[int]
    dtype: str | None = None


def at_batch(call: Inputs, batch: int | None) -> Inputs:
    """Cut or repeat each tensor of a call to a batch size.

    Args:
        call: Tensors or arrays, alone or in tuples and dicts. Other values pass through.
        batch: The size of each first axis. None leaves the sizes as they are.

    Returns:
        The call in the same structure, with arrays as tensors and float64 as float32.

    Raises:
        BadInput: If a tensor would not fit in memory.
    """

    def fit(value: object) -> torch.Tensor:
        (tensor,) = tensors_in(value)
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        if not batch or tensor.ndim == 0:
            return tensor
        shape = [batch, *tensor.shape[1:]]
        require_room(shape)
        return resized(tensor, shape)

    return tree_map_only(lambda value: hasattr(value, "ndim"), fit, call)


def batch_size_of(call: Inputs) -> int:
    """Return the first size of a call's first tensor, or 1 if that is a scalar."""
    return len(torch.atleast_1d(tensors_in(call)[0]))


def random_inputs(shapes: Sequence[InputShape], batch: int | None) -> list[torch.Tensor]:
    """Return a random tensor for each of `shapes`, with `batch` samples, or else one."""
    return [
        random_tensor([batch or 1, *shape.sizes], getattr(torch, shape.dtype or "float32"))
        for shape in shapes
    ]


def random_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return normal floats, or zeros and ones, which are valid as token ids and as masks."""
    require_room(shape)
    if dtype.is_floating_point:
        return torch.randn(tuple(shape)).to(dtype)
    return torch.randint(2, tuple(shape)).to(dtype)


def read_call(file: Path, kind: str) -> Inputs:
    """Read one call's inputs, or its outputs.

    Args:
        file: A .pt, .npy, .npz or .safetensors file.
        kind: What an error calls the file, such as "inputs file".

    Returns:
        A tensor, or a list or dict of them.

    Raises:
        BadInput: If the file is missing or damaged, or holds no tensor.
    """
    call = read_tensors(file, kind)
    if not tensors_in(call):
        raise BadInput(f"{file} holds no tensor, nor a tuple or dict of them.")
    if isinstance(call, Mapping) and all(str(key).startswith("arr_") for key in call):
        call = list(call.values())  # np.savez names positional arrays arr_0, arr_1, ...
    return at_batch(call, None)


def require_room(shape: Sequence[int], what: str = "An input") -> None:
    """Refuse a tensor that is too large for TensorRT or for this machine's memory.

    Args:
        shape: The tensor's sizes.
        what: How the error's sentence starts.

    Raises:
        BadInput: If it is too large.
    """
    most = min(MAX_VALUES, psutil.virtual_memory().total // (4 * COPIES))
    if math.prod(shape) > most:
        sizes = " x ".join(f"{size:,}" for size in shape)
        raise BadInput(f"{what} of {sizes} values is past this machine's limit of {most:,}.")
