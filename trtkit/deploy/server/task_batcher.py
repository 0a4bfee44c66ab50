"""The queue of a task's texts or images, batched across clients. Saved folders carry a copy."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..tasks.pipeline import Pipeline, Sample
from .refusals import Refused, model_failure
from .workers import Stats

Outputs: TypeAlias = dict[str, np.ndarray | Sequence[np.ndarray]]  # each has a row for each sample

# The pipeline sorts a turn's texts by length, so several batches at once need less padding.
BATCHES_IN_A_TURN = 4


@dataclass(eq=False)
class _Job:
    """Samples of one client that run in the same turn."""

    samples: list[Sample]
    outputs: tuple[str, ...]
    ticket: asyncio.Future[Outputs | Refused]


class TaskBatcher:
    """Runs the samples of all waiting clients together.

    The model's thread takes each turn from the queue itself, so it never waits for the event loop.

    Args:
        pipeline: A pipeline that has been warmed up.
        thread: The one thread that runs the model.
        stats: Where to count the work.
        still_runs: Says whether the model answers a stored example, after it has failed.
    """

    def __init__(
        self, pipeline: Pipeline, thread: Executor, stats: Stats, still_runs: Callable[[], bool]
    ) -> None:
        self._pipeline = pipeline
        self._thread = thread
        self._stats = stats
        self._still_runs = still_runs
        self._turn_size = BATCHES_IN_A_TURN * pipeline.batch_size
        self._lock = threading.Lock()
        self._queue: list[_Job] = []  # the oldest first
        self._is_scheduled = False

    async def ask(self, samples: list[Sample], outputs: tuple[str, ...] = ()) -> list[Outputs]:
        """Run one client's samples.

        A large request queues one turn's worth at a time, so others never wait for all of it.

        Args:
            samples: From the pipeline's `preprocess`, with no errors.
            outputs: The outputs that are wanted beside the task's own.

        Returns:
            The outputs of each consecutive part of `samples`.

        Raises:
            Refused: With 422 or 500 if the model fails.
        """
        parts = []
        for start in range(0, len(samples), self._turn_size):
            ticket = asyncio.get_running_loop().create_future()
            job = _Job(samples[start : start + self._turn_size], outputs, ticket)
            parts.append(await self._wait_for(job))
        return parts

    async def _wait_for(self, job: _Job) -> Outputs:
        with self._lock:
            self._queue.append(job)
            needs_a_turn = not self._is_scheduled
            self._is_scheduled = True
        if needs_a_turn:
            self._thread.submit(self._take_turn)
        try:
            result = await job.ticket
        except asyncio.CancelledError:  # the client has gone
            with self._lock:
                self._queue = [other for other in self._queue if other is not job]
            raise
        if isinstance(result, Refused):
            raise result
        return result

    def _take_turn(self) -> None:
        """Run what is waiting. Then go to the back of the thread's line, behind tensor requests."""
        jobs = self._take_jobs()
        if not jobs:
            return
        self._stats.requests += sum(len(job.samples) for job in jobs)
        self._stats.batches += 1
        results = self._answer(jobs)
        jobs[0].ticket.get_loop().call_soon_threadsafe(_deliver, jobs, results)
        self._thread.submit(self._take_turn)

    def _take_jobs(self) -> list[_Job]:
        """Take the oldest job, and those that want the same outputs, until the turn is full."""
        taken = []
        left = []
        size = 0
        with self._lock:
            for job in self._queue:
                if size < self._turn_size and job.outputs == self._queue[0].outputs:
                    taken.append(job)
                    size += len(job.samples)
                else:
                    left.append(job)
            self._queue = left
            self._is_scheduled = bool(taken)
        return taken

    def _answer(self, jobs: list[_Job]) -> list[Outputs | Refused]:
        """Run jobs together. If that fails, run each alone, so that only the bad one fails."""
        started = time.perf_counter()
        samples = [sample for job in jobs for sample in job.samples]
        try:
            outputs = self._pipeline.run(samples, outputs=jobs[0].outputs)
        except Exception as error:  # each backend has its own errors
            if len(jobs) > 1:
                return [self._answer([job])[0] for job in jobs]
            return [model_failure(error, model_still_runs=self._still_runs())]
        self._stats.model_seconds += time.perf_counter() - started

        results: list[Outputs | Refused] = []
        start = 0
        for job in jobs:
            end = start + len(job.samples)
            results.append({name: rows[start:end] for name, rows in outputs.items()})
            start = end
        return results


def _deliver(jobs: list[_Job], results: list[Outputs | Refused]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if not job.ticket.cancelled():
            job.ticket.set_result(result)
