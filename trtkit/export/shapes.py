"""Working out the range of every input from the few ranges that a user states."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from trtkit.export.inputs import Shapes, as_ranges

# How an ONNX file declares an axis: a fixed size, a dynamic axis's name, or None if it has no name.
Dim = int | str | None
Dims = Mapping[str, Sequence[Dim]]
Limits = Sequence[int]  # one axis's (min, opt, max)
T = TypeVar("T")


def resolve_shapes(
    ranges: Shapes | None = None,
    *,
    examples: Mapping[str, Sequence[int]] | None = None,
    dims: Dims | None = None,
    batch_range: Limits | None = None,
    sample_shapes: Mapping[str, Sequence[int]] | None = None,
    stored: Shapes | None = None,
) -> dict[str, list[list[int]]]:
    """Return the stated ranges, with a range added for each input that inherits one.

    Inputs that share a dynamic axis inherit its range. In an ONNX file, axes with the same name are
    shared wherever they stand. Otherwise, axes are shared if the examples have the same size at the
    same position. An axis that inherits nothing takes `batch_range` if it is the batch, and then
    its size in `sample_shapes`, its range in `stored`, or its example's size.

    Args:
        ranges: The (min, opt, max) shapes that the user stated, by input name.
        examples: The shape of each example input. A PyTorch module needs these.
        dims: An ONNX file's `OnnxFile.dims`.
        batch_range: The (min, opt, max) of the axes that `batch_axes` finds.
        sample_shapes: Sizes that the user stated for an input's axes after the first.
        stored: The ranges that an export left in the file: `OnnxFile.shapes`.

    Returns:
        The (min, opt, max) shapes by input name. An input is left out if no range reaches it, or
        if the size of one of its axes is unknown.

    Raises:
        BadInput: If a range is not three shapes with 1 <= min <= opt <= max.

    Example:
        >>> dims = {"x": ["batch", 8], "state": [1, "batch", 16]}
        >>> resolve_shapes(dims=dims, batch_range=(1, 2, 4))["state"]
        [[1, 1, 16], [1, 2, 16], [1, 4, 16]]
    """
    resolved = as_ranges(ranges)
    examples = examples or {}
    sample_shapes = sample_shapes or {}
    stored = stored or {}
    if dims is None:
        dims = {name: [None] * len(shape) for name, shape in examples.items()}
    by_name = _limits_by_name(resolved, dims)
    by_position = _limits_by_position(resolved, examples)
    batch = batch_axes(dims)

    def inherited(name: str, axis: int) -> Limits | None:
        dim = dims[name][axis]
        if dim in by_name:
            return by_name[dim]
        size = _at(examples.get(name, ()), axis)
        if not isinstance(dim, int) and (axis, size) in by_position:
            return by_position[axis, size]
        if batch_range and axis in batch.get(name, ()):
            return batch_range
        return None

    def own(name: str, axis: int) -> Limits | None:
        dim = dims[name][axis]
        size = _at(sample_shapes.get(name, ()), axis - 1)
        if size is None and name in stored:
            return _at(_limits_of(stored[name]), axis)
        if size is None:
            size = dim if isinstance(dim, int) else _at(examples.get(name, ()), axis)
        return None if size is None else [size] * 3

    for name, declared in dims.items():
        axes = range(len(declared))
        has_range = name in stored or any(inherited(name, axis) for axis in axes)
        if name in resolved or not has_range:
            continue
        found = [inherited(name, axis) or own(name, axis) for axis in axes]
        known = [limits for limits in found if limits is not None]
        if len(known) == len(found):
            resolved[name] = [[limits[which] for limits in known] for which in range(3)]
    return resolved


def batch_axes(dims: Dims) -> dict[str, list[int]]:
    """Find where each input has its batch.

    The batch is the first axis of the first input in which that axis is dynamic. Other inputs have
    it wherever they have an axis of that name, or else in their own dynamic first axis.

    Args:
        dims: An ONNX file's `OnnxFile.dims`.

    Returns:
        The positions of the batch in each input that has one. If no first axis is dynamic, every
        first axis counts, so that asking for another batch size is refused and not ignored.
    """
    first_axes = {name: declared[0] for name, declared in dims.items() if declared}
    dynamic = {name: dim for name, dim in first_axes.items() if not isinstance(dim, int)}
    if not dynamic:
        return {name: [0] for name in first_axes}
    batch_name = next(iter(dynamic.values()))
    found = {}
    for name, declared in dims.items():
        if batch_name is not None and batch_name in declared:
            found[name] = [axis for axis, dim in enumerate(declared) if dim == batch_name]
        elif name in dynamic:
            found[name] = [0]
    return found


def _limits_of(shapes: Sequence[Sequence[int]]) -> list[Limits]:
    """Turn (min, opt, max) shapes into the (min, opt, max) of each axis."""
    return list(zip(*shapes, strict=True))


def _limits_by_name(ranges: Shapes, dims: Dims) -> dict[Dim, Limits]:
    found: dict[Dim, Limits] = {}
    for name, shapes in ranges.items():
        for dim, limits in zip(dims.get(name, ()), _limits_of(shapes), strict=False):
            if isinstance(dim, str):
                found[dim] = limits
    return found


def _limits_by_position(
    ranges: Shapes, examples: Mapping[str, Sequence[int]]
) -> dict[tuple[int, int | None], Limits]:
    """Return the limits of each dynamic axis, under its position and its example's size."""
    found: dict[tuple[int, int | None], Limits] = {}
    for name, shapes in ranges.items():
        axes = zip(examples.get(name, ()), _limits_of(shapes), strict=False)
        for axis, (size, limits) in enumerate(axes):
            if limits[0] != limits[2]:
                found[axis, size] = limits
    return found


def _at(values: Sequence[T], position: int) -> T | None:
    return values[position] if 0 <= position < len(values) else None
