"""Finding the tensors in whatever a model takes or returns."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
EIGHT_BITS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def float_type(precision: str) -> torch.dtype:
    """Return the type of a model's floats. In 8 bits, what is not quantised is in FP16."""
    return torch.float16 if precision in EIGHT_BITS else DTYPES[precision]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors and arrays in nested tuples, lists, dicts and dataclasses, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, np.ndarray):
        native = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
        return [torch.from_numpy(native if min(native.strides, default=0) >= 0 else native.copy())]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def main_precision(tensors: Iterable[torch.Tensor]) -> str | None:
    """Name the floating-point type that most of these values have."""
    names = {dtype: name for name, dtype in DTYPES.items()} | {torch.float64: "fp64"}
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.dtype in names:
            sizes[names[tensor.dtype]] += tensor.numel()
    return sizes.most_common(1)[0][0] if sizes else None
