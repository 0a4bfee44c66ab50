"""TensorRT's logger, which keeps messages for our errors to quote. Saved folders carry a copy."""

import ctypes
import re
import threading
from collections import deque
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Literal

import torch

from .known_bugs import is_rtx

if TYPE_CHECKING:
    from tensorrt import ILogger

Kind = Literal["error", "warning"]

MAX_QUOTED_ERRORS = 8
# The recent messages of each kind, each with the thread that logged it.
_MESSAGES: dict[Kind, deque[tuple[int, str]]] = {
    "error": deque(maxlen=100),
    "warning": deque(maxlen=100),
}
_LOCK = threading.RLock()


@cache
def logger(trt: ModuleType) -> "ILogger":
    """Return the process's logger. It keeps errors and warnings to be read, and prints nothing.

    Args:
        trt: The TensorRT module.

    Returns:
        A logger for a builder, a parser or a runtime.
    """
    warning_level = int(trt.ILogger.WARNING)  # more severe messages have lower levels

    class Collector(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: "ILogger.Severity", message: str) -> None:
            if int(severity) > warning_level:
                return
            kind: Kind = "warning" if int(severity) == warning_level else "error"
            with _LOCK:
                _MESSAGES[kind].append((threading.get_ident(), message.strip()))

    collector = Collector()
    # TensorRT keeps a bare pointer to its first logger, so this one must outlive Python's exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(collector))
    if not is_rtx(trt):  # the parser and the runtime find NVIDIA's plugins only once this is done
        trt.init_libnvinfer_plugins(collector, "")
    return collector


def take_logged(kind: Kind) -> list[str]:
    """Return recent messages, and forget them. Those of other Python threads are left for them.

    Args:
        kind: "error" or "warning".

    Returns:
        The distinct messages, oldest first.
    """
    other_threads = {thread.ident for thread in threading.enumerate()}
    other_threads.discard(threading.get_ident())
    taken = []
    with _LOCK:
        entries = list(_MESSAGES[kind])
        _MESSAGES[kind].clear()
        for thread, message in entries:
            if thread in other_threads:
                _MESSAGES[kind].append((thread, message))
            elif message not in taken:
                taken.append(message)
    return taken


def last_errors() -> str:
    """Return the errors that TensorRT has logged lately as one line, and forget them."""
    errors = take_logged("error")[:MAX_QUOTED_ERRORS]
    return strip_source_lines("\n".join(errors)) or "TensorRT gave no reason."


def strip_source_lines(messages: str) -> str:
    """Drop TensorRT's own source lines, and its complaint that a laptop has no driver.

    Args:
        messages: What TensorRT said, with a message on each line.

    Returns:
        The rest, on one line.
    """
    lines = re.sub(r" In \w+ at /\S+?:\d+", "", messages).splitlines()
    if not torch.cuda.is_available():
        other_lines = [line for line in lines if "catchCudaError" not in line]
        lines = other_lines or lines
    return " ".join(lines)
