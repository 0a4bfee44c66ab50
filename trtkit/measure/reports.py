"""A short report to hand to somebody else: the table, the machine, and what was not checked."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtkit.measure.results import Results
from trtkit.measure.tables import caveat, table
from trtkit.paths import StrPath, atomic_write

COLUMNS = ("median_ms", "p99_ms", "speedup", "saved_ms", "memory_mb", "error", "worst", "ran")


def report(results: Results, path: StrPath, notes: Sequence[str] = (), **where: Any) -> None:
    """Write the rows that match `where`, then `notes`: as Markdown, or HTML if `path` is .html."""
    rows, facts = results.select(**where), results.machine
    shown = table(results, COLUMNS, **where)
    versions = ", ".join(f"{name} {v}" for name, v in facts.get("versions", {}).items())
    missing = ["other inputs, other machines, and speed under load"]
    if not any(row.get("gate") for row in rows):
        missing.append("accuracy on a task")
    paragraphs = [
        f"{shown.caption} {caveat(results)}".strip(),
        f"Not checked: {'; '.join(missing)}.",
        f"GPU: {facts.get('gpu') or 'none'}. CPU: {facts.get('cpu')}. {facts.get('system')}, "
        f"Python {facts.get('python')}, {versions}.",
        *notes,
    ]
    title = ", ".join(dict.fromkeys(row["model"] for row in rows))
    if Path(path).suffix.lower() in (".html", ".htm"):
        start = '<!doctype html><meta charset="utf-8"><style>body{font-family:sans-serif}'
        parts = [f"{start}td,th{{padding:2px 8px;text-align:left}}</style>"]
        parts += [f"<h1>{html.escape(title)}</h1>", shown.frame.to_html(index=False, border=0)]
        parts += [f"<p>{html.escape(text)}</p>" for text in paragraphs]
    else:
        head = [_as_text(name) for name in shown.frame.columns]
        body = [[_as_text(cell) for cell in line] for line in shown.frame.to_numpy()]
        lines = [f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *body)]
        parts = [f"# {_as_text(title)}", "\n".join(lines), *map(_as_text, paragraphs)]
    atomic_write(path, ("\n\n".join(parts) + "\n").encode())


def _as_text(value: Any) -> str:
    """Escape whatever Markdown would act on. An underscore inside a word is left alone."""
    return re.sub(r"([\\`*\[\]<>|$~&#]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))
