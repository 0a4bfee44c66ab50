"""A notebook as a page of Markdown, with its stored outputs. Nothing is run."""

import base64
import html
import json
import re
from pathlib import Path
from typing import NotRequired, TypedDict

import downloads
from alt_text import FigureDescriber

NOTICE = (
    '<p class="stored" markdown>The outputs on this page are stored ones. To run the cells or '
    "have an exercise checked, [install the course](../README.md).</p>"
)
JUPYTER_ONLY = "jupyter-only"  # the tag of a cell that speaks of JupyterLab's menus
IMAGE_SUFFIXES = {"image/png": "png", "image/jpeg": "jpg"}

COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")
HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)
FENCED_CODE = re.compile(r"```.*?```", re.DOTALL)
# Two outputs that speak to someone who has the notebook open in JupyterLab.
RUN_THIS_CELL = re.compile(r"^Run this cell to see .*\n?", re.MULTILINE)
WIDGET_STAND_IN = re.compile(r"\[(?P<label>.+): run the cells .*\]")

Lines = str | list[str]  # a notebook's file may hold a text in either form


class Output(TypedDict, total=False):
    output_type: str
    text: Lines
    data: dict[str, Lines]
    ename: str
    evalue: str


class Cell(TypedDict):
    cell_type: str
    source: Lines
    metadata: NotRequired[dict[str, list[str]]]
    outputs: NotRequired[list[Output]]


def title_of(notebook: Path) -> str:
    """Return a notebook's first heading as plain text, or else its file's name."""
    headings = _headings("".join(_cells(notebook)[0]["source"]))
    return headings[0] if headings else notebook.stem


class NotebookPage:
    """A notebook's page.

    Args:
        path: The notebook.

    Attributes:
        markdown: The page.
        figures: The image files that it shows, by their paths from the page.
    """

    def __init__(self, path: Path) -> None:
        self.figures: dict[str, bytes] = {}
        self._path = path
        self._title = title_of(path)
        self._section = self._title
        self._describer = FigureDescriber()

        opening, *rest = map(self._cell, _cells(path))
        is_lesson = path.stem != "index"
        if is_lesson:
            rest = [downloads.notebook_buttons(path), NOTICE, *rest]
        self.markdown = "\n\n".join([opening, *rest])

    def _cell(self, cell: Cell) -> str:
        source = "".join(cell["source"])
        if JUPYTER_ONLY in cell.get("metadata", {}).get("tags", []):
            return ""
        if cell["cell_type"] == "code":
            drawn = self._describer.read(source)
            outputs = [self._output(output, drawn) for output in cell["outputs"]]
            return "\n\n".join([_code_block(source), *outputs])
        headings = _headings(source)
        if headings:
            self._section = headings[-1]
        # A search must not give a solution away.
        return source.replace("<details>", "<details markdown data-search-exclude>")

    def _output(self, output: Output, drawn: str) -> str:
        """Return the richest form of an output that needs no kernel. `drawn` describes an image."""
        if output["output_type"] == "stream":
            return _plain("".join(output["text"]))
        if output["output_type"] == "error":
            return _plain(f"{output['ename']}: {output['evalue']}")

        forms = {kind: "".join(lines) for kind, lines in output["data"].items()}
        text = forms.get("text/plain", "")
        widget = WIDGET_STAND_IN.fullmatch(text)
        if widget:
            return _plain(f"[{widget['label']}: this is interactive when you run the notebook]")
        for kind, suffix in IMAGE_SUFFIXES.items():
            if kind in forms:
                return self._figure(base64.b64decode(forms[kind]), suffix, drawn)
        if "text/html" in forms:
            # The theme styles a table, and lets it scroll, only if it has no class.
            content = re.sub(r"<table [^>]*>", "<table>", forms["text/html"])
            return f'<div class="output">{content}</div>'
        if "text/markdown" in forms:
            return f'<div class="output" markdown>\n\n{forms["text/markdown"]}\n\n</div>'
        return _plain(RUN_THIS_CELL.sub("", text))

    def _figure(self, image: bytes, suffix: str, drawn: str) -> str:
        number = len(self.figures) + 1
        name = f"figures/{self._path.stem}-{number}.{suffix}"
        self.figures[name] = image

        description = f"Figure {number} of “{self._title}”, in the section “{self._section}”"
        if drawn:
            description += f": {drawn}"
        return f'<div class="output"><img alt="{html.escape(description)}" src="{name}"></div>'


def _cells(notebook: Path) -> list[Cell]:
    return json.loads(notebook.read_bytes())["cells"]


def _headings(markdown: str) -> list[str]:
    found = HEADING.findall(FENCED_CODE.sub("", markdown))  # a comment in code is no heading
    return [re.sub(r"[`*]", "", heading) for heading in found]


def _code_block(code: str) -> str:
    fence = "`" * 6  # longer than any in the code
    return f"{fence}python\n{code}\n{fence}"


def _plain(text: str) -> str:
    content = html.escape(COLOR_CODE.sub("", text).rstrip())
    return f'<pre class="output">{content}</pre>'
