"""A model's call in an engine's form: named tensors in, and a flat tuple of tensors out."""

import copy
import dataclasses
import gc
import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from trtkit.errors import BadInput
from trtkit.measure.tensors import as_tensor, tensors_in

Model = Callable[..., object]  # a module, a runner or a function
Inputs = torch.Tensor | Sequence[object] | Mapping[str, object]
MAX_DEPTH = 8  # of objects inside objects, which may hold themselves


def arguments(model: torch.nn.Module, inputs: Inputs) -> dict[str, object]:
    """Name each argument of a call after its key or its parameter.

    Args:
        model: The model to be called.
        inputs: A tensor, a tuple of arguments, or a dict of keyword arguments.

    Returns:
        The arguments in the order that `forward` has them, with arrays turned into tensors.

    Raises:
        BadInput: For a TorchScript model, or an argument that has tensors inside it.
    """
    if isinstance(model, torch.jit.ScriptModule):
        raise BadInput(
            "A TorchScript model cannot be traced again. Give the nn.Module that it was made from, "
            "or write it with torch.onnx.export(..., dynamo=False) and use that ONNX file."
        )
    named = _by_parameter(model, inputs)
    for name, value in named.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            named[name] = as_tensor(value)
        elif not torch.is_tensor(value) and holds_tensors(value):
            raise BadInput(
                f"Input {name!r} is a {type(value).__name__}, and only tensors of numbers can be "
                "inputs. Give each tensor an argument of its own, in a small wrapper module."
            )
    return named


def _by_parameter(model: torch.nn.Module, inputs: Inputs) -> dict[str, object]:
    parameters = inspect.signature(model.forward).parameters
    if isinstance(inputs, Mapping):
        return {name: inputs[name] for name in (*parameters, *inputs) if name in inputs}
    values: list[object] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    names = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{position}" for position in range(len(names), len(values))]
    return dict(zip(names, values, strict=False))


def holds_tensors(value: object, depth: int = MAX_DEPTH) -> bool:
    """Look for tensors inside containers and objects, such as a cache, but not inside code."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return True
    if depth == 0 or callable(value) or inspect.ismodule(value):
        return False
    return any(holds_tensors(part, depth - 1) for part in gc.get_referents(value))


def name_inputs(model: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
    """Find the tensors among a call's arguments. The others, such as None or 0.5, are constants.

    Args:
        model: The model to be called.
        inputs: A tensor, a tuple of arguments, or a dict of keyword arguments.

    Returns:
        The tensors by name, in the order that `forward` has them.

    Raises:
        BadInput: If there is no tensor, or as `arguments` does.
    """
    given = arguments(model, inputs)
    named = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    if not named:
        raise BadInput("At least one example input is needed, and only tensors can be inputs.")
    return named


def bind_inputs(given: object, names: list[str], start: str) -> dict[str, torch.Tensor]:
    """Match a call's tensors to input names, by key or by position.

    Args:
        given: A tensor, or a tuple or dict of them.
        names: The inputs that the call must have.
        start: The start of the error message, such as "Each batch must have".

    Returns:
        The tensors, in the order of `names`.

    Raises:
        BadInput: If the call has other inputs.
    """
    found = {}
    if isinstance(given, Mapping):
        for key, value in given.items():
            tensors = tensors_in(value)
            if tensors:
                found[key] = tensors[0]
    else:
        tensors = tensors_in(given)
        if len(tensors) == len(names):
            found = dict(zip(names, tensors, strict=True))
    if found.keys() != set(names):
        raise BadInput(f"{start} the inputs {names}.")
    return {name: found[name] for name in names}


class Flat(torch.nn.Module):
    """Any model in an engine's form: tensors in by position, a tensor or a flat tuple out.

    Args:
        model: The model.
        inputs: An example call. Its arguments that are not tensors are passed again on each call.

    Example:
        >>> flat = Flat(bert, {"input_ids": ids, "attention_mask": mask, "use_cache": False})
        >>> hidden, pooled = flat(ids, mask)
    """

    def __init__(self, model: torch.nn.Module, inputs: Inputs) -> None:
        super().__init__()
        given = arguments(model, inputs)
        self.model = model
        self.keywords = list(given) if isinstance(inputs, Mapping) else None
        self.constants = [
            (position, value)
            for position, value in enumerate(given.values())
            if not torch.is_tensor(value)
        ]
        self.training = model.training

    def call(self, inputs: Sequence[object]) -> object:
        """Call the model on these tensors, and return its result as it is."""
        values = list(inputs)
        for position, constant in self.constants:
            values.insert(position, _private(constant))
        if self.keywords:
            return self.model(**dict(zip(self.keywords, values, strict=True)))
        return self.model(*values)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        outputs = tensors_in(self.call(inputs))
        if not outputs:
            raise BadInput("The model must return a tensor, or a tuple, dict or dataclass of them.")
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _private(constant: object) -> object:
    """Copy an object that the model may write into, such as a cache that starts empty."""
    if isinstance(constant, int | float | str | tuple | None) or callable(constant):
        return constant
    return copy.deepcopy(constant)


def named_outputs(result: object, name: str = "") -> list[tuple[str, object]]:
    """Flatten a model's result, and name each part by its keys and fields.

    Args:
        result: Values in any tuples, lists, dicts and dataclasses.
        name: The prefix of every name.

    Returns:
        Each part but None, with its name. A part that has no key or field gets "".

    Example:
        >>> named_outputs({"scores": 1, "boxes": [2, 3]})
        [('scores', 1), ('boxes_0', 2), ('boxes_1', 3)]
    """
    if result is None:
        return []
    if hasattr(result, "_asdict"):  # a named tuple
        result = result._asdict()
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping | type):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    found = []
    if isinstance(result, Mapping):
        for key, item in result.items():
            found += named_outputs(item, f"{name}_{key}" if name else str(key))
    elif isinstance(result, list | tuple):
        for position, item in enumerate(result):
            found += named_outputs(item, f"{name}_{position}" if name else "")
    else:
        found.append((name, result))
    return found
