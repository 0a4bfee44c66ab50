"""The queue of tensor requests, and how they become batches. Saved folders carry a copy."""

import asyncio
import time
from concurrent.futures import Executor
from typing import TypeAlias

from .limits import MAX_WAITING
from .refusals import Refused, model_failure
from .tensor_model import Answer, Arrays, TensorModel
from .workers import Stats, run_in

Ticket: TypeAlias = asyncio.Future[Answer | Refused]


class Batcher:
    """Feeds waiting requests to the model's thread, while the event loop handles HTTP.

    Args:
        model: A model that has been warmed up.
        thread: The one thread that runs it.
        stats: Where to count the work.
    """

    def __init__(self, model: TensorModel, thread: Executor, stats: Stats) -> None:
        self.model = model
        self.thread = thread
        self.stats = stats
        self.queue: dict[Ticket, Arrays] = {}  # the oldest first
        self.running: asyncio.Task[None] | None = None

    async def ask(self, requests: list[Arrays]) -> list[Answer]:
        """Queue one client's requests, and wait for them.

        Args:
            requests: One tensor request, or one for each text.

        Returns:
            An answer for each.

        Raises:
            Refused: With 503 if the queue is full, or with 422 or 500 if the model fails.
        """
        if len(self.queue) + len(requests) > MAX_WAITING:
            raise Refused(503, f"The queue holds at most {MAX_WAITING} requests. Try again later.")
        loop = asyncio.get_running_loop()
        tickets: dict[Ticket, Arrays] = {loop.create_future(): arrays for arrays in requests}
        self.queue.update(tickets)
        if self.running is None:
            self.running = asyncio.create_task(self.run())

        answers = []
        try:
            for ticket in tickets:
                answer = await ticket
                if isinstance(answer, Refused):
                    raise answer
                answers.append(answer)
        finally:  # if the client has gone, so do its requests
            for ticket in tickets:
                self.queue.pop(ticket, None)
        return answers

    async def run(self) -> None:
        """Whenever the model is free, give it the requests that are waiting. There is no timer."""
        while self.queue:
            tickets = self.take_batch()
            requests = [self.queue.pop(ticket) for ticket in tickets]
            self.stats.requests += len(requests)
            self.stats.batches += 1
            answers = await run_in(self.thread, self.answer, requests)
            for ticket, answer in zip(tickets, answers, strict=True):
                if not ticket.cancelled():
                    ticket.set_result(answer)
        self.running = None

    def take_batch(self) -> list[Ticket]:
        """Choose the oldest request, and all that can join it, up to the largest bucket."""
        oldest = next(iter(self.queue))
        if not self.model.batches:
            return [oldest]

        batch = []
        free_rows = self.model.batches[-1]
        wanted = self._unpadded_shapes(self.queue[oldest])
        for ticket, arrays in self.queue.items():
            rows = len(arrays[0])
            if rows <= free_rows and self._unpadded_shapes(arrays) == wanted:
                batch.append(ticket)
                free_rows -= rows
            if free_rows == 0:
                break
        return batch

    def answer(self, requests: list[Arrays]) -> list[Answer | Refused]:
        """Run a batch. If it fails, run each request alone, so that only the bad one fails."""
        started = time.perf_counter()
        try:
            answers = self.model.predict(requests)
        except Exception as error:  # each backend has its own errors
            if len(requests) > 1:
                return [self.answer([request])[0] for request in requests]
            return [model_failure(error, model_still_runs=self.model.still_runs())]
        self.stats.model_seconds += time.perf_counter() - started
        return list(answers)

    def _unpadded_shapes(self, arrays: Arrays) -> list[tuple[int, ...]]:
        """Return the sizes that must be equal for two requests to share a call."""
        first_axis = 2 if self.model.lengths else 1
        return [array.shape[first_axis:] for array in arrays]
