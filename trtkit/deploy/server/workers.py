"""The server's threads, and its count of the work done. Saved folders carry a copy."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")


@dataclass
class Stats:
    """What GET /stats reports. Each text or image counts as a request."""

    requests: int = 0
    batches: int = 0
    model_seconds: float = 0.0


class Workers:
    """The threads that keep slow work off the event loop.

    Attributes:
        model: The one thread that runs the model.
        readers: Threads that tokenize texts and decode images, which mostly releases the GIL.
        writer: The thread that encodes large replies. That holds the GIL, so more would not help.
    """

    def __init__(self) -> None:
        cores = os.cpu_count() or 1
        self.model = ThreadPoolExecutor(1, "model")
        self.readers = ThreadPoolExecutor(min(max(cores, 4), 16), "reader")
        self.writer = ThreadPoolExecutor(1, "writer")

    def close(self) -> None:
        """Drop the work that has not started, and let the threads end."""
        for pool in (self.model, self.readers, self.writer):
            pool.shutdown(wait=False, cancel_futures=True)


async def run_in(pool: Executor, function: Callable[..., Result], *args: object) -> Result:
    """Run `function(*args)` in `pool`, while the event loop serves other clients."""
    return await asyncio.get_running_loop().run_in_executor(pool, function, *args)
