"""The one path from a callable to a row: time it, check it, gate it, and prove what ran."""

import copy
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from nbhelpers.errors import BadInput, WrongAnswer, brief
from nbhelpers.measuring import results as table
from nbhelpers.measuring.agreement import Agreement, compare
from nbhelpers.measuring.cases import Call, Case, copied, like, other_inputs
from nbhelpers.measuring.metrics import Gate, Score
from nbhelpers.measuring.proof import proof_fields
from nbhelpers.measuring.results import Results, Row
from nbhelpers.measuring.tensors import DTYPES, tensors_in
from nbhelpers.measuring.timing import Timing, interleave, measure

UNLIKE = 0.1  # outputs this far apart cannot be taken for each other in any precision


class Trial:
    """Variants of one function, each tried in the same way against `reference(*inputs)`.

    Every variant is checked on `inputs`, on a second input made from them, and on `check_inputs`,
    a list of further calls. With `score`, a `Metric` or a function that returns metrics by name,
    the task metric decides. `expected` gives the first answer instead of the reference, which may
    then be None. `fields` go into every row.
    """

    def __init__(
        self,
        results: Results,
        reference: Callable[..., Any] | None,
        *inputs: Any,
        expected: Any = None,
        check_inputs: Sequence[Any] = (),
        score: Score | None = None,
        tolerance: float | None = None,
        mismatch: float = 0.0,
        **fields: Any,
    ) -> None:
        if not callable(reference) and (expected is None or check_inputs):
            raise BadInput("A trial needs a reference to call, such as the model in FP32.")
        self.results, self.reference, self.fields = results, reference, fields
        self.inputs, self._expected = copied(inputs), copied(expected)
        self.tolerance, self.mismatch = tolerance, mismatch
        self.gate = Gate(score) if score else None
        self.further: list[Case] = []
        self.caveat = ""  # follows the list of what was checked
        self._pairs: dict[int | None, list[Case]] = {}
        for number, call in enumerate(check_inputs, 1):
            self.also(f"check input {number}", call if isinstance(call, tuple) else (call,))

    def also(self, name: str, inputs: Call) -> None:
        """Check every variant on one more call."""
        self.further.append(Case(name, copied(inputs), self._answer(inputs)))

    def cases(self, *given: Any) -> list[Case]:
        """Return the first and second inputs, cut to the batch of `given`; then the others."""
        whole, part = (next(iter(tensors_in(call)), None) for call in (self.inputs, given))
        rows = len(part) if whole is not None and part is not None and part.ndim else None
        rows = None if whole is None or rows is None or rows == len(whole) else rows
        if rows not in self._pairs:
            inputs = tuple(x[:rows] if rows and getattr(x, "ndim", 0) else x for x in self.inputs)
            known = rows is None and self._expected is not None
            first = Case(
                "the timed input", inputs, self._expected if known else self._answer(inputs)
            )
            self._pairs[rows] = [first, *self._second(first)]
        return self._pairs[rows] + self.further

    def run(
        self,
        label: str,
        fn: Callable[..., Any],
        *inputs: Any,
        strict: bool = True,
        **options: Any,
    ) -> None:
        """Add the row of `fn(*inputs)`. A wrong one is kept and, if `strict`, raised.

        `inputs` are the trial's own, or their first rows, in the type and place that `fn` needs.
        `options` are those of `row`.
        """
        self.results.require_live()
        row = self.row(label, fn, *inputs, **options)
        self.results.add(row)
        if strict and not table.passed(row):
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
        """Return a finished row. Where `fn` wraps a model, `via=(model, *inputs)` names it."""
        fields, inputs = self.fields | fields, inputs or self.inputs
        given = copied(inputs)
        options: Any = {
            "seconds": seconds,
            "repetitions": repetitions,
            "batch": fields.get("batch"),
        }
        timing = measure(fn, *given, **options)
        pairs = zip(tensors_in(given), tensors_in(inputs), strict=True)
        if not all(
            torch.equal(a.isnan(), b.isnan()) and not (a != b)[a == a].any() for a, b in pairs
        ):
            timing = measure(lambda *call: fn(*copied(call)), *inputs, **options)
            fields = {"note": "It changes its input, so each timed call copies it first", **fields}
        row = {"label": label, "batch": timing.batch, **_timing_fields(timing), **fields}
        outcome = self.judge(fn, *inputs, tolerance=tolerance, timing=timing)
        row |= proof_fields(fn, copied(inputs), timing.output, via, fields)
        if (outcome["reason"] or "").startswith("DIFFERS: relative"):
            first = self.cases(*inputs)[0]
            outcome["reason"] += self._beside_pytorch(first, row["precision"], tolerance)
        return row | outcome

    def judge(self, fn: Callable[..., Any], *inputs: Any, **options: Any) -> Row:
        """Check and gate `fn` without timing it. Return a `status`, a `reason` and the evidence."""
        outcome = self.check(fn, *inputs, **options)
        failure, fatal = outcome.pop("failure"), outcome.pop("fatal")
        if self.gate:
            with torch.no_grad():
                scores, verdict = self.gate(fn, *copied(inputs))
            outcome |= scores
            if verdict and not fatal:
                failure = verdict if isinstance(verdict, str) else None
        return outcome | {"status": "wrong" if failure else "ok", "reason": failure}

    def check(
        self,
        fn: Callable[..., Any],
        *inputs: Any,
        tolerance: float | None = None,
        timing: Timing | None = None,
    ) -> Row:
        """Check `fn` on every case. No metric can excuse a `failure` that is `fatal`."""
        tolerance = self.tolerance if tolerance is None else tolerance
        first, *others = self.cases(*inputs)

        def judged(case: Case, output: Any) -> tuple[Agreement, str]:
            return compare(output, case.expected, tolerance, mismatch=self.mismatch), case.name

        with torch.no_grad():
            output = copied(timing.output if timing else fn(*copied(inputs)))
            found = [judged(first, output)]
            # A race between kernels spoils only some calls.
            ends = (
                time.perf_counter()
                + table.CHECK_SECONDS
                - (timing.median_ms / 1000 if timing else 0)
            )
            while found[-1][0] and len(found) < table.MAX_CHECKS and time.perf_counter() < ends:
                found.append(judged(first, fn(*copied(inputs))))
            stale, blind, names = None, False, [first.name]
            if self.reference is None:
                changed = _responds(fn, inputs, output)
                stale = "its output does not follow its input" if changed is False else None
                names += ["that a second input changes its output"] * bool(changed)
                if changed is not None and found[-1][0]:
                    found.append(judged(first, fn(*copied(inputs))))
                    stale = stale or (None if found[-1][0] else "it is wrong after another input")
            for case in others:
                try:
                    answer = fn(*like(case.inputs, inputs))
                except Exception as error:  # any back end may raise anything
                    found.append((Agreement(math.inf, math.inf, 0, brief(error)), case.name))
                    continue
                found.append(judged(case, answer))
                names.append(case.name)
                if not found[-1][0] and compare(answer, output, 0):
                    stale = f"on {case.name} it gives its answer to the first"
            if self.reference is not None and tensors_in(inputs):
                limit = min(found[0][0].tolerance, UNLIKE)
                alike = [c for c in others if _shapes(c.inputs) == _shapes(first.inputs)]
                blind = all(compare(c.expected, first.expected, limit) for c in alike)

        worst, where = max(found, key=lambda pair: pair[0].severity)
        failure = None if worst else repr(worst) + (f", on {where}" if where != first.name else "")
        checked = ", ".join(names) + self.caveat
        if blind:
            checked = "UNCHECKED: the reference ignores its input, so agreeing proves nothing"
        return {
            "error": worst.error if math.isfinite(worst.error) and not (blind and worst) else None,
            "tolerance": worst.tolerance if math.isfinite(worst.tolerance) else None,
            "checks": len(found),
            "checked": checked,
            "worst": f"{where} {worst.where}".strip(),
            "failure": f"DIFFERS: {stale}" if stale and not math.isinf(worst.error) else failure,
            "fatal": bool(stale) or math.isinf(worst.error),
        }

    def race(self, finalists: Mapping[str, Call], **options: Any) -> None:
        """Time rows again, taking turns, so that they share the card's temperature and clocks.

        Each entry is `label: (fn, *inputs)`. `options` are `seconds` and `repetitions`.
        """
        calls = [(fn, *copied(tuple(inputs))) for fn, *inputs in finalists.values()]
        where = {key: self.fields[key] for key in ("model", "scope") if key in self.fields}
        for label, timing in zip(finalists, interleave(calls, **options), strict=True):
            row = self.results.row(label, batch=self.fields.get("batch", timing.batch), **where)
            first = {key: row[key] for key in ("first_call_ms", "peak_mb")}
            row |= _timing_fields(timing) | first | {"interleaved": True}

    def _answer(self, inputs: Call) -> Any:
        assert self.reference is not None
        with torch.no_grad():
            return copied(self.reference(*copied(inputs)))

    def _second(self, first: Case) -> list[Case]:
        """Find an input whose answer is unlike the first's, or failing that the least alike."""
        found = []
        for inputs in other_inputs(first.inputs) if self.reference and first.inputs else ():
            with suppress(Exception):  # the changed input may not be a valid one
                case = Case("a second input", inputs, self._answer(inputs))
                apart = compare(case.expected, first.expected)
                if math.isfinite(apart.error):
                    found.append((apart.error, case))
                    if apart.problem or apart.error > UNLIKE:
                        return [case]
        return [max(found, key=lambda pair: pair[0])[1]] if found else []

    def _beside_pytorch(self, case: Case, precision: str, tolerance: float | None) -> str:
        """Say how far PyTorch itself is in this precision, which no back end can much improve."""
        if precision in ("fp16", "bf16") and isinstance(self.reference, torch.nn.Module):
            with suppress(Exception), torch.no_grad():
                model = copy.deepcopy(self.reference).to(DTYPES[precision])
                inputs = [
                    x.to(DTYPES[precision]) if x.is_floating_point() else x for x in case.inputs
                ]
                own = compare(model(*copied(inputs)), case.expected, tolerance).error
                return f". PyTorch's own {precision.upper()} error is {own:.1e}" + (
                    "; if that is as large, gate on your task's metric with score="
                )
        return ""


def _responds(fn: Callable[..., Any], inputs: Call, output: Any) -> bool | None:
    """Say whether some other input changes the output; None if no other input could be tried."""
    tried = None
    for other in other_inputs(inputs) if inputs else ():
        with suppress(Exception):  # the changed input may not be a valid one
            if not compare(other, inputs, 0):
                tried = False
                # Twice, so that an answer which lags one call behind has caught up.
                if not compare([fn(*like(other, inputs)) for _ in range(2)][1], output, 0):
                    return True
    return tried


def _shapes(inputs: Call) -> list[torch.Size]:
    return [x.shape for x in tensors_in(inputs)]


def _timing_fields(timing: Timing) -> Row:
    names = ("median_ms", "mean_ms", "p99_ms", "spread", "first_call_ms", "per_second", "peak_mb")
    return {name: getattr(timing, name) for name in (*names, "clock")} | {
        "samples": len(timing.samples_ms)
    }
