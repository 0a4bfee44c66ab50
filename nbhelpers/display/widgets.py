"""Widgets that leave a readable line for those who read a notebook without running it."""

import html
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets
from IPython.display import display

from nbhelpers.display.tables import AS_TEXT
from nbhelpers.errors import NbhelpersError

MAX_UPLOAD_MB = 10  # Jupyter's server drops larger widget messages
STYLED = f"{AS_TEXT} jp-RenderedHTMLCommon"  # the second gives a table the look of a cell's output


def upload(label: str, accept: str, answer: Callable[[Path], Any]) -> None:
    """Show a button that takes a file from the reader, and shows `answer(path)`."""
    button = ipywidgets.FileUpload(description=label, accept=accept, layout={"width": "auto"})
    output = ipywidgets.HTML(f"<small>Up to {MAX_UPLOAD_MB} MB.</small>")

    def uploaded(change: Any) -> None:
        for file in change.new:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, Path(file.name).name)
                path.write_bytes(file.content)
                _fill(output, answer, path, path.name, hide=str(path.parent / "_")[:-1])

    button.observe(uploaded, names="value")
    _show([button], output, f"[{label}: a button appears here when the notebook runs]")


def picker(label: str, choices: Sequence[str], answer: Callable[[str], Any]) -> None:
    """Show a box that completes one of `choices`, and a button that shows `answer(choice)`."""
    box = ipywidgets.Combobox(value=choices[0], options=list(choices))
    button = ipywidgets.Button(description=label, layout={"width": "auto"})
    output = ipywidgets.HTML()
    button.on_click(lambda _: _fill(output, answer, box.value, box.value))
    _show([box, button], output, f"[{label}: a model picker appears here when the notebook runs]")


def _fill(output: Any, answer: Callable[..., Any], given: Any, name: str, hide: str = "") -> None:
    output.value = "Working..."
    try:
        result = answer(given)
    except Exception as error:  # raised from a callback, it would go to a log that nobody reads
        result = str(error) if isinstance(error, NbhelpersError) else repr(error)
        result = result.replace(hide, "")
    rich = getattr(result, "_repr_html_", None)
    body = rich() if rich else f"<p>{html.escape(str(result))}</p>"
    output.value = f'<div class="{STYLED}"><b>{html.escape(name)}</b>{body}</div>'


def _show(controls: list[Any], output: Any, static: str) -> None:
    widget = ipywidgets.VBox([ipywidgets.HBox(controls), output])
    display({**widget._repr_mimebundle_(), "text/plain": static}, raw=True)
