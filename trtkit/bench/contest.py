"""One benchmark's progress: each variant from its build to its row, and the finalists in turns."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from trtkit.bench import backends
from trtkit.bench.autotune import Search
from trtkit.bench.backends import Built
from trtkit.bench.variant import BACKENDS, Variant
from trtkit.deploy.save import Candidate
from trtkit.error_hints import explain
from trtkit.measure.memory import gpu_memory_mb, release_unused
from trtkit.measure.rows import COMPARABLE, Row, failed_row, passed
from trtkit.measure.trial import Trial
from trtkit.models.model import Model
from trtkit.rewrites.rules import INEXACT, apply_rules

FINALISTS = 3
# The best of each of these groups is always a finalist, however slow it was.
CONTENDERS = (("torch.compile",), ("tensorrt", "torch-tensorrt"))


@dataclass(frozen=True)
class _Timed:
    row: Row
    built: Built


@dataclass(kw_only=True)
class Contest:
    """Builds, times and checks variants, and keeps in memory only those that may yet win.

    Attributes:
        model: The model and its inputs.
        trial: Its checks, and the results that the rows go to.
        seconds: As for `benchmark`, like the next four.
        candidates: Each variant that has run or failed, in that order, for a save.
    """

    model: Model
    trial: Trial
    seconds: float
    repetitions: int | None
    search_seconds: float
    exact: bool
    rules: Sequence[str] | None
    candidates: dict[Variant, Candidate] = field(default_factory=dict, init=False)
    _held: dict[Variant, _Timed] = field(default_factory=dict, init=False)

    def run(self, variants: Sequence[Variant]) -> None:
        """Add a row for each variant. The first is the baseline."""
        for position, variant in enumerate(variants):
            self._add_row(variant)
            self._release_losers(still_to_come=variants[position + 1 :])
        # A GPU's clocks follow its temperature, which drifts during the builds.
        if self.model.device == "cuda":
            self._time_finalists_in_turns()
        self._held.clear()

    def _add_row(self, variant: Variant) -> None:
        inputs = self.model.inputs_for(variant.precision)
        tolerance = self.model.tolerance_for(variant.precision, self.trial.tolerance)
        built = None
        try:
            row, built = self._build_and_measure(variant, tolerance)
        except Exception as error:  # any backend may raise anything; the others still run
            row = self._failed_row(variant, explain(error))
        results = self.trial.results
        results.add(row)
        row = results.row(row["label"], **{key: row.get(key) for key in COMPARABLE})
        write = built.write if built else None
        self.candidates[variant] = Candidate(row, write, inputs, tolerance)
        if built:
            self._held[variant] = _Timed(row, built)

    def _build_and_measure(self, variant: Variant, tolerance: float | None) -> tuple[Row, Built]:
        call = self.model.inputs_for(variant.precision).call
        # A search keeps other forms alive, so its memory is not the winner's.
        measures_memory = self.model.device == "cuda" and not variant.tuned
        memory_before = 0.0
        if measures_memory:
            release_unused()
            memory_before = gpu_memory_mb()
        started = time.perf_counter()
        built = self._build(variant)
        fields = {"build_s": time.perf_counter() - started, **built.fields}
        label = fields.pop("label", variant.label)
        row = self.trial.row(
            label,
            built.fn,
            *call,
            tolerance=tolerance,
            seconds=self.seconds,
            repetitions=self.repetitions,
            **fields,
        )
        if measures_memory:
            release_unused()
            with torch.no_grad():
                built.fn(*call)  # PyTorch then holds the peak that a call needs
            row["memory_mb"] = gpu_memory_mb() - memory_before
        is_baseline = not self.candidates
        if is_baseline and self.model.unchecked:
            row |= {"error": None, "checked": self.model.unchecked, "unchecked": True}
        return row, built

    def _failed_row(self, variant: Variant, reason: str) -> Row:
        return failed_row(
            variant.label,
            BACKENDS[variant.backend].in_rows,
            reason,
            precision=variant.precision,
            scope="on device",
            device=self.model.device,
            **self.trial.fields,
        )

    def _build(self, variant: Variant) -> Built:
        if not variant.tuned:
            return backends.build(self.model, variant)
        if self.rules is not None:
            return self._build_with_rules(variant, self.rules)
        search = Search(
            model=self.model.as_torch(),
            trial=self.trial,
            variant=variant,
            seconds=self.search_seconds,
            exact=self.exact,
        )
        plain = self._held.get(replace(variant, tuned=False))
        return search.run(plain.built if plain else None)

    def _build_with_rules(self, variant: Variant, rules: Sequence[str]) -> Built:
        _, applied = apply_rules(self.model.as_torch().graph(variant.precision), rules)
        effective = [name for name in rules if name in applied]
        built = backends.build(self.model, replace(variant, rules=tuple(effective)))
        built.fields["rules"] = effective
        inexact = [name for name in effective if name in INEXACT]
        if inexact:
            notes = [f"Not exact: {', '.join(inexact)}", built.fields.get("note")]
            built.fields["note"] = ". ".join(note for note in notes if note)
        return built

    def _release_losers(self, still_to_come: Sequence[Variant]) -> None:
        """Keep the finalists, and each plain form that a later search will start from."""
        needed = {replace(variant, tuned=False) for variant in still_to_come if variant.tuned}
        needed.update(self._finalists())
        self._held = {variant: timed for variant, timed in self._held.items() if variant in needed}

    def _finalists(self) -> list[Variant]:
        """Return the fastest few that passed, and the fastest of each group of contenders."""
        right = [variant for variant, timed in self._held.items() if passed(timed.row)]
        right.sort(key=lambda variant: self._held[variant].row["median_ms"])
        finalists = right[:FINALISTS]
        for names in CONTENDERS:
            finalists += [variant for variant in right if variant.backend in names][:1]
        return list(dict.fromkeys(finalists))

    def _time_finalists_in_turns(self) -> None:
        calls = {}
        for variant in self._finalists():
            timed = self._held[variant]
            inputs = self.model.inputs_for(variant.precision).call
            calls[timed.row["label"]] = (timed.built.fn, *inputs)
        if len(calls) > 1:
            self.trial.race(calls, seconds=self.seconds, repetitions=self.repetitions)
