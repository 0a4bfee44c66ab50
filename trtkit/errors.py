"""The errors that the helpers raise on purpose."""

import re


class NbhelpersError(Exception):
    """The base of every error that the helpers raise on purpose. Its message says what to fix."""


class BadInput(NbhelpersError, ValueError):
    """A file, tensor or argument that cannot be used as it is."""


class Unavailable(NbhelpersError, RuntimeError):
    """Raised when this machine lacks a GPU, a library or a model. Catch it to go on without one."""


class BuildFailed(NbhelpersError, RuntimeError):
    """An export, a parse or an engine build that did not succeed."""


class WrongAnswer(NbhelpersError, AssertionError):
    """An output that does not match its reference."""


def brief(error: BaseException, limit: int = 300) -> str:
    """Return the first paragraph of an error on one line, for a table cell or another message."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().split("\n\n")[0]
    text = " ".join(text.split())
    if not isinstance(error, NbhelpersError):
        text = f"{type(error).__name__}: {text}"
    return text if len(text) <= limit else text[: limit - 3] + "..."
