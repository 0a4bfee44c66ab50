"""Checking the notebooks' exercises, and saying what is wrong with a wrong answer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nbhelpers.errors import BadInput
from nbhelpers.lesson.exercise_bank import EXERCISES, Exercise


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
    if name not in EXERCISES:
        raise BadInput("Pass the exercise's function itself, under the name that it was given.")
    exercise = EXERCISES[name]
    try:
        given = _outputs(exercise, answer)
    except Exception as error:  # the reader's own code
        return Verdict(False, f"{name}: not yet. It raised {type(error).__name__}: {error}")
    if all(output is None or output is ... for output in given):
        return Verdict(False, f"{name}: not attempted.")
    wanted = _outputs(exercise, exercise.solution)
    if _same(given, wanted):
        return Verdict(True, f"{name}: right, on all {len(wanted)} cases.")
    for diagnosis, mistake in exercise.mistakes.items():
        if _same(given, _outputs(exercise, mistake)):
            return Verdict(False, f"{name}: not yet. {diagnosis}")
    ours, theirs = next(pair for pair in zip(given, wanted, strict=True) if not _same(*pair))
    return Verdict(False, f"{name}: not yet. One case gave {ours!r:.200}, not {theirs!r:.200}.")


def _outputs(exercise: Exercise, fn: Callable[..., Any]) -> list[Any]:
    return [fn(*copy.deepcopy(case)) for case in exercise.cases]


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
