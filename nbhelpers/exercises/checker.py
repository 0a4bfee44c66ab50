"""Checking the notebooks' exercises, and saying what is wrong with a wrong answer."""

import copy
import dis
import inspect
import io
import math
from contextlib import redirect_stderr
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from nbhelpers.exercises.bank import EXERCISES, RIGHT, Answer, Exercise, NotYet
from nbhelpers.exercises.builder_bank import add_layers  # its exercises register too
from nbhelpers.exercises.evaluator import CannotJudge
from trtkit.errors import BadInput, Unavailable
from trtkit.progress import quietly

TOLERANCE = 2e-3  # relative: a little more than the rounding of FP16


@dataclass(frozen=True, repr=False)
class Comparison:
    """True for a right answer."""

    right: bool
    message: str

    def __bool__(self) -> bool:
        return self.right

    def __repr__(self) -> str:
        return self.message


def check(answer: Answer) -> Comparison:
    """Try `answer`, your function, on the cases of the exercise that has its name.

    The verdict is true for a right answer, and otherwise says what is wrong instead of raising.
    """
    name = getattr(answer, "__name__", None)
    if name not in EXERCISES:
        raise BadInput("Pass the exercise's function itself, under the name that it was given.")
    if inspect.isfunction(answer) and _is_stub(answer):
        return Comparison(False, f"{name}: not attempted.")
    try:
        _judge(EXERCISES[name], answer)
    except NotYet as mistake:
        return Comparison(False, f"{name}: not yet. {mistake}")
    except CannotJudge as reason:
        return Comparison(False, f"{name}: cannot judge. {reason} Compare it with the solution.")
    return Comparison(True, f"{name}: right, on every case.")


def _is_stub(answer: Answer) -> bool:
    """Say whether a function does nothing but return None or `...`."""
    steps = [step for step in dis.get_instructions(answer) if step.opname != "RESUME"]
    return all(step.argval in (None, ...) for step in steps)


def _judge(exercise: Exercise, answer: Answer) -> None:
    """Raise NotYet, with the most helpful thing to say, unless the answer is right."""
    results = [_attempt(exercise, answer, case) for case in exercise.cases]
    if all(result is None for result in results):
        raise NotYet("It gave None. End with `return` and your result. Printing is not returning.")
    known = [dict(exercise.answers(*case)) for case in exercise.cases]
    for case, result, answers in zip(exercise.cases, results, known, strict=True):
        if difference := _difference(result, answers[RIGHT]):
            for diagnosis in answers:
                if not _difference(results, [each[diagnosis] for each in known]):
                    raise NotYet(diagnosis)
            raise NotYet(f"Given {_arguments(exercise, case)}: {difference}.")
    if exercise.exports:
        _require_export(answer, exercise.cases[0])


def _require_export(answer: Answer, case: tuple[Any, ...]) -> None:
    module: Any = torch.nn.Module()
    module.forward = lambda arguments: answer(*arguments)
    sizes = tuple({0: torch.export.Dim.DYNAMIC} if torch.is_tensor(x) else None for x in case)
    try:
        with quietly(), redirect_stderr(io.StringIO()):  # a failed trace prints its whole graph
            torch.export.export(module, (copy.deepcopy(case),), dynamic_shapes=(sizes,))
    except Exception:  # the tracer may raise anything
        raise NotYet(
            "The values are right, but it does not export with axis 0 left open. `len(x)` fixes "
            "that size, so use `x.shape[0]`. A loop over it, `.item()` and NumPy also stop it."
        ) from None


def _attempt(exercise: Exercise, answer: Answer, case: tuple[Any, ...]) -> Any:
    try:
        return exercise.run(answer, *copy.deepcopy(case))
    except (NotYet, CannotJudge, Unavailable):
        raise
    except Exception as error:  # from the reader's own code
        raised = f"{type(error).__name__}: {error}"
        if isinstance(error, TypeError):  # TensorRT's go on to list its bindings
            raised = raised.partition(". ")[0]
        if isinstance(error, TypeError | AttributeError) and exercise.run is add_layers:
            raised += ". If you have used a layer as a tensor, use its `.get_output(0)`."
        raise NotYet(f"Given {_arguments(exercise, case)}: it raised {raised}") from None


def _difference(given: Any, wanted: Any) -> str | None:
    """Say where two values first differ, and how. Return None if they are the same."""
    whole = f"it gave {_describe(given)}, not {_describe(wanted)}"
    if isinstance(wanted, torch.Tensor):
        return _first_wrong_value(given, wanted) if _comparable(given, wanted) else whole
    if isinstance(given, torch.Tensor | np.ndarray | np.generic):
        given = given.tolist()  # an array will do for a number or a list
    if isinstance(wanted, dict) and isinstance(given, dict) and given.keys() == wanted.keys():
        for key in wanted:
            if found := _difference(given[key], wanted[key]):
                return f"for {key}, {found}"
        return None
    both_lists = isinstance(wanted, list | tuple) and isinstance(given, list | tuple)
    if both_lists and len(given) == len(wanted):
        for place, item in enumerate(wanted):
            if found := _difference(given[place], item):
                return whole if isinstance(item, Real | str) else f"in item {place}, {found}"
        return None
    if isinstance(wanted, float) and isinstance(given, Real):
        return None if math.isclose(given, wanted, rel_tol=TOLERANCE) else whole
    return None if (given == wanted) is True else whole


def _comparable(given: Any, wanted: torch.Tensor) -> bool:
    """Say whether an array has the right shape and type. Any integer type will do for another."""
    if not isinstance(given, torch.Tensor | np.ndarray) or given.shape != wanted.shape:
        return False
    types = {str(x.dtype).removeprefix("torch.") for x in (given, wanted)}
    return len(types) == 1 or all("int" in name for name in types)


def _first_wrong_value(given: Any, wanted: torch.Tensor) -> str | None:
    close = torch.tensor(given.tolist()).double().isclose(wanted.double(), TOLERANCE, atol=1e-5)
    if close.all():
        return None
    at = tuple((~close).nonzero()[0].tolist())
    return f"at index {list(at)}, it gave {given[at]:.5g}, not {wanted[at]:.5g}"


def _arguments(exercise: Exercise, case: tuple[Any, ...]) -> str:
    names = inspect.signature(exercise.answers).parameters
    return ", ".join(f"{name} = {_describe(x)}" for name, x in zip(names, case, strict=True))


def _describe(value: Any) -> str:
    """Give a value in full, but for an array, of which the type and shape are given."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = str(value.dtype).removeprefix("torch.")
        if value.ndim == 1 and "int" in kind:
            return str(value.tolist())
        return f"{kind} values of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(_describe, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"a {type(value).__name__}" if " at 0x" in repr(value) else repr(value)
