"""Finding the tensors in whatever a model takes or returns, and naming their precision.

Saved folders carry a copy.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass

import numpy as np
import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
EIGHT_BITS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def float_type(precision: str) -> torch.dtype:
    """Return the type of a model's floats.

    Args:
        precision: "fp32", "fp16", "bf16", "int8" or "fp8".

    Returns:
        The matching type. In INT8 and FP8, whatever is not quantized is in FP16.
    """
    if precision in EIGHT_BITS:
        return torch.float16
    return DTYPES[precision]


def tensors_in(value: object) -> list[Tensor]:
    """Flatten a model's inputs or outputs.

    Args:
        value: A tensor or a NumPy array, or any nesting of tuples, lists, dicts and dataclasses.

    Returns:
        The tensors, in order. An array becomes a tensor, which shares its memory if it can.
        Anything else, such as None or a text, is left out.

    Example:
        ```python
        logits, hidden = tensors_in({"logits": logits, "extra": (hidden, None)})
        ```
    """
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, np.ndarray):
        return [as_tensor(value)]
    tensors = []
    for item in items_of(value) or ():
        if isinstance(item, Tensor):  # a runner flattens on every call, so spare it the recursion
            tensors.append(item)
        else:
            tensors += tensors_in(item)
    return tensors


def items_of(value: object) -> Sequence[object] | None:
    """Open one level of a container.

    Args:
        value: Anything.

    Returns:
        What a tuple, list, dict or dataclass holds, in order. None for any other value.
    """
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    return None


def as_tensor(array: np.ndarray) -> Tensor:
    """Convert an array, even one that is read-only, reversed or in the other byte order.

    Args:
        array: An array of numbers.

    Returns:
        A tensor, which shares the array's memory if it can.
    """
    native = np.require(array, dtype=array.dtype.newbyteorder("="), requirements=["C", "W"])
    if any(stride < 0 for stride in native.strides):  # an axis of one value can be both
        native = native.copy()
    return torch.from_numpy(native)


def main_precision(tensors: Iterable[Tensor]) -> str | None:
    """Name the floating-point type that most of these values have.

    Args:
        tensors: A model's weights, inputs or outputs.

    Returns:
        "fp64", "fp32", "fp16" or "bf16". None if no tensor has one of these types.
    """
    names = {dtype: name for name, dtype in DTYPES.items()}
    names[torch.float64] = "fp64"
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.dtype in names:
            sizes[names[tensor.dtype]] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)
