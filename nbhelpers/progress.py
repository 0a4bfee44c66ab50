"""Progress bars that stay hidden for quick work and vanish when it ends, and quiet libraries."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> Any:
    """Return a tqdm bar that appears after a second. Recorded notebooks show none."""
    recording = "NBHELPERS_RECORD_TO" in os.environ
    return tqdm(items, desc=label, leave=False, delay=1, disable=recording, **options)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the warnings and log lines of a talkative library; exceptions still get through."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
