"""Turning nested lists into arrays that the model takes. Saved folders carry a copy."""

import numpy as np

from .fields import Fields, has_keys
from .refusals import Refused
from .tensor_model import Arrays, TensorModel


def is_tensor_request(fields: Fields, model: TensorModel) -> bool:
    """Say whether `fields` names the model's inputs. Optional ones may be left out."""
    optional = {name for name, spec in model.inputs.items() if spec.get("optional")}
    return has_keys(fields, required=model.inputs.keys() - optional, optional=optional)


def read_tensors(fields: Fields, model: TensorModel) -> Arrays:
    """Convert a tensor request. An optional input that is left out is all zeros.

    Args:
        fields: A request for which `is_tensor_request` holds.
        model: The model that it is for.

    Returns:
        An array for each input, in the model's order.

    Raises:
        Refused: With 422 if a value or a shape does not fit.
    """
    given = {
        name: as_array(fields[name], name=name, dtype=spec["dtype"])
        for name, spec in model.inputs.items()
        if name in fields
    }
    first = next(iter(given.values()))
    arrays = [given[name] if name in given else np.zeros_like(first) for name in model.inputs]
    check_shapes(arrays, model)
    return arrays


@np.errstate(all="ignore")
def as_array(value: object, name: str, dtype: str) -> np.ndarray:
    """Convert nested lists to an input's type, unless that would change more than the rounding.

    Args:
        value: What the client sent.
        name: The input's name, for the refusal.
        dtype: Its PyTorch type, such as "float16".

    Returns:
        The array. BF16, which NumPy lacks, is held as FP32.

    Raises:
        Refused: With 422 if the lists are ragged, or a value is not a finite number of that type.
    """
    # As objects first: beside one string, NumPy would make every number a string of that length.
    types = set(map(type, np.array(value, object).ravel()))
    if list in types:
        raise Refused(422, f"The lists of {name} must be of equal lengths.")

    misfit = Refused(422, f"{name} must hold finite numbers that fit {dtype}.")
    if not types <= {bool, int, float}:
        raise misfit
    given = np.array(value)
    if given.dtype.kind not in "biuf":  # an integer of more than 64 bits
        raise misfit
    converted = given.astype("float32" if dtype == "bfloat16" else dtype)
    fits = np.isfinite(converted) if converted.dtype.kind == "f" else converted == given
    if not np.all(fits):
        raise misfit
    return converted


def check_shapes(arrays: Arrays, model: TensorModel) -> None:
    """Refuse a request that is outside the saved range, even once it is padded.

    Raises:
        Refused: With 422, naming the input and its range.
    """
    padded = model.padded_axes
    for array, (name, spec) in zip(arrays, model.inputs.items(), strict=True):
        low = [1] * padded + spec["min"][padded:]
        high = spec["max"]
        if model.batches:
            high = [model.batches[-1], *high[1:]]
        if not _is_within(array.shape, low, high):
            raise Refused(422, f"{name} has shape {list(array.shape)}, not from {low} to {high}.")
    if len({array.shape[:padded] for array in arrays}) > 1:
        shapes = [list(array.shape) for array in arrays]
        raise Refused(422, f"The inputs' sizes differ: {shapes}.")


def _is_within(shape: tuple[int, ...], low: list[int], high: list[int]) -> bool:
    if len(shape) != len(low):
        return False
    return all(low[axis] <= size <= high[axis] for axis, size in enumerate(shape))
