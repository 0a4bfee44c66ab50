"""Reading the inputs of `nbhelpers predict`, a row at a time."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from trtkit.deploy.tasks.text import MAX_CHARACTERS
from trtkit.errors import BadInput
from trtkit.paths import existing_file

Text = str | tuple[str, str]
MAX_LINE = 12 * MAX_CHARACTERS  # JSON may spend twelve characters on one


def read_texts(paths: Sequence[Path]) -> Iterator[Text]:
    """Yield the texts, or pairs, of some files in order.

    Args:
        paths: UTF-8 files: .txt with a text on each line, or .csv or .jsonl with `text` and
            perhaps `text_pair`.

    Raises:
        BadInput: If a file is of another kind, or a row cannot be read.
    """
    readers = {".txt": _read_lines, ".csv": _read_csv, ".jsonl": _read_json_lines}
    for path in paths:
        if existing_file(path, "input").suffix.lower() not in readers:
            raise BadInput(f"{path} is not a .txt, .csv or .jsonl file, and this model reads text.")
    for path in paths:
        yield from readers[path.suffix.lower()](path)


def list_images(paths: Sequence[Path]) -> list[Path]:
    """Return the files among `paths`, and the images at any depth in its folders.

    Raises:
        BadInput: If a path does not exist, or a folder holds no images.
    """
    from trtkit.models.images import images_in

    files = []
    for path in paths:
        found = images_in(path) if path.is_dir() else [existing_file(path, "input")]
        if not found:
            raise BadInput(f"{path} holds no images.")
        files += found
    return files


def _read_lines(path: Path) -> Iterator[Text]:
    """A blank line is an empty text, so that row N of the output is line N."""
    with _open_text(path, newline=None) as file:
        for line in _lines(file, path):
            yield line.removesuffix("\n")


def _read_json_lines(path: Path) -> Iterator[Text]:
    with _open_text(path, newline=None) as file:
        for number, line in enumerate(_lines(file, path), start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise BadInput(f"Line {number} of {path} is not JSON: {error}") from None
            yield _text_of(record, f"Line {number} of {path}")


def _read_csv(path: Path) -> Iterator[Text]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    with _open_text(path, newline="") as file:
        reader = csv.reader(_lines(file, path), strict=True)
        rows = filter(None, reader)  # a blank line is no row
        try:
            header = [name.strip() for name in next(rows, [])]
            if header.count("text") != 1 or header.count("text_pair") > 1:
                raise BadInput(
                    f"{path} needs commas between its columns, and one of them named text. Its "
                    f"first line has {str(header)[:200]}."
                )
            for row in rows:
                where = f"Line {reader.line_num} of {path}"
                if len(row) != len(header):
                    raise BadInput(
                        f"{where} has {len(row)} columns, and the header has {len(header)}. A text "
                        "with a comma must be in quotes."
                    )
                yield _text_of(dict(zip(header, row, strict=True)), where)
        except csv.Error as error:
            raise BadInput(f"Line {reader.line_num} of {path} is not CSV: {error}.") from None


def _text_of(record: object, where: str) -> Text:
    if not isinstance(record, Mapping) or not isinstance(record.get("text"), str):
        raise BadInput(f'{where} needs a string named "text".')
    pair = record.get("text_pair")
    if pair is None:
        return record["text"]
    if not isinstance(pair, str):
        raise BadInput(f'{where} has a "text_pair" that is not a string.')
    return record["text"], pair


@contextmanager
def _open_text(path: Path, newline: str | None) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield each line, and refuse a huge one before it is all in memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1):
        if len(line) == MAX_LINE:
            raise BadInput(f"Line {number} of {path} is past the limit of {MAX_LINE:,} characters.")
        if "\0" in line:
            raise BadInput(f"Line {number} of {path} has NUL bytes, as UTF-16 does. Use UTF-8.")
        yield line
