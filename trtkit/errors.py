"""The errors that the package raises on purpose. Saved folders carry a copy.

Each is also one of Python's own errors, so a program can catch it without importing this module.
"""

import re

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class NbhelpersError(Exception):
    """The base of every error that the helpers raise on purpose. Its message says what to fix.

    Example:
        try:
            plan = build_engine("model.onnx")
        except NbhelpersError as error:
            print(error)
    """


class BadInput(NbhelpersError, ValueError, TypeError):
    """A file, tensor or argument that cannot be used as it is."""


class Unavailable(NbhelpersError, RuntimeError):
    """Raised when this machine lacks a GPU, a library or a model. Catch it to go on without one.

    Example:
        try:
            runner = TrtRunner(plan)
        except Unavailable:
            runner = OrtRunner("model.onnx")
    """


class BuildFailed(NbhelpersError, RuntimeError):
    """An export, a parse or an engine build that did not succeed."""


class WrongAnswer(NbhelpersError, AssertionError):
    """An output that does not match its reference."""


def brief(error: BaseException, limit: int = 300) -> str:
    """Shorten an error for a table cell or another message.

    Args:
        error: Any exception. Another library's is prefixed with the name of its class.
        limit: The most characters to return.

    Returns:
        The error's first paragraph, on one line.
    """
    text = _COLOUR_CODE.sub("", str(error)).strip()
    first_paragraph = text.split("\n\n")[0]
    line = " ".join(first_paragraph.split())
    if not isinstance(error, NbhelpersError):
        line = f"{type(error).__name__}: {line}"
    if len(line) <= limit:
        return line
    return line[: limit - 3] + "..."
