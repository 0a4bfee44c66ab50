"""A notebook as a page of Markdown, with its stored outputs. Nothing is run."""

import html
import json
import re
from pathlib import Path
from typing import Any

NOTICE = (
    '<p class="stored" markdown>The outputs on this page are stored ones. To run the cells, use '
    "the buttons or have an exercise checked, [install the course](../README.md).</p>"
)
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def code_block(code: str) -> str:
    fence = "`" * 6  # longer than any in the code
    return f"{fence}python\n{code}\n{fence}"


def plain(text: str) -> str:
    return f'<pre class="output">{html.escape(COLOUR_CODE.sub("", text).rstrip())}</pre>'


def shown(output: dict[str, Any]) -> str:
    """Return the richest form of an output that needs no kernel."""
    if output["output_type"] == "stream":
        return plain("".join(output["text"]))
    if output["output_type"] == "error":
        return plain(f"{output['ename']}: {output['evalue']}")
    forms = {kind: "".join(value) for kind, value in output["data"].items()}
    for kind in ("image/png", "image/jpeg"):
        if kind in forms:
            source = f"data:{kind};base64,{''.join(forms[kind].split())}"
            return f'<div class="output"><img alt="Output of the cell" src="{source}"></div>'
    if "text/html" in forms:
        # The theme styles a table, and lets it scroll, only if it has no class.
        table = re.sub(r"<table [^>]*>", "<table>", forms["text/html"])
        return f'<div class="output">{table}</div>'
    if "text/markdown" in forms:
        return f'<div class="output" markdown>\n\n{forms["text/markdown"]}\n\n</div>'
    return plain(forms["text/plain"])


def markdown(notebook: Path) -> str:
    parts = []
    for cell in json.loads(notebook.read_bytes())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code":
            parts += [code_block(source), *map(shown, cell["outputs"])]
        else:  # a search must not give a solution away
            parts.append(source.replace("<details>", "<details markdown data-search-exclude>"))
    return "\n\n".join([parts[0], NOTICE, *parts[1:]])
