"""The one path from a callable to a row: time it, check it, score it, and prove what ran."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from trtkit.errors import BadInput, WrongAnswer, brief
from trtkit.measure import checking, metrics
from trtkit.measure.agreement import compare
from trtkit.measure.checking import Check
from trtkit.measure.compare import DEFAULT_TOLERANCE
from trtkit.measure.introspect import proof_fields
from trtkit.measure.rows import Row
from trtkit.measure.tensors import DTYPES, tensors_in
from trtkit.measure.test_inputs import Call, Case, copied, separate_inputs
from trtkit.measure.timing import Timing, interleave, measure


class Trial:
    """Times variants of one function, and checks each against `reference(*inputs)`.

    Every variant is checked on `inputs`, with each of them changed in turn, and on `check_inputs`,
    a list of further calls. `score` is a `Metric`, or a function that returns metrics by name.
    `expected` gives the first answer instead of the reference, which may then be None. `tolerance`
    and `mismatch` are those of `compare`. `fields` go into every row of `results`.

    Example:

        trial = Trial(results, model, x)
        trial.run("Eager FP32", model, x)
        trial.run("TensorRT FP16", runner, x.half())
    """

    def __init__(
        self,
        results: Any,  # a Results, whose module imports this one
        reference: Callable[..., Any] | None,
        *inputs: Any,
        expected: Any = None,
        check_inputs: Sequence[Any] = (),
        score: metrics.Score | None = None,
        tolerance: float | None = None,
        mismatch: float = 0.0,
        **fields: Any,
    ) -> None:
        if not callable(reference) and (expected is None or check_inputs):
            raise BadInput("A trial needs a reference to call, such as the model in FP32.")
        self.results, self.reference, self.fields = results, reference, fields
        self.inputs, self._expected = copied(inputs), copied(expected)
        self.tolerance, self.mismatch, self.score = tolerance, mismatch, score
        self.input_names: Sequence[str] = ()  # for the rows; they are numbered otherwise
        self.further: list[Case] = []
        self.caveat = ""  # follows the list of what was checked
        self._cases: dict[tuple[int, ...], list[Case]] = {}
        self._baselines: dict[tuple[int, ...], dict[str, float]] = {}
        self._tried: dict[str, tuple[str, float | None]] = {}  # each label's model and tolerance
        self._scopes: dict[tuple[str, int], str] = {}  # by label and function
        for number, call in enumerate(check_inputs, 1):
            self.also(f"check input {number}", call if isinstance(call, tuple) else (call,))

    def also(self, name: str, inputs: Call) -> None:
        """Check every variant on one more call."""
        self.further.append(Case(name, copied(inputs), self._answer(inputs)))

    def cases(self, *given: Any) -> list[Case]:
        """Return the timed and second inputs, cut to the batch of `given`; then the others."""
        lengths = _lengths(given or self.inputs)
        if lengths not in self._cases:
            pairs = zip(self.inputs, lengths, strict=False)
            inputs = tuple(x[:n] if n and getattr(x, "ndim", 0) else x for x, n in pairs)
            known = self._expected is not None and lengths == _lengths(self.inputs)
            expected = self._expected if known else self._answer(inputs)
            self._cases[lengths] = cases = [Case("the timed input", inputs, expected)]
            if self.reference is not None:
                cases += checking.perturb_inputs(cases[0], self._answer, self.input_names)
        return self._cases[lengths] + self.further

    def run(
        self, label: str, fn: Callable[..., Any], *inputs: Any, strict: bool = True, **options: Any
    ) -> None:
        """Add the row of `fn(*inputs)`. A wrong one is kept and, if `strict`, raised.

        `inputs` are the trial's own, or their first rows, in the type and place that `fn` needs.
        `options` are those of `row`.
        """
        self.results.require_live()
        row = self.row(label, fn, *inputs, **options)
        self.results.add(row)
        if strict and row["reason"]:
            raise WrongAnswer(f"{label}: {row['reason']}")

    def row(
        self,
        label: str,
        fn: Callable[..., Any],
        *inputs: Any,
        via: Call | None = None,
        tolerance: float | None = None,
        seconds: float = 0.5,
        repetitions: int | None = None,
        **fields: Any,
    ) -> Row:
        """Time and check `fn(*inputs)`, and return its row without adding it to the results.

        Where `fn` wraps a model, `via=(model, *its_inputs)` names it. `tolerance` replaces the
        trial's, `seconds` and `repetitions` are those of `measure`, and `fields` go into the row.
        """
        fields, inputs = self.fields | fields, inputs or self.inputs
        self._tried[label] = fields.get("model", self.results.model), tolerance
        given = copied(inputs)
        options: Any = {"seconds": seconds, "repetitions": repetitions}
        timing = measure(fn, *given, batch=fields.get("batch"), **options)
        if _differ(given, inputs):
            timing = measure(
                lambda *call: fn(*copied(call)), *inputs, batch=timing.batch, **options
            )
            fields = {"note": "It changes its input, so each timed call copies it first", **fields}
        row: Any = {"label": label, "batch": timing.batch, **_timing_fields(timing), **fields}
        outcome = self.judge(fn, *inputs, tolerance=tolerance, timing=timing)
        row |= proof_fields(fn, copied(inputs), timing.output, via, fields) | outcome
        self._scopes[label, id(fn)] = row["scope"]
        if not self.score and row["broken"] in ("sample", "part", "value", "winner"):
            first = self.cases(*inputs)[0]
            row["reason"] += self._pytorchs_error(first, row["precision"], tolerance)
        return row

    def judge(self, fn: Callable[..., Any], *inputs: Any, **options: Any) -> Row:
        """Check and score `fn`, with no timing. Return a `status`, a `reason` and the evidence."""
        check = self._check(fn, inputs or self.inputs, **options)
        scores, failure = self._score(check) if self.score else ({}, check.failure)
        outcome: Row = {"status": "wrong" if failure else "ok", "reason": failure}
        return {**self._evidence(check), **scores, **outcome}

    def check(
        self,
        fn: Callable[..., Any],
        *inputs: Any,
        tolerance: float | None = None,
        timing: Timing | None = None,
    ) -> dict[str, Any]:
        """Check `fn` on every case. No metric can excuse a `failure` that is `fatal`."""
        check = self._check(fn, inputs or self.inputs, tolerance, timing)
        return {**self._evidence(check), "failure": check.failure, "fatal": check.fatal}

    def race(self, finalists: Mapping[str, Call], **options: Any) -> None:
        """Time rows again, taking turns, so that they share the card's temperature and clocks.

        Each entry is `label: (fn, *inputs)`. `options` are `seconds` and `repetitions`. Each
        function is checked again, and a wrong one makes its row wrong, with a warning.
        """
        calls = [(fn, *copied(tuple(inputs))) for fn, *inputs in finalists.values()]
        for label, timing in zip(finalists, interleave(calls, **options), strict=True):
            fn, *inputs = finalists[label]
            untried = self.fields.get("model", self.results.model), None
            model, tolerance = self._tried.get(label, untried)
            where = {"model": model, "batch": self.fields.get("batch", timing.batch)}
            if scope := self._scopes.get((label, id(fn)), self.fields.get("scope")):
                where["scope"] = scope
            row = self.results.row(label, **where)
            first_run = {"first_call_ms": row["first_call_ms"], "peak_mb": row["peak_mb"]}
            row |= _timing_fields(timing) | first_run | {"interleaved": True}
            check = self._check(fn, tuple(inputs), tolerance)
            if failure := self._score(check)[1] if check.failure and self.score else check.failure:
                row |= self._evidence(check) | {"status": "wrong", "reason": failure}
                warnings.warn(f"{label} was wrong in the race. {failure}", stacklevel=2)

    @torch.no_grad()
    def _answer(self, inputs: Call) -> Any:
        assert self.reference is not None
        return copied(self.reference(*copied(inputs)))

    @torch.no_grad()
    def _check(
        self,
        fn: Callable[..., Any],
        inputs: Call,
        tolerance: float | None = None,
        timing: Timing | None = None,
    ) -> Check:
        first, *others = self.cases(*inputs)
        output = copied(timing.output if timing else fn(*copied(inputs)))
        tolerance = self.tolerance if tolerance is None else tolerance
        check = Check(fn, inputs, tolerance, self.mismatch, first, output)
        check.repeated_calls()
        if self.reference is None:
            check.follows_its_input()
        for case in others:
            check.another_case(case)
        return check

    def _evidence(self, check: Check) -> Row:
        """Return the fields of a row that say what was checked, and how close it came."""
        (worst, case), cases = check.worst, self.cases(*check.inputs)
        mattered = [name for c in cases if c.effect > DEFAULT_TOLERANCE for name in c.varied]
        error = worst.error if math.isfinite(worst.error) else None
        checked = ", ".join(check.names) + self.caveat
        if mattered and len(separate_inputs(self.inputs)[0]) > 1:
            checked += f"; seen to matter: {', '.join(mattered)}"
        if all(agreement.tiny for agreement, _ in check.found):
            checked += "; an output's reference is so near 0 that agreeing proves little"
        if unchecked := self._reference_ignores_its_input(cases, check.found[0][0].tolerance):
            checked = "UNCHECKED: the reference ignores its input, so agreeing proves nothing"
            error = None if worst else error
        return {
            "error": error,
            "tolerance": worst.tolerance if math.isfinite(worst.tolerance) else None,
            "broken": worst.broken,
            "checks": len(check.found),
            "checked": checked,
            "unchecked": unchecked,
            "worst": f"{case.name} {worst.where}".strip(),
            "worst_call": case.name,
            "excused": check.excused,
        }

    def _reference_ignores_its_input(self, cases: list[Case], tolerance: float) -> bool:
        first, limit = cases[0], min(tolerance, checking.UNLIKE)
        if self.reference is None or not tensors_in(first.inputs):
            return False
        alike = [case for case in self.further if _shapes(case.inputs) == _shapes(first.inputs)]
        return all(case.effect <= limit for case in cases) and all(
            compare(case.expected, first.expected, limit) for case in alike
        )

    def _score(self, check: Check) -> tuple[Any, str | None]:
        """Score a variant. Return the scores, and why it fails the metric or else the check."""
        assert self.score is not None
        scores = metrics.run_score(self.score, check.fn, copied(check.inputs))
        lengths = _lengths(check.inputs)
        if lengths not in self._baselines:
            self._baselines[lengths] = self._reference_scores(check, scores)
        if not self._baselines[lengths] and not check.failure:  # the next best thing to a reference
            self._baselines[lengths] = scores
        judgment = metrics.judge_scores(self.score, scores, self._baselines[lengths])
        if judgment.failure and not check.fatal:
            return judgment.fields, judgment.failure
        if judgment.decides and not check.fatal:
            check.excuse()
        return judgment.fields, check.failure

    def _reference_scores(self, check: Check, scores: dict[str, Any]) -> dict[str, Any]:
        reference: Any = self.reference
        inputs = check.first.inputs
        if isinstance(self.score, metrics.Metric) and self.score.baseline is not None:
            return {self.score.name: self.score.baseline}
        if reference is None or self.score is None:
            return {}
        if reference is check.fn:
            return scores
        try:
            # A whole data set would take long on the CPU, where a reference is often kept.
            ours, theirs = ([x.device for x in tensors_in(call)] for call in (inputs, check.inputs))
            is_module = isinstance(reference, torch.nn.Module)
            if is_module and ours != theirs and theirs[0].type != "cpu":
                reference = copy.deepcopy(reference).to(theirs[0])
                inputs = tuple(x.to(theirs[0]) if torch.is_tensor(x) else x for x in inputs)
            return metrics.run_score(self.score, reference, copied(inputs))
        except Exception as error:  # the user's score may suit only the variants
            warnings.warn(
                f"The reference could not be scored, so the first variant that agrees with it sets "
                f"the baseline. {brief(error)}",
                stacklevel=2,
            )
            return {}

    def _pytorchs_error(self, case: Case, precision: str, tolerance: float | None) -> str:
        """Say how far PyTorch itself is in this precision, which no back end can much improve."""
        if precision in ("fp16", "bf16") and isinstance(self.reference, torch.nn.Module):
            with suppress(Exception), torch.no_grad():
                dtype = DTYPES[precision]
                model = copy.deepcopy(self.reference).to(dtype)
                inputs = [x.to(dtype) if x.is_floating_point() else x for x in case.inputs]
                error = compare(model(*copied(inputs)), case.expected, tolerance).error
                return f". PyTorch's own {precision.upper()} error is {error:.1e}"
        return ""


def _lengths(inputs: Call) -> tuple[int, ...]:
    return tuple(len(x) if getattr(x, "ndim", 0) else 0 for x in inputs)


def _shapes(inputs: Call) -> list[torch.Size]:
    return [x.shape for x in tensors_in(inputs)]


def _differ(after: Call, before: Call) -> bool:
    pairs = zip(tensors_in(after), tensors_in(before), strict=False)
    return not all(x.shape == y.shape and x.allclose(y, 0, 0, equal_nan=True) for x, y in pairs)


def _timing_fields(timing: Timing) -> Any:
    names = ("median_ms", "mean_ms", "p99_ms", "spread", "first_call_ms", "per_second", "peak_mb")
    fields = {name: getattr(timing, name) for name in names}
    return fields | {"clock": timing.clock, "samples": len(timing.samples_ms)}
