"""Choosing the second inputs of a trial: those on which the reference's answer really moves."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from trtkit.measure.agreement import compare
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, Case, other_inputs, separate_inputs

MAX_VARIED = 8  # more inputs than this are changed in groups
UNLIKE = 0.1  # outputs this far apart cannot be taken for each other in any precision
FP16_MAX = torch.finfo(torch.float16).max

Answer = Callable[[Call], object]


def perturb_inputs(first: Case, answer: Answer, names: Sequence[str]) -> list[Case]:
    """Change each input on its own, until the answer is unlike the first or as unlike as can be.

    Args:
        first: The timed call, and its answer.
        answer: Gives the reference's output for a call.
        names: The inputs' names. If there are none, they are numbered.

    Returns:
        A case for each input, or group of inputs, that has a change which the reference takes.
    """
    values, _ = separate_inputs(first.inputs)
    names = names or [f"input {place + 1}" for place in range(len(values))]
    cases = []
    for start in range(min(len(values), MAX_VARIED)):
        places = range(start, len(values), MAX_VARIED)
        changes = _try_changes(first, answer, places)
        if not changes:
            continue
        effect, inputs, expected = max(changes, key=lambda change: change[0])
        varied = tuple(names[place] for place in places)
        name = "a second input"
        if len(values) > 1:
            name += f" for {' and '.join(varied)}"
        padded = any(_is_uniform(x) for x in tensors_in([values[place] for place in places]))
        cases.append(Case(name, inputs, expected, varied=varied, effect=effect, padded=padded))
    return cases


def _try_changes(first: Case, answer: Answer, places: range) -> list[tuple[float, Call, object]]:
    """Return the effect, the call and the answer of each change, up to one that is enough."""
    changes = []
    for inputs in other_inputs(first.inputs, places):
        if inputs is first.inputs:
            continue
        with suppress(Exception):  # the reference may refuse it
            expected = answer(inputs)
            if not _is_usable(expected, first):
                continue
            apart = compare(expected, first.expected)
            effect = 1.0 if apart.problem else apart.error
            changes.append((effect, inputs, expected))
            if effect > UNLIKE:
                break
    return changes


def _is_usable(answer: object, first: Case) -> bool:
    """Refuse an answer with NaN, or one that has newly outgrown FP16, as a division by 0 does."""
    if not compare(answer, answer):  # NaN is unlike itself
        return False
    return _outgrows_fp16(first.expected) or not _outgrows_fp16(answer)


def _outgrows_fp16(output: object) -> bool:
    return any((x > FP16_MAX).any() for x in tensors_in(output) if x.is_floating_point())


def _is_uniform(x: torch.Tensor) -> bool:
    """Say whether this may be a mask or lengths that hide nothing."""
    return x.ndim > 0 and bool((x == x.flatten()[:1]).all())
