"""Shape ranges, as `build_engine` and `export_onnx` take them: {input: (min, opt, max)}."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from nbhelpers.errors import BadInput

Shapes = Mapping[str, Sequence[Sequence[int]]]
Ranges = dict[str, list[list[int]]]


def tidy(shapes: Shapes | None) -> Ranges:
    """Check each range by itself, and return plain lists."""
    if not isinstance(shapes, Mapping | None):
        raise BadInput(f"shapes maps each input's name to (min, opt, max), but is {shapes!r}.")
    ranges = {}
    for name, given in (shapes or {}).items():
        try:
            low, best, high = (list(shape) for shape in given)
            axes = list(zip(low, best, high, strict=True))
        except (TypeError, ValueError):
            raise BadInput(
                f"shapes[{name!r}] must be three shapes of one rank (min, opt, max), not {given!r}."
            ) from None
        whole = all(isinstance(size, Integral) for axis in axes for size in axis)
        if not (whole and all(1 <= a <= b <= c < 2**31 for a, b, c in axes)):
            raise BadInput(
                f"shapes[{name!r}] needs whole numbers with 1 <= min <= opt <= max on every axis, "
                f"but is {given!r}."
            )
        ranges[name] = [[int(size) for size in shape] for shape in (low, best, high)]
    return ranges


def check_against(ranges: Ranges, inputs: Mapping[str, Sequence[int]]) -> None:
    """Check the ranges against a model's input shapes, in which -1 is a dynamic axis."""
    for name in ranges.keys() - inputs.keys():
        raise BadInput(f"shapes names {name!r}, but the model's inputs are {list(inputs)}.")
    for name, declared in inputs.items():
        shape = tuple(declared)
        if name in ranges:
            for asked in ranges[name]:
                fits = len(asked) == len(shape) and all(
                    size in (-1, wanted) for size, wanted in zip(shape, asked, strict=True)
                )
                if not fits:
                    raise BadInput(
                        f"Input {name!r} has shape {shape}, so it cannot take {tuple(asked)}. Only "
                        "axes shown as -1 may vary: export the model again with that axis dynamic."
                    )
        elif -1 in shape:
            example = tuple(tuple(n if size == -1 else size for size in shape) for n in (1, 4, 8))
            raise BadInput(
                f"Input {name!r} has the dynamic shape {shape} and needs a (min, opt, max) range, "
                f"such as shapes={{{name!r}: {example}}}."
            )
