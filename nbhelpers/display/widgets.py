"""Widgets that take a file or a text from the reader, and that say so when they cannot work."""

import base64
import html
import io
import tempfile
import warnings
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TypedDict, TypeVar

import anywidget
import ipywidgets
import traitlets
from IPython.display import display
from PIL import Image

from trtkit.errors import NbhelpersError
from trtkit.measure.tables import AS_TEXT

Given = TypeVar("Given", Path, str)  # what the reader gave

MAX_UPLOAD_MB = 40
MAX_TITLE = 80
MAX_CHARACTERS = 100_000
STYLED = f"{AS_TEXT} jp-RenderedHTMLCommon"  # the second gives a table the look of a cell's output
# A widget dies with its kernel, and JupyterLab then shows an error in its place. This hides the
# error, and hides the line that says to run the cell for as long as the widget is alive.
_LINE_OR_WIDGET = """<style>
.jp-OutputArea:has(.nbh-line) .jp-OutputArea-output.jupyter-widgets,
.jp-OutputArea:has(.nbh-widget:not(.jupyter-widgets-disconnected)) .nbh-line { display: none }
</style>"""


class _FilePart(TypedDict):
    """What the browser sends with each part of a file."""

    name: str
    size: int
    start: int


class _Form(anywidget.AnyWidget):
    """A button, with a box for text or a chooser of files. It says when the kernel has not replied.

    A file is sent in parts: Jupyter's server drops a message over 10 MB, and the connection.
    """

    settings = traitlets.Dict().tag(sync=True)
    _esm = """
    const PART = 4e6;
    const WAITING = " Waiting for the kernel, which answers once its running cells have finished."
      + " If it has been restarted or shut down, run the cells down to this one again.";
    function render({ model, el }) {
      const { label, accept, limit, choices } = model.get("settings");
      const add = (tag, set) => el.appendChild(Object.assign(document.createElement(tag), set));
      const input = add("input", { type: "file", accept, hidden: true });
      const button = add("button", { textContent: label, className: "jupyter-button" });
      const note = add("small");
      model.on("msg:custom", () => (note.textContent = ""));
      if (choices) {
        const list = add("datalist", { id: `choices-${Math.random()}` });
        list.append(...choices.map((choice) => new Option(choice)));
        Object.assign(input, { type: "text", value: choices[0], size: 50, hidden: false });
        input.setAttribute("list", list.id);
        input.addEventListener("keydown", (event) => {
          if (event.key === "Enter" && !event.isComposing) button.click();
        });
        button.onclick = () => {
          const fits = input.value.length <= limit;
          note.textContent = fits ? WAITING : ` That is over the limit of ${limit} characters.`;
          if (fits) model.send(input.value.trim());
        };
        return;
      }
      button.onclick = () => input.click();
      input.onchange = async () => {
        const [file] = input.files, { name, size } = file;
        note.textContent = WAITING;
        for (let start = 0; start === 0 || (start < size && size <= limit); start += PART) {
          const part = await file.slice(start, size > limit ? 0 : start + PART).arrayBuffer();
          model.send({ name, size, start }, undefined, [part]);
        }
        input.value = "";
      };
    }
    export default { render };
    """


def upload(label: str, accept: str, answer: Callable[[Path], object]) -> None:
    """Show a button that takes a file of up to 40 MB, and shows an answer below it.

    Args:
        label: The button's text.
        accept: The kinds of file, such as `"image/*"` or `".wav,.mp3"`.
        answer: Is called with the file, which is deleted afterwards. It may return a text, a table,
            a picture, a figure, or a tuple of them. Its warnings and errors are shown too.

    Example:
        ```python
        upload("Measure a picture", "image/*", lambda path: str(load_image(path).size))
        ```
    """
    limit = MAX_UPLOAD_MB * 10**6
    content = bytearray()
    accept = accept.replace("image/*", "image/*,.heic,.heif")
    output = ipywidgets.HTML(f"<small>Up to {MAX_UPLOAD_MB} MB.</small>")

    def received(form: _Form, file: _FilePart, parts: list[bytes]) -> None:
        content[file["start"] :] = b"".join(parts)
        name = Path(file["name"]).name
        if file["size"] > limit:
            problem = f"It has {file['size'] / 1e6:.1f} MB, and the limit is {MAX_UPLOAD_MB} MB."
            output.value = _titled(name, problem)
        elif len(content) == file["size"]:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, name)
                path.write_bytes(content)
                _fill(output, answer, path, name)

    _show({"label": label, "accept": accept, "limit": limit}, received, output)


def picker(label: str, choices: Sequence[str], answer: Callable[[str], object]) -> None:
    """Show a box for a text of up to 100,000 characters, and a button. Enter presses the button.

    Args:
        label: The button's text.
        choices: Texts to suggest. The box starts with the first.
        answer: Is called with the text, less its outer spaces, and returns what `upload`'s does.
            If it is a generator, each value replaces the one before.

    Example:
        ```python
        picker("Shout", ["hello"], str.upper)
        ```
    """
    output = ipywidgets.HTML()

    def received(form: _Form, text: str, parts: list[bytes]) -> None:
        title = text if len(text) <= MAX_TITLE else f"{text[:MAX_TITLE]}..."
        _fill(output, answer, text, title)

    _show({"label": label, "choices": list(choices), "limit": MAX_CHARACTERS}, received, output)


def _show(
    settings: dict[str, object], received: Callable[..., None], output: ipywidgets.HTML
) -> None:
    form = _Form(settings=settings)
    form.on_msg(lambda *_: form.send("received"))
    form.on_msg(received)
    widget = ipywidgets.VBox([form, output]).add_class("nbh-widget")
    display({**widget._repr_mimebundle_(), "text/plain": ""}, raw=True)
    line = f"[{settings['label']}: run the cells down to this one, and a button appears here]"
    page = f'{_LINE_OR_WIDGET}<p class="nbh-line">{html.escape(line)}</p>'
    display({"text/plain": line, "text/html": page}, raw=True)


def _fill(
    output: ipywidgets.HTML, answer: Callable[[Given], object], given: Given, title: str
) -> None:
    """Show `answer(given)`, with its warnings and errors, which name the input as `title`."""
    output.value = "Working..."
    shown: object = ()
    with warnings.catch_warnings(record=True) as warned:
        try:
            result = answer(given)
            updates = result if isinstance(result, Generator) else [result]
            for shown in updates:
                output.value = _titled(title, shown)
        except KeyboardInterrupt:
            output.value = _titled(title, shown) + _as_html("Stopped.")
        except Exception as error:  # raised from a callback, it would go to a log that nobody reads
            problem = str(error) if isinstance(error, NbhelpersError) else repr(error)
            output.value = _titled(title, shown) + _as_html(problem.replace(str(given), title))
    for text in dict.fromkeys(str(warning.message) for warning in warned):
        output.value += _as_html(text.replace(str(given), title))


def _titled(title: str, result: object) -> str:
    parts = result if isinstance(result, tuple) else (result,)
    body = "".join(map(_as_html, parts))
    return f'<div class="{STYLED}"><b>{html.escape(title)}</b>{body}</div>'


def _as_html(part: object) -> str:
    picture = io.BytesIO()
    if isinstance(part, Image.Image):
        small = part.copy()
        small.thumbnail((320, 320))
        small.save(picture, "png")
    elif hasattr(part, "savefig"):
        part.savefig(picture, format="png")
    elif hasattr(part, "_repr_html_"):
        return part._repr_html_()
    else:
        return f'<p style="white-space: pre-wrap">{html.escape(str(part))}</p>'
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<p><img src="data:image/png;base64,{encoded}"></p>'
