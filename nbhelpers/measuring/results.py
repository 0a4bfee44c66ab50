"""The results table: every timing beside its check and its proof."""

import datetime
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from nbhelpers import machine as this_machine
from nbhelpers.errors import BadInput, WrongAnswer
from nbhelpers.measuring import results_file
from nbhelpers.measuring.agreement import Agreement, compare
from nbhelpers.measuring.proof import what_ran
from nbhelpers.measuring.tensors import main_precision, tensors_in
from nbhelpers.measuring.timing import Timing, measure
from nbhelpers.paths import StrPath

Row = dict[str, Any]

# Two rows may be divided only if they agree on all of these.
COMPARABLE = ("model", "batch", "scope", "device")
MAX_CHECKS, CHECK_SECONDS = 25, 0.3


@dataclass(repr=False)
class Results:
    """Rows measured on one machine. `notes` holds any other JSON that belongs with them."""

    rows: list[Row] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=this_machine.describe)
    date: str | None = field(default_factory=lambda: datetime.date.today().isoformat())
    notes: dict[str, Any] = field(default_factory=dict)
    model: str = "model"  # the name given to rows that bring none
    recorded: bool = False  # read from a file rather than measured by this process
    echo: bool = False  # print a line for each new row
    _unknown: dict[str, Any] = field(default_factory=dict)

    def run(
        self,
        label: str,
        fn: Callable[..., Any],
        *inputs: Any,
        expected: Any,
        tolerance: float | None = None,
        via: tuple[Any, ...] | None = None,
        strict: bool = True,
        seconds: float = 0.5,
        repetitions: int | None = None,
        **fields: Any,
    ) -> None:
        """Time `fn(*inputs)`, check its output on several calls, find what ran, and add the row.

        A wrong output is kept as a row and, if `strict`, raised. Where `fn` is a pipeline around a
        model, `via=(model, *its_inputs)` says whose proof to take. `fields` go into the row.
        """
        self._require_live()
        timing = measure(
            fn, *inputs, seconds=seconds, repetitions=repetitions, batch=fields.get("batch")
        )
        agreement, checks = _worst_call(fn, inputs, timing, expected, tolerance)
        proof = what_ran(*(via or (fn, *inputs)))
        given, returned = tensors_in(inputs), tensors_in(timing.output)
        device = proof.device or (returned[0].device.type if returned else "cpu")
        copies = any(tensor.device.type != device for tensor in given + returned)
        self.add(
            {
                "label": label,
                "backend": proof.backend,
                "precision": proof.precision or main_precision(returned) or main_precision(given),
                "batch": timing.batch,
                "scope": "with host copies" if copies else "on device",
                "device": device,
                "status": "ok" if agreement else "wrong",
                "reason": None if agreement else repr(agreement),
                "median_ms": timing.median_ms,
                "mean_ms": timing.mean_ms,
                "p99_ms": timing.p99_ms,
                "spread": timing.spread,
                "samples": len(timing.samples_ms),
                "first_call_ms": timing.first_call_ms,
                "per_second": timing.per_second,
                "peak_mb": timing.peak_mb,
                "clock": timing.clock,
                "error": agreement.error if math.isfinite(agreement.error) else None,
                "tolerance": agreement.tolerance,
                "checks": checks,
                "ran": repr(proof),
                "engines": proof.engines,
                "cuda_graph": proof.cuda_graph,
                **fields,
            }
        )
        if strict and not agreement:
            raise WrongAnswer(f"{label}: {agreement!r}")

    def add(self, row: Row) -> None:
        """Add a row. One with the same label, model, batch, scope and device is replaced."""
        self._require_live()
        row = {"model": self.model, **row}
        results_file.check_row(row)
        same = [i for i, old in enumerate(self.rows) if _key(old) == _key(row)]
        if same:
            self.rows[same[0]] = row
        else:
            self.rows.append(row)
        if self.echo:
            print(summary(row))

    def select(self, **where: Any) -> list[Row]:
        """Return the rows whose fields have these values; a list allows any of its values."""
        allowed = {k: v if isinstance(v, list) else [v] for k, v in where.items()}
        return [row for row in self.rows if all(row.get(k) in v for k, v in allowed.items())]

    def row(self, label: str, **where: Any) -> Row:
        """Return the one row with this label and these fields."""
        found = self.select(label=label, **where)
        if len(found) != 1:
            advice = "add batch=, model= or scope=" if found else "no such row has been measured"
            raise BadInput(f"{len(found)} rows match {label!r} {where or ''}: {advice}.")
        return found[0]

    def speedup(self, row: Row, over: Row) -> float:
        """Return how many times faster `row` is than `over`; refuse an unfair comparison."""
        for one in (row, over):
            if not any(one is own for own in self.rows):
                raise BadInput(f"{one['label']!r} is from other results, maybe another machine's.")
            if not passed(one):
                raise BadInput(f"{one['label']!r} did not pass its check, so it has no speed-up.")
        for key in COMPARABLE:
            if row.get(key) != over.get(key):
                raise BadInput(f"The rows differ in {key}: {row.get(key)} and {over.get(key)}.")
        return float(over["median_ms"] / row["median_ms"])

    def save(self, path: StrPath) -> None:
        """Write JSON that `load` reads back whole."""
        content = {"date": self.date, "machine": self.machine, "rows": self.rows}
        results_file.write(path, {**self._unknown, **content, "notes": self.notes})

    def save_csv(self, path: StrPath) -> None:
        """Write the rows for a spreadsheet."""
        results_file.write_csv(path, self.rows)

    @classmethod
    def load(cls, path: StrPath) -> "Results":
        """Read a results file. What it holds counts as recorded, and takes no new rows."""
        content = results_file.read(path)
        return cls(
            rows=content.pop("rows"),
            machine=content.pop("machine"),
            date=content.pop("date", None),
            notes=content.pop("notes", {}),
            recorded=True,
            _unknown=content,
        )

    def _require_live(self) -> None:
        if self.recorded:
            raise BadInput("Recorded results take no new rows. Start a new table with Results().")

    def __repr__(self) -> str:
        return "\n".join(map(summary, self.rows)) or "Results with no rows"


def _worst_call(
    fn: Callable[..., Any],
    inputs: tuple[Any, ...],
    timing: Timing,
    expected: Any,
    tolerance: float | None,
) -> tuple[Agreement, int]:
    """Check the last timed call, then more while time allows: a race spoils only some calls."""
    found = [compare(timing.output, expected, tolerance)]
    last_start = time.perf_counter() + CHECK_SECONDS - timing.median_ms / 1000
    with torch.no_grad():
        while found[-1] and len(found) < MAX_CHECKS and time.perf_counter() < last_start:
            found.append(compare(fn(*inputs), expected, tolerance))
    return max(found, key=lambda agreement: agreement.error), len(found)


def passed(row: Row) -> bool:
    return row.get("status", "ok") == "ok" and bool(row.get("median_ms"))


def failed_row(label: str, backend: str, reason: str, **fields: Any) -> Row:
    """Return the row of a variant that did not build or run."""
    outcome = {"status": "failed", "reason": reason, "median_ms": None}
    return {"label": label, "backend": backend, "precision": None, **fields, **outcome}


def group_of(row: Row) -> tuple[Any, ...]:
    """Return what a row shares with every row that it may be compared with."""
    return tuple(row.get(key) for key in COMPARABLE)


def summary(row: Row) -> str:
    start = f"{row['label']}, batch {row['batch']}: "
    if not passed(row):
        return f"{start}{row.get('status', 'failed').upper()}. {row.get('reason')}"
    error = "" if row.get("error") is None else f", error {row['error']:.1e}"
    return f"{start}{row['median_ms']:,.3f} ms{error} [{row.get('ran', row['backend'])}]"


def _key(row: Row) -> tuple[Any, ...]:
    return (row["label"], *group_of(row))
