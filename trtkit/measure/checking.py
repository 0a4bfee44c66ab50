"""The checks on one variant's answers, and how much of a difference a task metric can excuse."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from trtkit.errors import BadInput, brief
from trtkit.measure.agreement import compare
from trtkit.measure.compare import Comparison
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, Case, copied, like, other_inputs, separate_inputs

# Calls of the timed input. Kernels that overlap on a GPU spoil only some calls.
CALLS_ON_A_GPU, CALLS_ON_A_CPU = 25, 10
MAX_VARIED = 8  # more inputs than this are changed in groups
UNLIKE = 0.1  # outputs this far apart cannot be taken for each other in any precision
EXCUSABLE = 0.5  # the error that a metric excuses on calls that it did not score


def perturb_inputs(first: Case, answer: Callable[[Call], Any], names: Sequence[str]) -> list[Case]:
    """Change each input on its own, until the answer is unlike the first or as unlike as can be."""
    values, cases = separate_inputs(first.inputs)[0], []
    names = names or [f"input {place + 1}" for place in range(len(values))]
    for start in range(min(len(values), MAX_VARIED)):
        places, found = range(start, len(values), MAX_VARIED), []
        varied = tuple(names[place] for place in places)
        name = f"a second input for {' and '.join(varied)}" if values[1:] else "a second input"
        tensors = tensors_in([values[place] for place in places])
        padded = any(x.ndim and (x == x.flatten()[:1]).all() for x in tensors)
        for inputs in other_inputs(first.inputs, places):
            with suppress(Exception):  # the reference may refuse it
                if inputs is not first.inputs and _usable(expected := answer(inputs), first):
                    apart = compare(expected, first.expected)
                    effect = 1.0 if apart.problem else apart.error
                    found.append(Case(name, inputs, expected, varied, effect, padded))
                    if effect > UNLIKE:
                        break
        if found:
            cases.append(max(found, key=lambda case: case.effect))
    return cases


def _usable(answer: Any, first: Case) -> bool:
    """Refuse an answer with NaN, or one that has newly outgrown FP16, as a division by 0 does."""

    def overflows(output: Any) -> bool:
        return any((x > 65504).any() for x in tensors_in(output) if x.is_floating_point())

    return bool(compare(answer, answer)) and (overflows(first.expected) or not overflows(answer))


@dataclass
class Check:
    """Collects how `fn` does on each case. It takes inputs of the types and places of `inputs`."""

    fn: Callable[..., Any]
    inputs: Call
    tolerance: float | None
    mismatch: float
    first: Case
    first_output: Any
    found: list[tuple[Comparison, Case]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)  # passed, but not by being close everywhere
    stale: str | None = None

    def repeated_calls(self) -> None:
        """Check the timed input, a stated number of times."""
        on_a_gpu = any(x.is_cuda for x in tensors_in(self.first_output))
        self._note(self.first, self.first_output)
        for _ in range((CALLS_ON_A_GPU if on_a_gpu else CALLS_ON_A_CPU) - 1):
            self._note(self.first, self.fn(*copied(self.inputs)))
        self.names.append(self.first.name)

    def another_case(self, case: Case) -> None:
        """Check one more call, and tell a wrong answer from one left over from the timed input."""
        try:
            output = self.fn(*like(case.inputs, self.inputs))
        except Exception as error:  # any back end may raise anything
            # An engine may refuse, by name, a made-up value outside the range that it was given.
            if not (case.varied and isinstance(error, BadInput)):
                failed = Comparison(math.inf, math.inf, 0, brief(error), broken="form")
                self.found.append((failed, case))
            return
        self.names.append(case.name)
        if self._note(case, output):
            return
        if compare(output, self.first_output, 0):
            self.stale = f"on {case.name} it gives its answer to the first"
        elif case.padded and not self.fatal and (real := self._outside_padding(case, output)):
            self.found[-1] = real, case
            self.excused.append(case.name)

    def follows_its_input(self) -> None:
        """With no reference to ask, check that the output changes with the input, and back."""
        outcomes: list[bool] = []
        for other in other_inputs(self.inputs):
            with suppress(Exception):  # the changed input may not be a valid one
                if other is not self.inputs and not any(outcomes):
                    self.fn(*copied(other))  # an answer that lags one call behind catches up
                    outcomes.append(not compare(self.fn(*copied(other)), self.first_output, 0))
        if any(outcomes):
            self.names.append("that a second input changes its output")
            if self.found[-1][0] and not self._note(self.first, self.fn(*copied(self.inputs))):
                self.stale = "it is wrong after another input"
        elif outcomes:
            self.stale = "its output does not follow its input"

    def excuse(self) -> None:
        """Once a metric has passed, let pass each call that is not far worse than the timed one."""
        limit = max(EXCUSABLE, 2 * self.found[0][0].error)
        differing = [(agreement, case.name) for agreement, case in self.found if not agreement]
        beyond = {name for agreement, name in differing if agreement.error > limit}
        self.excused += dict.fromkeys(name for _, name in differing if name not in beyond)

    @property
    def worst(self) -> tuple[Comparison, Case]:
        """The largest error that counts against it, or else the largest of all."""
        failed = [pair for pair in self.found if not pair[0] and pair[1].name not in self.excused]
        return max(failed or self.found, key=lambda pair: pair[0].severity)

    @property
    def fatal(self) -> bool:
        """No metric excuses a stale answer, NaN, a wrong shape or an exception."""
        return bool(self.stale) or any(math.isinf(each.error) for each, _ in self.found)

    @property
    def failure(self) -> str | None:
        agreement, case = self.worst
        if self.stale and not math.isinf(agreement.error):
            return f"DIFFERS: {self.stale}. Look for a buffer or a constant that is kept"
        if agreement or case.name in self.excused:
            return None
        call = "" if case is self.first else f" on {case.name}"
        return repr(replace(agreement, where=f"{agreement.where}{call}".strip()))

    def _note(self, case: Case, output: Any) -> bool:
        self.found.append((agreement := self._compare(output, case.expected), case))
        return bool(agreement)

    def _compare(self, output: Any, expected: Any) -> Comparison:
        return compare(output, expected, self.tolerance, mismatch=self.mismatch)

    def _outside_padding(self, case: Case, output: Any) -> Comparison | None:
        """Two right models may differ at padded positions. So an output that followed the change
        need agree only on the first half of one of its axes, where there is no padding."""
        agreed = []
        sides = map(tensors_in, (output, self.first_output, case.expected))
        for actual, before, expected in zip(*sides, strict=False):
            if not expected.numel() or self._compare(actual, expected):
                continue
            if compare(actual, before):
                return None
            for axis in range(1, expected.ndim):
                if half := self._compare(actual.chunk(2, axis)[0], expected.chunk(2, axis)[0]):
                    agreed.append(half)
                    break
            else:
                return None
        return max(agreed, key=lambda half: half.severity, default=None)
