"""How the samples of several clients share a task's model."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trtkit.deploy.server import task_service
from trtkit.deploy.server.refusals import Refused
from trtkit.deploy.server.task_batcher import BATCHES_IN_A_TURN, TaskBatcher
from trtkit.deploy.server.task_service import TaskService
from trtkit.deploy.server.workers import Stats
from trtkit.deploy.tasks.pipeline import Sample


class Doubler:
    """A pipeline that reads each text as a number and doubles it. It fails on 13."""

    kind = "embedding"
    output = "y"
    batch_size = 2

    def __init__(self):
        self.turns = []

    def preprocess(self, items):
        return [Sample(float(item)) for item in items]

    def run(self, samples, outputs=()):
        numbers = [sample.data for sample in samples]
        self.turns.append(numbers)
        if 13 in numbers:
            raise RuntimeError("unlucky")
        return dict.fromkeys(["y", *outputs], 2 * np.array(numbers)[:, None])


TURN = BATCHES_IN_A_TURN * Doubler.batch_size


@pytest.fixture
def pipeline():
    return Doubler()


def queued(pipeline, *requests, leaving=(), outputs=None, still_runs=True):
    """Queue every request while the model is busy, and return each one's numbers or refusal."""
    is_free = threading.Event()

    async def ask(batcher, place):
        wanted = outputs[place] if outputs else ()
        parts = await batcher.ask(pipeline.preprocess(requests[place]), wanted)
        return [float(row[0]) for part in parts for row in part["y"]]

    async def ask_all(batcher):
        tasks = [asyncio.create_task(ask(batcher, place)) for place in range(len(requests))]
        await asyncio.sleep(0)
        for place in leaving:
            tasks[place].cancel()
        await asyncio.sleep(0)
        is_free.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(is_free.wait, 60)
        return asyncio.run(ask_all(TaskBatcher(pipeline, thread, Stats(), lambda: still_runs)))


def served(pipeline, *requests):
    """Send every request through admission at once, and then the last one again."""

    async def ask_all(service):
        asked = (service.run_texts(texts, truncate=False) for texts in requests)
        results = await asyncio.gather(*asked, return_exceptions=True)
        return [*results, await service.run_texts(requests[-1], truncate=False)]

    with ThreadPoolExecutor(1) as thread, ThreadPoolExecutor(1) as readers:
        batcher = TaskBatcher(pipeline, thread, Stats(), lambda: True)
        return asyncio.run(ask_all(TaskService(pipeline, batcher, readers)))


def test_waiting_clients_share_a_turn_and_each_gets_its_own_rows(pipeline):
    assert queued(pipeline, [1, 2], [3], [4, 5]) == [[2, 4], [6], [8, 10]]
    assert pipeline.turns == [[1, 2, 3, 4, 5]]


def test_a_small_request_waits_for_one_turn_of_a_large_one(pipeline):
    large = range(100, 100 + 10 * TURN)
    whole, _ = queued(pipeline, large, [1])
    assert pipeline.turns[1][0] == 1
    assert whole == [2 * number for number in large]


def test_a_request_that_the_model_fails_on_leaves_the_others_right(pipeline):
    first, bad, last = queued(pipeline, [1], [12, 13], [2])
    assert first == [2]
    assert last == [4]
    assert bad.status == 422


def test_a_broken_model_is_not_blamed_on_the_request(pipeline):
    (refusal,) = queued(pipeline, [13], still_runs=False)
    assert refusal.status == 500


def test_the_samples_of_a_client_that_has_gone_never_run(pipeline):
    queued(pipeline, [1], [2], [3], leaving=[1])
    assert pipeline.turns == [[1, 3]]


def test_further_outputs_are_fetched_only_for_those_who_ask(pipeline):
    queued(pipeline, [1], [2], [3], outputs=[(), ("states",), ()])
    assert pipeline.turns == [[1, 3], [2]]


def test_the_queue_is_bounded_in_samples_and_empties_again(pipeline, monkeypatch):
    monkeypatch.setattr(task_service, "MAX_TASK_WAITING", 5)
    admitted, refused, later = served(pipeline, ["1"] * 3, ["2"] * 3)
    assert admitted.main.tolist() == [[2]] * 3
    assert refused.status == 503
    assert later.main.tolist() == [[4]] * 3


def test_nan_is_refused_only_to_its_own_client(pipeline):
    bad, good, _ = served(pipeline, ["1", "nan"], ["2"])
    assert isinstance(bad, Refused)
    assert "NaN" in str(bad)
    assert good.main.tolist() == [[4]]
