"""Progress bars that stay hidden for quick work and vanish when it ends, and quiet libraries."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from trtkit.paths import recording_to


class _Line:
    """One line of a cell's output, rewritten in place. A widget would not survive reopening."""

    encoding, handle = "utf-8", None

    def write(self, text: str) -> None:
        shown = {"text/plain": text.strip()} if text.strip() else {}
        if self.handle:
            self.handle.update(shown, raw=True)
        elif shown:
            self.handle = sys.modules["IPython.display"].display(shown, raw=True, display_id=True)


class Bar(tqdm):
    """A bar that appears after a second, and goes when it ends. Recorded notebooks show none."""

    def __init__(self, *args: Any, **options: Any) -> None:
        in_notebook = "ipykernel.zmqshell" in sys.modules and "IPython.display" in sys.modules
        options |= {"file": _Line(), "position": 0, "mininterval": 0.5} if in_notebook else {}
        hidden = True if recording_to() else None  # None hides it from a log file
        options |= {"leave": False, "delay": 1, "disable": hidden}
        options.pop("name", None)  # the hub's own addition
        super().__init__(*args, **options)


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> Any:
    """Wrap a loop's `items` in a bar named `label`, which shows after a second and goes at the end.

    It is a tqdm bar, and takes tqdm's `options`. If `items` is None, call its `update()` yourself.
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
    """Hide warnings and log lines inside `with quietly():`. Prints and exceptions get through."""
    _SILENCE.enter()
    try:
        yield
    finally:
        _SILENCE.leave()
