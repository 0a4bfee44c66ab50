"""Checking the notebooks' exercises, and saying what is wrong with a wrong answer."""

import copy
import dis
import inspect
import io
from contextlib import redirect_stderr
from dataclasses import dataclass

import torch

from nbhelpers.exercises import (
    embeddings_bank,  # noqa: F401 (registers its exercises)
    python_bank,  # noqa: F401 (registers its exercises)
    whisper_bank,  # noqa: F401 (registers its exercises)
)
from nbhelpers.exercises.bank import EXERCISES, RIGHT, Answer, Case, Exercise, NotYet
from nbhelpers.exercises.builder_bank import add_layers  # its exercises register too
from nbhelpers.exercises.differences import describe, first_difference
from nbhelpers.exercises.evaluator import CannotJudge
from trtkit.errors import BadInput, Unavailable
from trtkit.progress import quietly


@dataclass(frozen=True, repr=False)
class Verdict:
    """True for a right answer. As the last value of a cell, it shows its message."""

    right: bool
    message: str

    def __bool__(self) -> bool:
        return self.right

    def __repr__(self) -> str:
        return self.message


def check(answer: Answer) -> Verdict:
    """Try your answer to an exercise on several cases.

    Args:
        answer: Your function, under the name that the exercise gave it.

    Returns:
        A verdict, which is true for a right answer, and otherwise says what is wrong.

    Raises:
        BadInput: If no exercise has that name. A wrong answer never raises.

    Example:
        ```python
        def flatten_any_batch(x):
            return x.flatten(1)

        check(flatten_any_batch)
        ```
    """
    name = getattr(answer, "__name__", None)
    if name not in EXERCISES:
        raise BadInput("Pass the exercise's function itself, under the name that it was given.")
    if inspect.isfunction(answer) and _is_stub(answer):
        return Verdict(False, f"{name}: not attempted.")
    try:
        _judge(EXERCISES[name], answer)
    except NotYet as mistake:
        return Verdict(False, f"{name}: not yet. {mistake}")
    except CannotJudge as reason:
        return Verdict(False, f"{name}: cannot judge. {reason} Compare it with the solution.")
    return Verdict(True, f"{name}: right, on every case.")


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
        difference = first_difference(result, answers[RIGHT])
        if difference is None:
            continue
        for diagnosis in answers:  # a usual mistake must explain every case
            if first_difference(results, [each[diagnosis] for each in known]) is None:
                raise NotYet(diagnosis)
        raise NotYet(f"Given {_arguments(exercise, case)}: {difference}.")
    if exercise.exports:
        _require_export(answer, exercise.cases[0])


def _require_export(answer: Answer, case: Case) -> None:
    class Wrapper(torch.nn.Module):
        def forward(self, arguments: Case) -> object:
            return answer(*arguments)

    sizes = tuple({0: torch.export.Dim.DYNAMIC} if torch.is_tensor(x) else None for x in case)
    try:
        with quietly(), redirect_stderr(io.StringIO()):  # a failed trace prints its whole graph
            torch.export.export(Wrapper(), (copy.deepcopy(case),), dynamic_shapes=(sizes,))
    except Exception:  # the tracer may raise anything
        raise NotYet(
            "The values are right, but it does not export with axis 0 dynamic. `len(x)` fixes "
            "that size, so use `x.shape[0]`. A loop over it, `.item()` and NumPy also stop it."
        ) from None


def _attempt(exercise: Exercise, answer: Answer, case: Case) -> object:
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


def _arguments(exercise: Exercise, case: Case) -> str:
    names = inspect.signature(exercise.answers).parameters
    return ", ".join(f"{name} = {describe(x)}" for name, x in zip(names, case, strict=True))
