"""The one path from a callable to a row: time it, check it, score it, and see what ran."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch

from trtkit.errors import BadInput, WrongAnswer
from trtkit.measure.agreement import compare
from trtkit.measure.backend_fields import backend_fields
from trtkit.measure.baseline_scores import reference_scores
from trtkit.measure.cases import perturb_inputs
from trtkit.measure.checking import Check
from trtkit.measure.evidence import evidence
from trtkit.measure.metrics import Score, Scores, judge_scores, run_score
from trtkit.measure.results import Results
from trtkit.measure.rows import Row
from trtkit.measure.tensors import DTYPES, tensors_in
from trtkit.measure.test_inputs import Call, Case, copied
from trtkit.measure.timing import Timing, interleave, measure

ROUNDING_RULES = ("sample", "part", "value", "winner")  # those that too few bits can break

Lengths = tuple[int, ...]  # of each input's first axis, or 0 where it has none


class _Tried(NamedTuple):
    """What a row was made with, for when it is timed again."""

    model: object
    tolerance: float | None


class Trial:
    """Times variants of one function, and checks each against a reference.

    Every variant is checked on `inputs`, with each of them changed in turn, and on `check_inputs`.
    The reference answers each of these calls once, however many variants there are.

    Args:
        results: The table that gets the rows.
        reference: Gives the right output for a call: usually the model in FP32. It may be None if
            `expected` is given.
        *inputs: The call to time.
        expected: The right output for `inputs`, in place of the reference's.
        check_inputs: Further calls to check on, each a tuple or a lone input.
        score: A `Metric`, or a function `score(fn, *inputs)` that returns metrics by name.
        tolerance: As for `compare`.
        mismatch: As for `compare`.
        **fields: Go into every row, such as `model=`, `scope=` or `batch=`.

    Attributes:
        input_names: What the rows call the inputs. They are numbered otherwise.
        further: The cases of `check_inputs` and `also`.
        caveat: Text that follows the list of what was checked.

    Raises:
        BadInput: If a call has neither a reference nor an expected output.

    Example:
        ```python
        trial = Trial(results, model, x)
        trial.run("Eager FP32", model, x)
        trial.run("TensorRT FP16", runner, x.half())
        ```
    """

    def __init__(
        self,
        results: Results,
        reference: Callable[..., object] | None,
        *inputs: object,
        expected: object = None,
        check_inputs: Sequence[object] = (),
        score: Score | None = None,
        tolerance: float | None = None,
        mismatch: float = 0.0,
        **fields: Any,
    ) -> None:
        needs_a_reference = expected is None or bool(check_inputs)
        if needs_a_reference and not callable(reference):
            raise BadInput("A trial needs a reference to call, such as the model in FP32.")
        self.results = results
        self.reference = reference
        self.inputs: Call = copied(inputs)
        self.score = score
        self.tolerance = tolerance
        self.mismatch = mismatch
        self.fields = fields
        self.input_names: Sequence[str] = ()
        self.further: list[Case] = []
        self.caveat = ""
        self._expected = copied(expected)
        self._cases: dict[Lengths, list[Case]] = {}
        self._baselines: dict[Lengths, Scores] = {}
        self._tried: dict[str, _Tried] = {}  # by label
        self._scopes: dict[tuple[str, int], str] = {}  # by label and function
        for number, call in enumerate(check_inputs, 1):
            self.also(f"check input {number}", call if isinstance(call, tuple) else (call,))

    def also(self, name: str, inputs: Call) -> None:
        """Check every variant on one more call.

        Args:
            name: What the rows call it.
            inputs: The call, as the reference takes it.
        """
        self.further.append(Case(name, copied(inputs), self._answer(inputs)))

    def cases(self, *given: object) -> list[Case]:
        """List the calls that a variant is checked on, with the reference's outputs.

        Args:
            *given: A variant's inputs, if it takes only the first rows of the trial's.

        Returns:
            The timed call and the second inputs, cut to that batch; then the further calls.
        """
        lengths = _lengths(given or self.inputs)
        if lengths not in self._cases:
            self._cases[lengths] = self._make_cases(lengths)
        return self._cases[lengths] + self.further

    def run(
        self,
        label: str,
        fn: Callable[..., object],
        *inputs: object,
        strict: bool = True,
        **options: Any,
    ) -> None:
        """Time and check a variant, and add its row to the results. A wrong row is kept too.

        Args:
            label: The row's name.
            fn: The variant.
            *inputs: The trial's inputs, or their first rows, in the types and on the devices that
                `fn` needs. By default they are the trial's as they stand.
            strict: Whether a wrong answer raises.
            **options: Those of `row`.

        Raises:
            WrongAnswer: If the variant fails its check, and `strict` is set.
            BadInput: If the results are recorded ones.
        """
        self.results.require_live()
        row = self.row(label, fn, *inputs, **options)
        self.results.add(row)
        if strict and row["reason"]:
            raise WrongAnswer(f"{label}: {row['reason']}")

    def row(
        self,
        label: str,
        fn: Callable[..., object],
        *inputs: object,
        via: Call | None = None,
        tolerance: float | None = None,
        seconds: float = 0.5,
        repetitions: int | None = None,
        **fields: object,
    ) -> Row:
        """Time and check a variant, without adding it to the results.

        Args:
            label: The row's name.
            fn: The variant.
            *inputs: As for `run`.
            via: `(model, *its_inputs)`, where `fn` is a pipeline around that model. The row then
                names the model's backend.
            tolerance: Replaces the trial's.
            seconds: As for `measure`.
            repetitions: As for `measure`.
            **fields: Go into the row. They cannot replace the outcome of its check.

        Returns:
            The row.
        """
        inputs = inputs or self.inputs
        given = self.fields | fields
        self._tried[label] = _Tried(given.get("model", self.results.model), tolerance)
        batch = cast(int | None, given.get("batch"))
        timing, copies_its_input = _time(fn, inputs, batch, seconds, repetitions)
        if copies_its_input:
            note = "It changes its input, so each timed call copies it first"
            given = {"note": note} | given

        outcome = self.judge(fn, *inputs, tolerance=tolerance, timing=timing)
        backend = backend_fields(fn, copied(inputs), timing.output, via=via, supplied=given)
        row: Row = {"label": label, "batch": timing.batch}
        row |= _timing_fields(timing)
        row |= cast(Row, given)
        row |= backend
        row |= outcome
        self._scopes[label, id(fn)] = row["scope"]
        if not self.score and row["broken"] in ROUNDING_RULES:
            first = self.cases(*inputs)[0]
            row["reason"] += self._pytorchs_error(first, row["precision"], tolerance)
        return row

    def judge(
        self,
        fn: Callable[..., object],
        *inputs: object,
        tolerance: float | None = None,
        timing: Timing | None = None,
    ) -> Row:
        """Check and score a variant, without timing it.

        Args:
            fn: The variant.
            *inputs: As for `run`.
            tolerance: Replaces the trial's.
            timing: An earlier timing of the same call, whose last output is checked first.

        Returns:
            Part of a row: its `status`, its `reason`, its scores, and what was checked.
        """
        check = self._check(fn, inputs or self.inputs, tolerance, timing)
        scores, failure = self._score(check)
        row = self._evidence(check)
        row |= cast(Row, scores)
        row["status"] = "wrong" if failure else "ok"
        row["reason"] = failure
        return row

    def race(
        self,
        finalists: Mapping[str, Call],
        *,
        seconds: float = 0.3,
        repetitions: int | None = None,
        rounds: int = 5,
    ) -> None:
        """Time rows again, taking turns, so that they share the GPU's temperature and clocks.

        Each function is checked again. A wrong one makes its row wrong, with a warning.

        Args:
            finalists: `{label: (fn, *inputs)}`, for rows that are in the results already.
            seconds: About how long to sample each.
            repetitions: An exact number of samples for each, in place of `seconds`.
            rounds: How many turns each gets.

        Raises:
            BadInput: If a label does not name one row.
        """
        calls = [(call[0], *copied(tuple(call[1:]))) for call in finalists.values()]
        timings = interleave(calls, seconds=seconds, repetitions=repetitions, rounds=rounds)
        for (label, call), timing in zip(finalists.items(), timings, strict=True):
            fn = call[0]
            untried = _Tried(self.fields.get("model", self.results.model), tolerance=None)
            tried = self._tried.get(label, untried)
            row = self._row_of(label, fn, tried.model, timing.batch)
            _retime(row, timing)

            check = self._check(fn, tuple(call[1:]), tried.tolerance)
            if not check.failure:
                continue
            _, failure = self._score(check)
            if failure:
                row |= self._evidence(check)
                row["status"] = "wrong"
                row["reason"] = failure
                warnings.warn(f"{label} was wrong when timed in turns. {failure}", stacklevel=2)

    def _row_of(self, label: str, fn: Callable[..., object], model: object, batch: int) -> Row:
        where = {"model": model, "batch": self.fields.get("batch", batch)}
        scope = self._scopes.get((label, id(fn)), self.fields.get("scope"))
        if scope:
            where["scope"] = scope
        return self.results.row(label, **where)

    def _make_cases(self, lengths: Lengths) -> list[Case]:
        inputs = _first_rows(self.inputs, lengths)
        is_known = self._expected is not None and lengths == _lengths(self.inputs)
        expected = self._expected if is_known else self._answer(inputs)
        first = Case("the timed input", inputs, expected)
        if self.reference is None:
            return [first]
        return [first, *perturb_inputs(first, self._answer, self.input_names)]

    @torch.no_grad()
    def _answer(self, inputs: Call) -> object:
        if self.reference is None:
            raise BadInput("A trial with no reference has an answer only for its whole inputs.")
        return copied(self.reference(*copied(inputs)))

    @torch.no_grad()
    def _check(
        self,
        fn: Callable[..., object],
        inputs: Call,
        tolerance: float | None,
        timing: Timing | None = None,
    ) -> Check:
        first, *others = self.cases(*inputs)
        output = timing.output if timing else fn(*copied(inputs))
        check = Check(
            fn=fn,
            inputs=inputs,
            tolerance=self.tolerance if tolerance is None else tolerance,
            mismatch=self.mismatch,
            first=first,
            first_output=copied(output),
        )
        check.repeated_calls()
        if self.reference is None:
            check.follows_its_input()
        for case in others:
            check.another_case(case)
        return check

    def _evidence(self, check: Check) -> Row:
        cases = self.cases(*check.inputs)
        return evidence(check, cases, self.caveat, has_reference=self.reference is not None)

    def _score(self, check: Check) -> tuple[Scores, str | None]:
        """Score a variant. Return the scores, and why it fails the metric or else the check."""
        if not self.score:
            return {}, check.failure
        scores = run_score(self.score, check.fn, copied(check.inputs))
        lengths = _lengths(check.inputs)
        if lengths not in self._baselines:
            self._baselines[lengths] = reference_scores(self.score, self.reference, check, scores)
        if not self._baselines[lengths] and not check.failure:  # the next best thing to a reference
            self._baselines[lengths] = scores

        judgment = judge_scores(self.score, scores, self._baselines[lengths])
        if check.fatal:
            return judgment.fields, check.failure
        if judgment.failure:
            return judgment.fields, judgment.failure
        if judgment.decides:
            check.excuse()
        return judgment.fields, check.failure

    def _pytorchs_error(self, case: Case, precision: str | None, tolerance: float | None) -> str:
        """Say how far PyTorch itself is in this precision, which no backend can much improve."""
        if precision not in ("fp16", "bf16") or not isinstance(self.reference, torch.nn.Module):
            return ""
        with suppress(Exception), torch.no_grad():  # not every model runs in every type
            dtype = DTYPES[precision]
            model = copy.deepcopy(self.reference).to(dtype)
            inputs = [x.to(dtype) if x.is_floating_point() else x for x in case.inputs]
            error = compare(model(*copied(inputs)), case.expected, tolerance).error
            return f". PyTorch's own {precision.upper()} error is {error:.1e}"
        return ""


def _time(
    fn: Callable[..., object],
    inputs: Call,
    batch: int | None,
    seconds: float,
    repetitions: int | None,
) -> tuple[Timing, bool]:
    """Time a call. Return also whether `fn` changes its input, and so was timed on fresh copies."""

    def on_copies(*call: object) -> object:
        return fn(*copied(call))

    private = copied(inputs)
    timing = measure(fn, *private, batch=batch, seconds=seconds, repetitions=repetitions)
    if _is_unchanged(private, inputs):
        return timing, False
    timing = measure(on_copies, *inputs, batch=batch, seconds=seconds, repetitions=repetitions)
    return timing, True


def _is_unchanged(after: Call, before: Call) -> bool:
    for x, y in zip(tensors_in(after), tensors_in(before), strict=False):
        if x.shape != y.shape or not x.allclose(y, rtol=0, atol=0, equal_nan=True):
            return False
    return True


def _timing_fields(timing: Timing) -> Row:
    return {
        "median_ms": timing.median_ms,
        "mean_ms": timing.mean_ms,
        "p99_ms": timing.p99_ms,
        "spread": timing.spread,
        "first_call_ms": timing.first_call_ms,
        "per_second": timing.per_second,
        "peak_mb": timing.peak_mb,
        "clock": timing.clock,
        "samples": len(timing.samples_ms),
    }


def _retime(row: Row, timing: Timing) -> None:
    """Give a row new times. Its first call and its peak memory stay those of its first run."""
    fields = _timing_fields(timing)
    del fields["first_call_ms"]
    del fields["peak_mb"]
    row |= fields
    row["interleaved"] = True


def _lengths(inputs: Call) -> Lengths:
    return tuple(len(x) if getattr(x, "ndim", 0) else 0 for x in inputs)


def _first_rows(inputs: Call, lengths: Lengths) -> Call:
    cut = []
    for x, length in zip(inputs, lengths, strict=False):
        has_rows = length > 0 and getattr(x, "ndim", 0) > 0
        cut.append(x[:length] if has_rows else x)
    return tuple(cut)
