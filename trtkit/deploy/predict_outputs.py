"""Writing the output of `nbhelpers predict`, a chunk at a time."""

import csv
import io
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from trtkit.deploy.tasks.pipeline import Item, Predictions
from trtkit.paths import atomic_file

COLUMNS = ("input", "label", "score", "error")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Writer(Protocol):
    """Appends to a binary file."""

    def write(self, items: Sequence[Item], predictions: Predictions) -> None: ...


class NpyWriter:
    """Writes float32 vectors as one array. NumPy's header has room for its length to grow."""

    def __init__(self, file: IO[bytes], width: int) -> None:
        self._file = file
        self._width = width
        self._rows = 0
        self._write_header()

    def write(self, items: Sequence[Item], predictions: Predictions) -> None:
        self._file.write(np.ascontiguousarray(predictions, dtype="<f4").data)
        self._rows += len(predictions)
        self._write_header()

    def _write_header(self) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows, self._width)}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.seek(0, io.SEEK_END)


class JsonLinesWriter:
    """Writes an object on each line. A pair's `input` is a list of its two texts."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, items: Sequence[Item], predictions: Predictions) -> None:
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in _rows(items, predictions))
        self._file.write(_encoded("".join(lines)))


class CsvWriter:
    """Writes a row for each input. A pair's `input` is a JSON list of its two texts."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._file.write(",".join(COLUMNS).encode() + b"\r\n")

    def write(self, items: Sequence[Item], predictions: Predictions) -> None:
        text = io.StringIO()
        writer = csv.writer(text)
        for row in _rows(items, predictions):
            writer.writerow(_cell(row[column]) for column in COLUMNS)
        self._file.write(_encoded(text.getvalue()))


@contextmanager
def all_or_nothing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once the block has ended well.

    Until then it has no name, so a run that is killed leaves nothing behind.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=target.parent) as unnamed:
        yield unnamed
        unnamed.seek(0)
        with atomic_file(target) as file:
            shutil.copyfileobj(unnamed, file)


def _rows(items: Sequence[Item], predictions: Predictions) -> Iterator[dict[str, object]]:
    for item, answer in zip(items, predictions, strict=True):
        yield {
            "input": item if isinstance(item, str | tuple) else str(item),
            "label": answer["label"],
            "score": answer["score"],
            "error": answer.get("error"),
        }


def _cell(value: object) -> object:
    """Keep a spreadsheet from running a text as a formula."""
    if isinstance(value, tuple):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.startswith(FORMULA_STARTS):
        return f"'{value}"
    return value


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")  # a file's name need not be valid Unicode
