"""Which back end is fastest for this model on this machine, and is it still right?"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trtkit import machine
from trtkit.bench import autotune as tuned
from trtkit.bench import backends as back_ends
from trtkit.bench.backends import Built
from trtkit.bench.subject import Subject
from trtkit.bench.subjects import subject_of
from trtkit.bench.variant import BACKENDS, Variant
from trtkit.deploy.contents import describe_source
from trtkit.deploy.folder import require_replaceable, require_unread
from trtkit.deploy.save import Candidate
from trtkit.error_hints import explain
from trtkit.errors import BadInput
from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes
from trtkit.measure.memory import gpu_memory_mb, release_unused
from trtkit.measure.metrics import Score
from trtkit.measure.results import Results, Row, failed_row, passed, tied
from trtkit.measure.rows import COMPARABLE, group_of
from trtkit.measure.trial import Trial
from trtkit.paths import StrPath
from trtkit.runtime import libraries

# The best of each of these groups is always timed again in turns, however slow it was.
CONTENDERS = (("torch.compile",), ("tensorrt", "torch-tensorrt"))


def benchmark(
    model: torch.nn.Module | torch.export.ExportedProgram | StrPath,
    inputs: Inputs,
    *,
    name: str | None = None,
    backends: Sequence[str] | None = None,
    precision: str | None = None,
    device: str | None = None,
    shapes: Shapes | None = None,
    repetitions: int | None = None,
    tolerance: float | None = None,
    score: Score | None = None,
    save: StrPath | None = None,
    results: Results | None = None,
    check_inputs: Sequence[Inputs] = (),
    mismatch: float = 0.0,
    seconds: float = 0.5,
    reference: Any = None,
    keep_fp32: Sequence[str] = (),
    search_seconds: float = tuned.SECONDS,
    exact: bool = True,
    calibration: Sequence[Inputs] = (),
) -> Results:
    """Build, check and time a module or an ONNX file on each back end, and return the rows.

    The first row is the reference: eager FP32, or ONNX Runtime for a file. `backends` defaults to
    all that can run here. One that fails becomes a row with the reason. Each is checked on
    `inputs`, a second input, `check_inputs` and across `shapes`. `score` is a `Metric`, or a
    function `score(fn, *inputs)` that returns metrics by name. `save` keeps the variant whose saved
    form is fastest. Rows are added to `results` as they finish. The model is never changed.

    A file is checked against `reference`, a module or its outputs, and in FP16 leaves `keep_fp32`
    as it is. A `+tuned` back end searches for `search_seconds`, among exact rules
    unless `exact=False`.
    One in "int8" or "fp8" is calibrated on the calls in `calibration`, and needs `score` or
    `tolerance`.

    Example:

        results = benchmark(model, x, backends=["torch.compile", "tensorrt+tuned"], save="winner")
        print(recommend(results))
    """
    device = device or ("cuda" if machine.gpu() else "cpu")
    if device not in ("cuda", "cpu"):
        raise BadInput(f"device must be 'cuda' or 'cpu', not {device!r}.")
    if not (seconds > 0 and search_seconds >= 0 and (tolerance is None or tolerance >= 0)):
        raise BadInput("seconds must be positive, and search_seconds and tolerance at least 0.")
    if not isinstance(check_inputs, list | tuple):
        raise BadInput("check_inputs must be a list of calls, each like `inputs`.")
    if device == "cuda":
        libraries.require_gpu("device='cuda'")
    folder = None if save is None else Path(save).expanduser()
    if folder:
        require_replaceable(folder)
    results = Results() if results is None else results
    results.require_live()

    with tempfile.TemporaryDirectory() as scratch, _cudnn_benchmarking():
        extras = reference, keep_fp32, calibration
        subject = subject_of(model, inputs, shapes, device, Path(scratch), *extras)
        if folder and subject.file:
            require_unread(folder, [subject.file])
        variants = list(dict.fromkeys(subject.variants(backends, precision)))
        for variant in variants:
            subject.require_judge(variant.precision, score is not None or tolerance is not None)
        settings = {"score": score, "tolerance": tolerance, "mismatch": mismatch}
        trial = subject.trial(results, check_inputs, model=name or subject.name, **settings)
        timing = {"seconds": seconds, "repetitions": repetitions}
        race = _Race(subject, trial, timing, search_seconds, exact)
        for variant in variants:
            race.enter(variant, variants)
        race.finish()
        if folder:
            # The commands know more of where the model came from, and leave it in the notes.
            source = results.notes.get("made_from")
            source = source or describe_source(name or subject.name, subject.file)
            subject.keeper(trial, folder, source).keep_fastest(race.tried, results)
    return results


@contextmanager
def _cudnn_benchmarking() -> Iterator[None]:
    """Let cuDNN time its kernels. `torch.backends.cudnn.flags` would also switch TF32 on."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def recommend(results: Results, **where: Any) -> str:
    """Name the fastest of the matching rows that passed its check, and say by how much it wins.

    Rows that cannot be compared, such as those of two batch sizes, get a line each.
    """
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in results.select(**where):
        groups.setdefault(group_of(row), []).append(row)
    if len(groups) <= 1:
        return _recommend_one(results, results.select(**where))
    varying = [key for n, key in enumerate(COMPARABLE) if len({g[n] for g in groups}) > 1]
    lines = []
    for rows in groups.values():
        heading = ", ".join(f"{key} {rows[0].get(key)}" for key in varying)
        lines.append(f"{heading[0].upper()}{heading[1:]}. {_recommend_one(results, rows)}")
    return "\n".join(lines)


def _recommend_one(results: Results, comparable: list[Row]) -> str:
    rows = [row for row in comparable if passed(row)]
    if not rows:
        return "No variant passed its check."
    best, *others = sorted(rows, key=lambda row: row["median_ms"])
    # The margin is over another back end, not over the winner's own untuned row.
    others = [row for row in others if row["backend"] != best["backend"]] or others
    text = f"Fastest that passed: {best['label']}, {best['median_ms']:.3g} ms"
    baselines = {row["label"]: row for row in (rows[0], *others[:1]) if row is not best}
    for label, row in baselines.items():
        text += f"; {results.speedup(best, row):.2f}x {label}"
    margin = results.speedup(best, others[0]) - 1 if others else math.inf
    if others and (tied(best, others[0]) or margin < 0.05):
        choice = next((row for row in (best, others[0]) if row.get("saved")), best)
        text += f". That is a tie, inside their spread or 5%, so take {choice['label']}"
    for row in rows:
        if row.get("saved") and row is not best:
            text += f". Saved instead, as the fastest in its saved form: {row['label']}"
    return text + "."


@dataclass
class _Race:
    """Takes each variant from a build to a row, and holds on only to those that may yet win."""

    subject: Subject
    trial: Trial
    timing: dict[str, Any]
    search_seconds: float
    exact: bool
    tried: list[Candidate] = field(default_factory=list)
    held: dict[Variant, tuple[Row, Built]] = field(default_factory=dict)

    def enter(self, variant: Variant, everyone: list[Variant]) -> None:
        subject, trial, built = self.subject, self.trial, None
        place = {"scope": "on device", "device": subject.device, **trial.fields}
        backend, inputs = BACKENDS[variant.backend][1], subject.inputs_for(variant.precision)
        tolerance, call = subject.tolerance_for(variant.precision, trial.tolerance), inputs.call
        try:
            before, started = self._memory(), time.perf_counter()
            built = self._build(variant)
            fields = {"build_s": time.perf_counter() - started, **built.fields}
            label = fields.pop("label", variant.label)
            row = trial.row(label, built.fn, *call, tolerance=tolerance, **self.timing, **fields)
            if subject.device == "cuda" and not variant.tuned:
                row["memory_mb"] = self._memory(lambda: built.fn(*call)) - before
            if subject.unchecked and not self.tried:
                row |= {"error": None, "checked": subject.unchecked, "unchecked": True}
        except Exception as error:  # any back end may raise anything; the others still run
            row = failed_row(
                variant.label, backend, explain(error), precision=variant.precision, **place
            )
        trial.results.add(row)
        row = trial.results.row(row["label"], **{key: row.get(key) for key in COMPARABLE})
        self.tried.append(Candidate(row, built.write if built else None, inputs, tolerance))
        if built and row["median_ms"]:
            self.held[variant] = row, built
        waiting = [
            replace(v, tuned=False) for v in everyone[everyone.index(variant) + 1 :] if v.tuned
        ]
        self.held = {v: self.held[v] for v in self.held if v in (*self._finalists(), *waiting)}

    def finish(self) -> None:
        calls = {}
        for variant in self._finalists():
            row, built = self.held[variant]
            calls[row["label"]] = (built.fn, *self.subject.inputs_for(variant.precision).call)
        if len(calls) > 1:
            self.trial.race(calls, **self.timing)
        self.held.clear()

    def _build(self, variant: Variant) -> Built:
        if not variant.tuned:
            return back_ends.build(self.subject, variant)
        subject, plain = self.subject.as_module(), self.held.get(replace(variant, tuned=False))
        search = tuned.Search(subject, self.trial, variant, self.search_seconds, self.exact)
        return search.run(plain[1] if plain else None)

    def _finalists(self) -> list[Variant]:
        """Return the three fastest that passed, and the fastest of each group of contenders."""
        right = [variant for variant, (row, _) in self.held.items() if passed(row)]
        right.sort(key=lambda variant: self.held[variant][0]["median_ms"])
        finalists = right[:3]
        for names in CONTENDERS:
            finalists += [variant for variant in right if variant.backend in names][:1]
        return list(dict.fromkeys(finalists))

    def _memory(self, call: Callable[[], Any] = lambda: None) -> float:
        """Return the GPU memory held after `call`, which includes the peak that it needed."""
        if self.subject.device != "cuda":
            return 0.0
        release_unused()
        with torch.no_grad():
            call()
        return gpu_memory_mb()
