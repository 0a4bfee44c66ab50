"""What a model's inputs must be, and checking a call against that. Saved folders carry a copy."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import BadInput

UNLIMITED = 2**63 - 1  # the upper end of an axis that has none
_NUMERIC_KINDS = "biuf"  # NumPy's booleans, signed and unsigned integers, and floats

Shape = tuple[int, ...]


@dataclass(frozen=True)
class InputSpec:
    """What one input of a model must be.

    Attributes:
        name: The input's name.
        dtype: Its type.
        low: Its smallest shape.
        high: Its largest shape.
        values: The smallest and largest values, for an input whose values set a shape. Such an
            input stays in host memory.
        axes: A name for each axis, or "". Inputs must agree on the size of axes of one name.
        multiple_of: For each axis, a number that must divide its size.
    """

    name: str
    dtype: torch.dtype
    low: Shape
    high: Shape
    values: tuple[Shape, Shape] | None = None
    axes: tuple[str, ...] = ()
    multiple_of: tuple[int, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "InputSpec":
        """Read an input of a saved folder.

        Args:
            stored: One item of "inputs" in saved.json.

        Returns:
            Its specification.
        """
        return cls(
            name=stored["name"],
            dtype=getattr(torch, stored["dtype"]),
            low=tuple(stored["min"]),
            high=tuple(stored["max"]),
            axes=tuple(stored["axes"]),
            multiple_of=tuple(stored["multiple_of"]),
        )

    @property
    def allowed(self) -> str:
        """The allowed shapes in words, such as "(1 to 8, 16)"."""
        sizes = []
        for low, high in zip(self.low, self.high, strict=True):
            if low == high:
                sizes.append(str(low))
            elif high == UNLIMITED:
                sizes.append(f"{low} or more")
            else:
                sizes.append(f"{low} to {high}")
        return f"({', '.join(sizes)})"

    def validate_input(self, value: object, device: torch.device) -> torch.Tensor:
        """Check a value, and convert it to what the model takes.

        Args:
            value: A tensor or a NumPy array, in any layout and on any device.
            device: Where the model runs.

        Returns:
            A contiguous tensor of this input's type. It is copied only if it has to be.

        Raises:
            BadInput: The shape or the values are out of range, or the type does not convert.
        """
        tensor = self._as_tensor(value)
        self._check_shape(tuple(tensor.shape))
        if tensor.dtype != self.dtype:
            self._check_conversion(tensor)
        if self.values:
            self._check_values(tensor, *self.values)
            device = torch.device("cpu")
        if tensor.dtype != self.dtype or tensor.device != device:
            tensor = tensor.to(device).to(self.dtype)
        if tensor.requires_grad:
            tensor = tensor.detach()
        return tensor.contiguous()

    def _as_tensor(self, value: object) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC_KINDS:
            native_type = value.dtype.newbyteorder("=")
            return torch.as_tensor(value.astype(native_type, order="C"))
        raise BadInput(
            f"Input {self.name!r} must be a tensor or a NumPy array of numbers, "
            f"not {type(value).__name__}."
        )

    def _check_shape(self, shape: Shape) -> None:
        if shape != self.high and not _is_between(self.low, shape, self.high):
            raise BadInput(f"Input {self.name!r} has shape {shape}, but must be {self.allowed}.")
        for axis, step in enumerate(self.multiple_of):
            if shape[axis] % step:
                rule = f"axis {axis} must be a multiple of {step}"
                raise BadInput(f"Input {self.name!r} has shape {shape}, but {rule}.")

    def _check_values(self, tensor: torch.Tensor, low: Shape, high: Shape) -> None:
        numbers = tensor.flatten().tolist()
        if not _is_between(low, numbers, high):
            limits = f"from {list(low)} to {list(high)}"
            raise BadInput(f"Input {self.name!r} holds {numbers}, but must be {limits}.")

    def _check_conversion(self, tensor: torch.Tensor) -> None:
        """Floats may change width, and so may integers that fit. Nothing else converts."""
        if tensor.is_floating_point() and self.dtype.is_floating_point:
            return
        if not (_is_integer(tensor.dtype) and _is_integer(self.dtype)):
            raise BadInput(
                f"Input {self.name!r} is {tensor.dtype}, but must be {self.dtype}. "
                "Convert it yourself, with any scaling that the model expects."
            )
        if not torch.equal(tensor.to(self.dtype).long(), tensor.long()):
            raise BadInput(f"Input {self.name!r} holds values that do not fit in {self.dtype}.")


def validate_inputs(
    specs: Sequence[InputSpec],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device: torch.device,
) -> list[torch.Tensor]:
    """Match a call's arguments to a model's inputs, and check and convert each.

    Args:
        specs: The model's inputs, in order.
        args: The arguments given by position.
        kwargs: The arguments given by name.
        device: Where the model runs.

    Returns:
        One tensor for each of `specs`, in that order.

    Raises:
        BadInput: An argument is missing, unknown or invalid, or two disagree on a shared axis.
    """
    values = _bind_inputs(specs, args, kwargs)
    tensors = [
        spec.validate_input(value, device) for spec, value in zip(specs, values, strict=True)
    ]
    if len(specs) > 1:
        _check_shared_axes(specs, tensors)
    return tensors


def signature(values: Sequence[Any]) -> Hashable | None:
    """Return a key that is equal for two calls if one's checks and CUDA graph hold for the other.

    Args:
        values: A call's arguments.

    Returns:
        The key, or None unless all of them are tensors.
    """
    try:
        return tuple([(x.shape, x.dtype, x.device, x.requires_grad) for x in values])
    except AttributeError:
        return None


def _bind_inputs(
    specs: Sequence[InputSpec], args: Sequence[object], kwargs: Mapping[str, object]
) -> Sequence[object]:
    if not kwargs and len(args) == len(specs):
        return args
    remaining = [spec.name for spec in specs[len(args) :]]
    if len(args) > len(specs) or set(remaining) != set(kwargs):
        raise BadInput(
            f"The model takes the inputs {[spec.name for spec in specs]}, but was given "
            f"{len(args)} by position and {list(kwargs)} by name."
        )
    return list(args) + [kwargs[name] for name in remaining]


def _check_shared_axes(specs: Sequence[InputSpec], tensors: Sequence[torch.Tensor]) -> None:
    first_seen: dict[str, tuple[str, int, int]] = {}
    for spec, tensor in zip(specs, tensors, strict=True):
        for axis, (label, size) in enumerate(zip(spec.axes, tensor.shape, strict=False)):
            if not label:
                continue
            name, first_axis, first_size = first_seen.setdefault(label, (spec.name, axis, size))
            if size != first_size:
                raise BadInput(
                    f"The input shapes do not fit: axis {axis} of {spec.name!r} is {size}, "
                    f"but axis {first_axis} of {name!r} is {first_size}."
                )


def _is_between(low: Sequence[int], numbers: Sequence[int], high: Sequence[int]) -> bool:
    if len(numbers) != len(low):
        return False
    limits = zip(low, numbers, high, strict=True)
    return all(least <= number <= most for least, number, most in limits)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
