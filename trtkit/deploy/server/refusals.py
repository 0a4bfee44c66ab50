"""Saying why a request, or a folder, is refused. Saved folders carry a copy."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import BadInput

NOT_FINITE = "The answer holds NaN or infinity, which JSON cannot carry."
NOT_A_TEXT = "The text must be a string of valid Unicode."


class Refused(Exception):
    """Why one request gets no answer.

    Args:
        status: The HTTP status of the reply.
        reason: The cause, for the client to read.
        field: The field of the request that is at fault, if one is.
    """

    def __init__(self, status: int, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.field = field


def model_failure(error: Exception, model_still_runs: bool) -> Refused:
    """Decide whether the request or the server is to blame for an error in the model.

    Args:
        error: What the model raised when it ran this request alone.
        model_still_runs: Whether it answered a stored example afterwards.

    Returns:
        A refusal with status 422 or 500.
    """
    if model_still_runs:
        return Refused(422, f"The model failed on this request: {error}")
    return Refused(500, f"The model no longer runs: {error}")


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """Put `problem` in front of any error that the block raises.

    Raises:
        BadInput: In place of that error.
    """
    try:
        yield
    except Exception as error:  # each library has its own errors
        raise BadInput(f"{problem}: {error}") from error
