"""Progress bars that stay hidden for quick work and vanish when it ends, and quiet libraries."""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from trtkit.paths import recording_to


class _NotebookLine:
    """A file for tqdm that rewrites one line of a notebook cell's output.

    `tqdm.auto` draws a widget, which leaves an error in its place when the notebook is reopened.
    """

    encoding = "utf-8"

    def __init__(self, display: Callable[..., Any]) -> None:
        self._display = display
        self._handle = None

    def write(self, text: str) -> None:
        line = text.strip()
        content = {"text/plain": line} if line else {}
        if self._handle is not None:
            self._handle.update(content, raw=True)
        elif content:
            self._handle = self._display(content, raw=True, display_id=True)


def _notebook_line() -> _NotebookLine | None:
    """Return a line to draw on if this process is a notebook's kernel. It imports nothing."""
    if "ipykernel.zmqshell" not in sys.modules or "IPython.display" not in sys.modules:
        return None
    return _NotebookLine(sys.modules["IPython.display"].display)


class Bar(tqdm):
    """A bar that appears after a second, and goes when it ends. Recorded notebooks show none.

    Args:
        *args: As for tqdm.
        **options: As for tqdm, but `leave`, `delay` and `disable` are overridden.
    """

    def __init__(self, *args: object, **options: object) -> None:
        options.pop("name", None)  # huggingface_hub passes one, which tqdm does not know
        line = _notebook_line()
        if line is not None:
            options.update(file=line, position=0, mininterval=0.5)
        disable = True if recording_to() else None  # None hides it from a log file
        options.update(leave=False, delay=1, disable=disable)
        super().__init__(*args, **options)


def progress(items: Iterable[object] | None, label: str, **options: object) -> Bar:
    """Wrap a loop in a progress bar, which shows after a second and goes at the end.

    Args:
        items: What to loop over. If it is None, call the bar's `update()` yourself.
        label: The bar's text.
        **options: As for tqdm, such as `total` and `unit`.

    Returns:
        A tqdm bar, which yields `items`.

    Example:
        for batch in progress(batches, "Scoring"):
            model(batch)
    """
    return Bar(items, desc=label, **options)


class _Silence:
    """Silences the whole process from the first `quietly` block's start to the last one's end.

    Warning filters and the logging level are global, and blocks in threads end in any order.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._undo = ExitStack()

    def enter(self) -> None:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                self._undo.callback(logging.disable, logging.root.manager.disable)
                logging.disable(logging.ERROR)
                self._undo.enter_context(warnings.catch_warnings(action="ignore"))

    def leave(self) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                self._undo.close()


_SILENCE = _Silence()


@contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings and log lines inside `with quietly():`. Prints and exceptions get through.

    Threads may use it at once. The whole process is quiet until the last of them is done.

    Example:
        with quietly():
            model = load_noisy_model()
    """
    _SILENCE.enter()
    try:
        yield
    finally:
        _SILENCE.leave()
