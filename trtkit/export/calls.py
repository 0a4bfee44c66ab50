"""A model's call in an engine's form: named tensors in, and a flat tuple of tensors out."""

import copy
import dataclasses
import gc
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trtkit.errors import BadInput
from trtkit.measure.tensors import tensors_in

Inputs = torch.Tensor | Sequence[Any] | Mapping[str, Any]


def arguments(model: torch.nn.Module, inputs: Inputs) -> dict[str, Any]:
    """Name each argument after its key or its parameter, in the order that `forward` has them."""
    if isinstance(model, torch.jit.ScriptModule):
        raise BadInput(
            "A TorchScript model cannot be traced again. Give the nn.Module that it was made from, "
            "or write it with torch.onnx.export(..., dynamo=False) and use that ONNX file."
        )
    parameters = inspect.signature(model.forward).parameters
    if isinstance(inputs, Mapping):
        named = {name: inputs[name] for name in (*parameters, *inputs) if name in inputs}
    else:
        values: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        names = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        names += [f"input_{position}" for position in range(len(names), len(values))]
        named = dict(zip(names, values, strict=False))
    for name, value in named.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            (named[name],) = tensors_in(value)
        elif not torch.is_tensor(value) and holds_tensors(value):
            raise BadInput(
                f"Input {name!r} is a {type(value).__name__}, and only tensors of numbers can be "
                "inputs. Give each tensor an argument of its own, in a small wrapper module."
            )
    return named


def holds_tensors(value: Any, depth: int = 8) -> bool:
    """Look inside containers and objects, such as a cache, but not inside code or layers."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return True
    if depth == 0 or callable(value) or inspect.ismodule(value):
        return False
    return any(holds_tensors(part, depth - 1) for part in gc.get_referents(value))


def name_inputs(model: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
    """Return the tensors among the arguments. The others, such as None or 0.5, are constants."""
    named = {name: x for name, x in arguments(model, inputs).items() if torch.is_tensor(x)}
    if not named:
        raise BadInput("At least one example input is needed, and only tensors can be inputs.")
    return named


def bind_inputs(given: Any, names: list[str], start: str) -> dict[str, torch.Tensor]:
    """Return a call's tensors, matched to `names` by key or position. `start` begins the error."""
    if isinstance(given, Mapping):
        found = {key: tensors[0] for key, value in given.items() if (tensors := tensors_in(value))}
    else:
        tensors = tensors_in(given)
        found = dict(zip(names, tensors, strict=True)) if len(tensors) == len(names) else {}
    if found.keys() != set(names):
        raise BadInput(f"{start} the inputs {names}.")
    return {name: found[name] for name in names}


class Flat(torch.nn.Module):
    """Any model in an engine's form: tensors in by position, a tensor or a flat tuple out."""

    def __init__(self, model: torch.nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model, given = model, arguments(model, inputs)
        self.keywords = list(given) if isinstance(inputs, Mapping) else None
        self.constants = [(n, x) for n, x in enumerate(given.values()) if not torch.is_tensor(x)]
        self.training = model.training

    def call(self, inputs: Sequence[Any]) -> Any:
        """Return what the model itself returns."""
        values = list(inputs)
        for place, constant in self.constants:
            # The model may write into an object, such as a cache that starts empty.
            plain = isinstance(constant, int | float | str | tuple | None) or callable(constant)
            values.insert(place, constant if plain else copy.deepcopy(constant))
        if self.keywords:
            return self.model(**dict(zip(self.keywords, values, strict=True)))
        return self.model(*values)

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = tensors_in(self.call(inputs))
        if not outputs:
            raise BadInput("The model must return a tensor, or a tuple, dict or dataclass of them.")
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def named_outputs(result: Any, name: str = "") -> list[tuple[str, Any]]:
    """Name each part of a result by its keys and fields. A part that has none gets ""."""
    result = result._asdict() if hasattr(result, "_asdict") else result
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping | type):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        parts = [(f"{name}_{key}" if name else str(key), item) for key, item in result.items()]
    elif isinstance(result, list | tuple):
        parts = [(f"{name}_{place}" if name else "", item) for place, item in enumerate(result)]
    else:
        return [] if result is None else [(name, result)]
    return [found for key, item in parts for found in named_outputs(item, key)]
