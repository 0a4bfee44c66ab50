"""The model that a command's flags name, and inputs for it at any batch size."""

import argparse
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_map_only

from trtkit.errors import BadInput
from trtkit.measure.test_inputs import resized
from trtkit.measure.tensors import tensors_in
from trtkit.export import calls
from trtkit.export.inputs import Shapes
from trtkit.export.onnx_file import OnnxFile

MAX_VALUES = 2**31 - 1  # in one input; TensorRT indexes a tensor with 32 bits
COPIES = 8  # at least this many of a model's or an input's values are held at once


@dataclass
class Chosen:
    """A model, a line that says what it is, and a maker of inputs for a batch size, or its own."""

    name: str
    source: str
    model: Any
    inputs: Callable[[int | None], Any]
    transform: Any = None
    further: list[Any] = field(default_factory=list)
    ranges: Shapes = field(default_factory=dict)
    batch_range: list[int] | None = None
    score: Any = None
    tokenizer: Path | None = None
    open_batch: list[str] | None = None  # the inputs whose first axis may vary; None is all
    reference: Any = None  # of an ONNX file: something to call, or the outputs that it must give

    def named(self, inputs: Any) -> dict[str, torch.Tensor]:
        if isinstance(self.model, Path):
            return calls.bind_inputs(inputs, [v.name for v in OnnxFile(self.model).inputs], "It takes")
        return calls.name_inputs(self.model, inputs)

    def shapes(self, inputs: Any) -> Shapes:
        found = dict(self.ranges)
        if self.batch_range:
            for name, x in self.named(inputs).items():
                if x.ndim and name not in found and name in (self.open_batch or [name]):
                    found[name] = [[batch, *x.shape[1:]] for batch in self.batch_range]
        for *_, largest in found.values():
            require_room(list(largest))
        return found

    def further_calls(self, inputs: Any) -> list[Any]:
        """Return the other files' calls. If there are no ranges, they must take the one batch."""
        first = tensors_in(inputs)[0]
        fixed = first.ndim and not (self.ranges or self.batch_range)
        return [at_batch(call, len(first) if fixed else None) for call in self.further]

    def reference_at(self, batch: int | None) -> Any:
        return self.reference if callable(self.reference) else at_batch(self.reference, batch)

    def at_opt(self, made: Any, batch: int | None) -> Any:
        """Cut or repeat made-up inputs to the shapes that their ranges are tuned for."""
        named = self.named(made)
        for name in named.keys() & self.ranges.keys():
            if len(best := self.ranges[name][1]) == named[name].ndim > 0:
                named[name] = resized(named[name], require_room([batch or best[0], *best[1:]]))
        return named if isinstance(made, Mapping) else list(named.values())


def at_batch(call: Any, batch: int | None) -> Any:
    """Return a call as tensors, each cut or repeated to `batch` rows. NumPy's floats narrow."""

    def fit(value: Any) -> torch.Tensor:
        (x,) = tensors_in(value)
        x = x.float() if x.dtype == torch.float64 else x
        return resized(x, require_room([batch, *x.shape[1:]])) if batch and x.ndim else x

    return tree_map_only(lambda value: hasattr(value, "ndim"), fit, call)


def random_inputs(args: argparse.Namespace, batch: int | None, side: int) -> list[torch.Tensor]:
    shapes = args.input_shape or [([3, side, side], None)]
    return [random_tensor([batch or 1, *s], getattr(torch, t or "float32")) for s, t in shapes]


def random_tensor(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Return normal floats, or zeros and ones, which are valid as token ids and as masks."""
    require_room(shape)
    return (torch.randn(shape) if dtype.is_floating_point else torch.randint(2, shape)).to(dtype)


def require_room(shape: list[int], what: str = "An input") -> list[int]:
    most = min(MAX_VALUES, psutil.virtual_memory().total // (4 * COPIES))
    if math.prod(shape) > most:
        size = " x ".join(f"{n:,}" for n in shape)
        raise BadInput(f"{what} of {size} values is past this machine's limit of {most:,}.")
    return shape
