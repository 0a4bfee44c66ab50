"""Checking the notebooks' exercises, and saying what is wrong with a wrong answer."""

import copy
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch

from nbhelpers.errors import BadInput
from nbhelpers.lesson.builder_exercises import WITH_BUILDER
from nbhelpers.lesson.exercise_bank import EXERCISES, Exercise

ALL = EXERCISES | WITH_BUILDER


@dataclass(frozen=True, repr=False)
class Verdict:
    """True for a right answer."""

    right: bool
    message: str

    def __bool__(self) -> bool:
        return self.right

    def __repr__(self) -> str:
        return self.message


def check(answer: Callable[..., Any]) -> Verdict:
    """Try the reader's function on the cases of the exercise that has its name."""
    name = getattr(answer, "__name__", None)
    if name not in ALL:
        raise BadInput("Pass the exercise's function itself, under the name that it was given.")
    exercise, printed, given = ALL[name], io.StringIO(), []
    try:
        with redirect_stdout(printed):
            for case in exercise.cases:
                given.append(exercise.run(answer, *copy.deepcopy(case)))
    except Exception as error:  # the reader's own code
        raised = f"{type(error).__name__}: {error}"
        return Verdict(False, f"{name}: not yet. Given {_brief(case)}, it raised {raised}")
    finally:
        print(printed.getvalue(), end="")
    if all(output is None or output is ... for output in given):
        why = "not yet. Return the answer instead of printing it" if printed.tell() else None
        return Verdict(False, f"{name}: {why or 'not attempted'}.")
    wanted = _outputs(exercise, exercise.solution)
    if _same(given, wanted):
        return Verdict(True, f"{name}: right, on all {len(wanted)} cases.")
    for diagnosis, mistake in exercise.mistakes.items():
        if _same(given, _outputs(exercise, mistake)):
            return Verdict(False, f"{name}: not yet. {diagnosis}")
    case, ours, theirs = next(
        found for found in zip(exercise.cases, given, wanted, strict=True) if not _same(*found[1:])
    )
    return Verdict(False, f"{name}: not yet. Given {_brief(case)}, {_difference(ours, theirs)}.")


def _outputs(exercise: Exercise, fn: Callable[..., Any]) -> list[Any]:
    return [exercise.run(fn, *copy.deepcopy(case)) for case in exercise.cases]


def _brief(value: Any) -> str:
    """Describe a value in full, but for a long tensor, of which the type and shape are given."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    if isinstance(value, torch.Tensor):
        values = (
            f" {value.tolist()}" if value.numel() <= 4 and not value.is_floating_point() else ""
        )
        return (
            f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {[*value.shape]}{values}"
        )
    return repr(value)


def _difference(ours: Any, theirs: Any) -> str:
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        key = next(key for key in theirs if not _same(ours[key], theirs[key]))
        return f"for {key}, {_difference(ours[key], theirs[key])}"
    if isinstance(theirs, torch.Tensor | tuple) and _brief(ours) == _brief(theirs):
        if not getattr(theirs, "ndim", 1):
            return f"it gave {float(ours):.5g}, not {float(theirs):.5g}"  # type: ignore[arg-type]
        place = next(i for i in range(len(theirs)) if not _same(ours[i], theirs[i]))
        return f"at index {place}, {_difference(ours[place], theirs[place])}".replace(
            ", at index", ","
        )
    return f"it gave {_brief(ours)}, not {_brief(theirs)}"


def _same(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        same_keys = isinstance(given, dict) and given.keys() == wanted.keys()
        return same_keys and all(_same(given[key], wanted[key]) for key in wanted)
    if isinstance(wanted, list | tuple):
        same_length = isinstance(given, list | tuple) and len(given) == len(wanted)
        return same_length and all(map(_same, given, wanted))
    if wanted is None or isinstance(wanted, str):
        return isinstance(given, type(wanted)) and given == wanted
    try:
        ours, theirs = torch.as_tensor(given), torch.as_tensor(wanted)
    except (TypeError, ValueError, RuntimeError):
        return False
    if isinstance(wanted, torch.Tensor) and ours.dtype != theirs.dtype:
        return False
    slack = 2e-3 if theirs.is_floating_point() else 0.0
    return ours.shape == theirs.shape and torch.allclose(ours.double(), theirs.double(), slack)
