"""The results table: every timing beside its check and its proof."""

import csv
import datetime
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from trtkit import machine as this_machine
from trtkit.errors import BadInput
from trtkit.measure.rows import COMPARABLE, Row, group_of, passed
from trtkit.paths import StrPath, atomic_write, existing_file

SCHEMA = 1
REQUIRED = ("label", "model", "backend", "precision", "batch", "median_ms")
MAX_BYTES = 100_000_000


@dataclass(repr=False)
class Results:
    """A table of rows that were measured on one machine. Each row is a dict.

    A `Trial` or `benchmark` adds the rows. `notes` holds any other JSON that belongs with them.

    Example:

        results = benchmark(model, x)
        print(results.row("PyTorch eager FP32")["median_ms"])
        results.save("results.json")
    """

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
        """Put `fn(*inputs)` through a `Trial` whose reference is the output `expected`.

        A wrong output is kept as a row and, if `strict`, raised. Where `fn` is a pipeline around a
        model, `via=(model, *its_inputs)` says whose proof to take. `fields` go into the row, but
        for `score` and `mismatch`, which are the trial's.
        """
        from trtkit.measure.trial import Trial  # here, since it loads PyTorch

        settings = {"mismatch": fields.pop("mismatch", 0.0)}
        if callable(fields.get("score")):
            settings["score"] = fields.pop("score")
        trial = Trial(self, None, *inputs, expected=expected, tolerance=tolerance, **settings)
        timing: Any = {"seconds": seconds, "repetitions": repetitions}
        trial.run(label, fn, *inputs, via=via, strict=strict, **timing, **fields)

    def add(self, row: Row) -> None:
        """Add a row. One with the same label, model, batch, scope and device is replaced."""
        self.require_live()
        row = cast(Row, {"model": self.model} | {key: _plain(value) for key, value in row.items()})
        _check_row(row)
        for place, old in enumerate(self.rows):
            if old["label"] == row["label"] and group_of(old) == group_of(row):
                self.rows[place] = row
                break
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
        whole = {"schema": SCHEMA, **self._unknown, **content, "notes": self.notes}
        try:
            text = json.dumps(whole, indent=1, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{path} was not written: {error}.") from None
        atomic_write(path, f"{text}\n".encode())

    def save_csv(self, path: StrPath) -> None:
        """Write the rows for a spreadsheet."""
        columns = list(dict.fromkeys([*REQUIRED, *(key for row in self.rows for key in row)]))
        writer = csv.writer(text := io.StringIO())
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row.get(column)) for column in columns] for row in self.rows)
        atomic_write(path, text.getvalue().encode())

    @classmethod
    def load(cls, path: StrPath) -> "Results":
        """Read a results file. What it holds counts as recorded, and takes no new rows."""
        path = existing_file(path, "results file")
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path} is over {MAX_BYTES // 10**6} MB, the limit for a results file.")
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict) or "schema" not in content:
                raise BadInput("it has no schema number")
            if (schema := content.pop("schema")) != SCHEMA:
                raise BadInput(f"its schema is {schema!r}, not {SCHEMA}; upgrade nbhelpers")
            for key, kind in (("machine", dict), ("rows", list)):
                if not isinstance(content.get(key), kind):
                    raise BadInput(f"it has no {key}")
            for row in content["rows"]:
                _check_row(row)
                if str(row.get("checked")).startswith("UNCHECKED"):  # an older row had no field
                    row["unchecked"] = True
        except ValueError as error:
            raise BadInput(f"{path} cannot be read as a results file: {error}.") from None
        return cls(
            rows=content.pop("rows"),
            machine=content.pop("machine"),
            date=content.pop("date", None),
            notes=content.pop("notes", {}),
            recorded=True,
            _unknown=content,
        )

    def require_live(self) -> None:
        """Raise an error if these rows were read from a file, and so take no new ones."""
        if self.recorded:
            raise BadInput("Recorded results take no new rows. Start a new table with Results().")

    def __repr__(self) -> str:
        return "\n".join(map(summary, self.rows)) or "Results with no rows"


def _check_row(row: Any) -> None:
    missing = [key for key in REQUIRED if not isinstance(row, dict) or key not in row]
    if missing:
        raise BadInput(f"a row lacks {', '.join(missing)}")
    if not isinstance(row["median_ms"], int | float | None):
        raise BadInput(f"a row's median_ms is {row['median_ms']!r}, not a number")


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _plain(value: Any) -> Any:
    """Turn a NumPy or PyTorch scalar into a Python one, which JSON can hold."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def summary(row: Row) -> str:
    start = f"{row['label']}, batch {row['batch']}: "
    if not passed(row):
        return f"{start}{row.get('status', 'failed').upper()}. {row.get('reason')}"
    error = "" if row.get("error") is None else f", error {row['error']:.1e}"
    return f"{start}{row['median_ms']:,.3f} ms{error} [{row.get('ran', row['backend'])}]"
