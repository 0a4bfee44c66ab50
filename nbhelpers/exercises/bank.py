"""What an exercise is, and the bank in which the `*_bank.py` files register theirs.

An exercise is a function with the name and arguments of the reader's. It yields `RIGHT` with the
right value, and then what to say about each usual mistake with the value that the mistake gives.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

RIGHT = "right"
Answer = Callable[..., object]  # the reader's function
Answers = Iterator[tuple[str, object]]
Case = tuple[object, ...]  # the arguments of one call


class NotYet(Exception):
    """An answer is wrong in a way that its values do not show. The message says how."""


@dataclass(frozen=True)
class Exercise:
    """A registered exercise. `exercise` describes its fields."""

    answers: Callable[..., Answers]
    cases: tuple[Case, ...]
    run: Callable[..., object]
    exports: bool


EXERCISES: dict[str, Exercise] = {}


def exercise(
    *cases: Case, run: Callable[..., object] = operator.call, exports: bool = False
) -> Callable[[Callable[..., Answers]], None]:
    """Register a function as an exercise.

    Args:
        *cases: The calls to try the reader's function on.
        run: Calls the reader's function on a case, and gives plain values.
        exports: Whether the answer must export, with the first axis of each tensor dynamic.

    Returns:
        The decorator.

    Example:
        ```python
        @exercise((3,), (10,))
        def square(x: int) -> Answers:
            yield RIGHT, x * x
            yield "That doubles it.", 2 * x
        ```
    """

    def register(answers: Callable[..., Answers]) -> None:
        EXERCISES[answers.__name__] = Exercise(answers, cases, run, exports)

    return register


def random_tensor(*shape: int, seed: int = 0) -> torch.Tensor:
    """Return normal noise that is the same in every run, and leave PyTorch's own seed alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed))
