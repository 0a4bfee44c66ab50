"""The results table: every timing beside its check and the backend that ran."""

import csv
import datetime
import io
import json
from dataclasses import dataclass, field
from typing import Any, Self, cast

from trtkit.errors import BadInput
from trtkit.machine import describe
from trtkit.measure.rows import COMPARABLE, Row, group_of, passed
from trtkit.paths import StrPath, atomic_write, existing_file

SCHEMA = 1
REQUIRED = ("label", "model", "backend", "precision", "batch", "median_ms")
MAX_BYTES = 100_000_000
FORMULA_STARTS = ("=", "+", "-", "@")

Json = dict[str, Any]


def _today() -> str:
    return datetime.date.today().isoformat()


@dataclass(repr=False)
class Results:
    """A table of rows that were measured on one machine. A `Trial` or `benchmark` adds them.

    Attributes:
        rows: One dict for each variant.
        machine: The GPU, the CPU and the libraries' versions.
        date: The day of the measurements.
        notes: Any other JSON that belongs with the rows.
        model: The name given to rows that bring none.
        recorded: Whether the rows were read from a file, and not measured by this process.
        echo: Whether to print a line for each new row.

    Example:
        ```python
        results = benchmark(model, x)
        print(results.row("PyTorch eager FP32")["median_ms"])
        results.save("results.json")
        ```
    """

    rows: list[Row] = field(default_factory=list)
    machine: Json = field(default_factory=describe)
    date: str | None = field(default_factory=_today)
    notes: Json = field(default_factory=dict)
    model: str = "model"
    recorded: bool = False
    echo: bool = False
    _unknown: Json = field(default_factory=dict)  # a file's other keys, which a save keeps

    def add(self, row: Row) -> None:
        """Add a row. One with the same label, model, batch, scope and device is replaced.

        Args:
            row: A row from `Trial.row` or `failed_row`.

        Raises:
            BadInput: If it lacks a required field, or these results are recorded ones.
        """
        self.require_live()
        fields = {key: _plain(value) for key, value in row.items()}
        row = cast(Row, {"model": self.model} | fields)
        _validate_row(row)
        for place, old in enumerate(self.rows):
            if old["label"] == row["label"] and group_of(old) == group_of(row):
                self.rows[place] = row
                break
        else:
            self.rows.append(row)
        if self.echo:
            print(_summary(row))

    def select(self, **where: object) -> list[Row]:
        """Find rows by their fields.

        Args:
            **where: The value that each field must have. A list allows any of its values.

        Returns:
            The matching rows, in order.
        """
        found = list(self.rows)
        for key, wanted in where.items():
            allowed = wanted if isinstance(wanted, list) else [wanted]
            found = [row for row in found if row.get(key) in allowed]
        return found

    def row(self, label: str, **where: object) -> Row:
        """Find one row.

        Args:
            label: Its label.
            **where: Other fields, as for `select`, if several rows have that label.

        Returns:
            The row itself, not a copy.

        Raises:
            BadInput: If no row matches, or more than one.
        """
        found = self.select(label=label, **where)
        if len(found) != 1:
            advice = "add batch=, model= or scope=" if found else "no such row has been measured"
            raise BadInput(f"{len(found)} rows match {label!r} {where or ''}: {advice}.")
        return found[0]

    def speedup(self, row: Row, over: Row) -> float:
        """Divide two rows' times, if that is a fair comparison.

        Args:
            row: The variant.
            over: Its baseline.

        Returns:
            How many times faster `row` is.

        Raises:
            BadInput: If a row is from other results or did not pass, or if they differ in model,
                batch, scope or device.
        """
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
        """Write JSON that `load` reads back whole.

        Args:
            path: The file to write or replace.

        Raises:
            BadInput: If a row or a note holds something that JSON cannot, such as NaN.
        """
        content = {
            "schema": SCHEMA,
            **self._unknown,
            "date": self.date,
            "machine": self.machine,
            "rows": self.rows,
            "notes": self.notes,
        }
        try:
            text = json.dumps(content, indent=1, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{path} was not written: {error}.") from None
        atomic_write(path, f"{text}\n".encode())

    def save_csv(self, path: StrPath) -> None:
        """Write the rows for a spreadsheet. Text that looks like a formula stays text.

        Args:
            path: The file to write or replace.
        """
        columns = dict.fromkeys(REQUIRED)
        for row in self.rows:
            columns |= dict.fromkeys(row)
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(_as_text(column) for column in columns)
        for row in self.rows:
            writer.writerow(_as_text(row.get(column)) for column in columns)
        atomic_write(path, text.getvalue().encode())

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a results file of up to 100 MB.

        Args:
            path: A file from `save`, of this release or an earlier one.

        Returns:
            Its results. They count as recorded, and take no new rows.

        Raises:
            BadInput: If the file is missing, too large, or not a results file.
        """
        path = existing_file(path, "results file")
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path} is over {MAX_BYTES // 10**6} MB, the limit for a results file.")
        try:
            content = _validated(json.loads(path.read_bytes()))
        except ValueError as error:
            raise BadInput(f"{path} cannot be read as a results file: {error}.") from None
        del content["schema"]
        for row in content["rows"]:
            if str(row.get("checked")).startswith("UNCHECKED"):  # an older row had no such field
                row["unchecked"] = True
        return cls(
            rows=content.pop("rows"),
            machine=content.pop("machine"),
            date=content.pop("date", None),
            notes=content.pop("notes", {}),
            recorded=True,
            _unknown=content,
        )

    def require_live(self) -> None:
        """Insist that these results can take new rows.

        Raises:
            BadInput: If they were read from a file.
        """
        if self.recorded:
            raise BadInput("Recorded results take no new rows. Start a new table with Results().")

    def __repr__(self) -> str:
        return "\n".join(_summary(row) for row in self.rows) or "Results with no rows"


def _validated(content: object) -> Json:
    """Return what a file holds, if it has the form of results."""
    if not isinstance(content, dict) or "schema" not in content:
        raise BadInput("it has no schema number")
    if content["schema"] != SCHEMA:
        raise BadInput(f"its schema is {content['schema']!r}, not {SCHEMA}; upgrade nbhelpers")
    if not isinstance(content.get("machine"), dict):
        raise BadInput("it has no machine")
    if not isinstance(content.get("rows"), list):
        raise BadInput("it has no rows")
    for row in content["rows"]:
        _validate_row(row)
    return content


def _validate_row(row: object) -> None:
    fields = row if isinstance(row, dict) else {}
    missing = [key for key in REQUIRED if key not in fields]
    if missing:
        raise BadInput(f"a row lacks {', '.join(missing)}")
    if not isinstance(fields["median_ms"], int | float | None):
        raise BadInput(f"a row's median_ms is {fields['median_ms']!r}, not a number")


def _as_text(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS):
        return f"'{value}"
    return value


def _plain(value: object) -> object:
    """Turn a NumPy or PyTorch scalar into a Python one, which JSON can hold."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return value.item()
    return value


def _summary(row: Row) -> str:
    start = f"{row['label']}, batch {row['batch']}: "
    if not passed(row):
        return f"{start}{row.get('status', 'failed').upper()}. {row.get('reason')}"
    error = "" if row.get("error") is None else f", error {row['error']:.1e}"
    return f"{start}{row['median_ms']:,.3f} ms{error} [{row.get('ran', row['backend'])}]"
