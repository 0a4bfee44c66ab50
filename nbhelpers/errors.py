"""The errors that the helpers raise on purpose."""

import re


class NbhelpersError(Exception):
    """Something that the user can put right; the message says what and how."""


class BadInput(NbhelpersError, ValueError):
    """A file, tensor or argument that cannot be used as it is."""


class Unavailable(NbhelpersError, RuntimeError):
    """A GPU, library or model that this machine does not have."""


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
