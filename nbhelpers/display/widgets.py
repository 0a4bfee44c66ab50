"""Widgets that leave a readable line for those who read a notebook without running it."""

import base64
import html
import io
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display
from PIL import Image

from nbhelpers.display.tables import AS_TEXT
from nbhelpers.errors import NbhelpersError

MAX_UPLOAD_MB = 40
STYLED = f"{AS_TEXT} jp-RenderedHTMLCommon"  # the second gives a table the look of a cell's output


class _FileButton(anywidget.AnyWidget):
    """Sends a file in parts: Jupyter's server drops a message over 10 MB, and the connection."""

    settings = traitlets.Dict().tag(sync=True)
    _esm = """
    const PART = 4e6;
    function render({ model, el }) {
      const { label, accept, limit } = model.get("settings");
      const make = (tag, set) => el.appendChild(Object.assign(document.createElement(tag), set));
      const input = make("input", { type: "file", accept, hidden: true });
      const className = "jupyter-button";
      make("button", { textContent: label, className, onclick: () => input.click() });
      input.onchange = async () => {
        const [file] = input.files, { name, size } = file;
        for (let start = 0; start === 0 || (start < size && size <= limit); start += PART) {
          const part = await file.slice(start, size > limit ? 0 : start + PART).arrayBuffer();
          model.send({ name, size, start }, undefined, [part]);
        }
        input.value = "";
      };
    }
    export default { render };
    """


def upload(label: str, accept: str, answer: Callable[[Path], Any]) -> None:
    """Show a button that takes a file from the reader, and shows `answer(path)`.

    The answer may be a text, a table, a picture, a figure, or a tuple of them.
    """
    limit, content = MAX_UPLOAD_MB * 10**6, bytearray()
    accept = accept.replace("image/*", "image/*,.heic,.heif")
    button = _FileButton(settings={"label": label, "accept": accept, "limit": limit})
    output = ipywidgets.HTML(f"<small>Up to {MAX_UPLOAD_MB} MB.</small>")

    def received(_: Any, file: dict[str, Any], parts: list[bytes]) -> None:
        content[file["start"] :], name = b"".join(parts), Path(file["name"]).name
        if file["size"] > limit:
            problem = f"It has {file['size'] / 1e6:.1f} MB, and the limit is {MAX_UPLOAD_MB} MB."
            _fill(output, str, problem, name)
        elif len(content) == file["size"]:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, name)).write_bytes(content)
                _fill(output, answer, path, name, hide=str(path.parent / "_")[:-1])

    button.on_msg(received)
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
    with warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("always", "Noisy timing")
        try:
            result = answer(given)
        except KeyboardInterrupt:
            result = "Stopped."
        except Exception as error:  # raised from a callback, it would go to a log that nobody reads
            result = str(error) if isinstance(error, NbhelpersError) else repr(error)
            result = result.replace(hide, "").replace(" Try --list-models.", "")
    noisy = [str(w.message) for w in warned if str(w.message).startswith("Noisy timing")]
    parts = [*(result if isinstance(result, tuple) else [result]), *noisy[:1]]
    body = "".join(map(_as_html, parts))
    output.value = f'<div class="{STYLED}"><b>{html.escape(name)}</b>{body}</div>'


def _as_html(part: Any) -> str:
    picture = io.BytesIO()
    if isinstance(part, Image.Image):
        (part := part.copy()).thumbnail((320, 320))
        part.save(picture, "png")
    elif hasattr(part, "savefig"):
        part.savefig(picture, format="png")
    else:
        rich = getattr(part, "_repr_html_", None)
        return rich() if rich else f"<p>{html.escape(str(part))}</p>"
    return (
        f'<p><img src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"></p>'
    )


def _show(controls: list[Any], output: Any, static: str) -> None:
    widget = ipywidgets.VBox([ipywidgets.HBox(controls), output])
    display({**widget._repr_mimebundle_(), "text/plain": static}, raw=True)
