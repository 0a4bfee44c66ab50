"""Results on disk: the JSON format, and CSV for spreadsheets."""

import csv
import io
import json
from typing import Any

from nbhelpers.errors import BadInput
from nbhelpers.paths import StrPath, existing_file, write_whole

SCHEMA = 1
REQUIRED = ("label", "model", "backend", "precision", "batch", "median_ms")
MAX_BYTES = 100_000_000


def check_row(row: Any) -> None:
    missing = [key for key in REQUIRED if not isinstance(row, dict) or key not in row]
    if missing:
        raise BadInput(f"a row lacks {', '.join(missing)}")
    if not isinstance(row["median_ms"], int | float | None):
        raise BadInput(f"a row's median_ms is {row['median_ms']!r}, not a number")


def mark_if_unchecked(row: Any) -> None:
    """Give an older row the field `unchecked`, which it had only as the first word of a text."""
    if str(row.get("checked")).startswith("UNCHECKED"):
        row["unchecked"] = True


def write(path: StrPath, content: dict[str, Any]) -> None:
    try:
        text = json.dumps({"schema": SCHEMA, **content}, indent=1, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BadInput(f"{path} was not written: {error}.") from None
    write_whole(path, f"{text}\n".encode())


def read(path: StrPath) -> dict[str, Any]:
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
            check_row(row)
            mark_if_unchecked(row)
    except ValueError as error:
        raise BadInput(f"{path} cannot be read as a results file: {error}.") from None
    return content


def write_csv(path: StrPath, rows: list[Any]) -> None:
    columns = list(dict.fromkeys([*REQUIRED, *(key for row in rows for key in row)]))
    text = io.StringIO()
    lines: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text).writerows([_inert(value) for value in line] for line in lines)
    write_whole(path, text.getvalue().encode())


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
