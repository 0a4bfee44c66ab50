"""A short report to hand to somebody else: the table, the machine, and what was not checked."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trtkit.measure.results import Results
from trtkit.measure.rows import Row
from trtkit.measure.tables import caveat, table
from trtkit.paths import StrPath, atomic_write

COLUMNS = ("median_ms", "p99_ms", "speedup", "saved_ms", "memory_mb", "error", "worst", "ran")
HTML_HEAD = (
    '<!doctype html><meta charset="utf-8">'
    "<style>body{font-family:sans-serif}td,th{padding:2px 8px;text-align:left}</style>"
)
# Whatever Markdown would act on. An underscore inside a word is left alone.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|$~&#]|\b_|_\b")


def report(results: Results, path: StrPath, notes: Sequence[str] = (), **where: Any) -> None:
    """Write a report of some results. Names and notes are written as text, never as markup.

    Args:
        results: The results.
        path: The file to write or replace. It is HTML if it ends in .html, and else Markdown.
        notes: Paragraphs to add at the end.
        **where: Chooses rows, as for `Results.select`.

    Example:
        ```python
        report(results, "report.md", notes=["Measured on the staging host."], batch=32)
        ```
    """
    shown = table(results, COLUMNS, **where)
    rows = results.select(**where)
    title = ", ".join(dict.fromkeys(row["model"] for row in rows))
    paragraphs = [
        f"{shown.caption} {caveat(results)}".strip(),
        _not_checked(rows),
        _machine(results),
        *notes,
    ]
    is_html = Path(path).suffix.lower() in (".html", ".htm")
    write = _as_html if is_html else _as_markdown
    blocks = write(title, shown.frame, paragraphs)
    atomic_write(path, ("\n\n".join(blocks) + "\n").encode())


def _not_checked(rows: Sequence[Row]) -> str:
    missing = ["other inputs, other machines, and speed under load"]
    if not any(row.get("gate") for row in rows):
        missing.append("accuracy on a task")
    return f"Not checked: {'; '.join(missing)}."


def _machine(results: Results) -> str:
    machine = results.machine
    versions = [f"{name} {version}" for name, version in machine.get("versions", {}).items()]
    return (
        f"GPU: {machine.get('gpu') or 'none'}. CPU: {machine.get('cpu')}. "
        f"{machine.get('system')}, Python {machine.get('python')}, {', '.join(versions)}."
    )


def _as_html(title: str, frame: pd.DataFrame, paragraphs: Sequence[str]) -> list[str]:
    return [
        HTML_HEAD,
        f"<h1>{html.escape(title)}</h1>",
        frame.to_html(index=False, border=0, escape=True),
        *(f"<p>{html.escape(text)}</p>" for text in paragraphs),
    ]


def _as_markdown(title: str, frame: pd.DataFrame, paragraphs: Sequence[str]) -> list[str]:
    escaped = frame.map(_escape_markdown).rename(columns=_escape_markdown)
    return [
        f"# {_escape_markdown(title)}",
        # The cells are formatted already: read as a number, "1.50" would lose a digit.
        escaped.to_markdown(index=False, disable_numparse=True),
        *(_escape_markdown(text) for text in paragraphs),
    ]


def _escape_markdown(value: object) -> str:
    one_line = " ".join(str(value).split())
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line)
