"""Which tensor requests share a call, and what becomes of one that fails."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from server_support import doubling_folder, text_folder, warmed

from trtkit.deploy.server.batcher import Batcher
from trtkit.deploy.server.limits import MAX_WAITING
from trtkit.deploy.server.refusals import Refused
from trtkit.deploy.server.workers import Stats


@pytest.fixture
def double(tmp_path):
    return doubling_folder(tmp_path)


@pytest.fixture
def text(tmp_path):
    return text_folder(tmp_path)


def queued(model, requests):
    """Answer requests that are all waiting. Return the answers, and the shapes of the calls."""
    shapes = []
    call = model.call

    def recorded_call(arrays):
        shapes.append(arrays[0].shape)
        return call(arrays)

    async def ask(batcher, request):
        try:
            (answer,) = await batcher.ask([request])
        except Refused as refusal:
            return refusal
        return {name: output.tolist() for name, output in answer.items()}

    async def ask_all(batcher):
        return await asyncio.gather(*(ask(batcher, request) for request in requests))

    model.call = recorded_call
    with ThreadPoolExecutor(1) as thread:
        answers = asyncio.run(ask_all(Batcher(model, thread, Stats())))
    return answers, shapes


def floats(*rows):
    return [np.array(rows, np.float32)]


def tokens(*ids):
    return [np.array([ids]), np.ones((1, len(ids)), int)]


def of_lengths(*lengths):
    return [tokens(*[1] * length) for length in lengths]


def test_with_no_flags_each_request_runs_alone_and_unpadded(text):
    _, shapes = queued(warmed(text), of_lengths(5, 5, 9, 2))
    assert shapes == [(1, 5), (1, 5), (1, 9), (1, 4)]  # the folder takes no fewer than 4 tokens


def test_batches_alone_pads_no_tokens(text):
    _, shapes = queued(warmed(text, batches=[1, 4]), of_lengths(5, 9, 5))
    assert shapes == [(4, 5), (1, 9)]


def test_lengths_alone_joins_no_requests(text):
    _, shapes = queued(warmed(text, lengths=[8]), of_lengths(5, 9, 5))
    assert shapes == [(1, 8), (1, 16), (1, 8)]


def test_a_batch_takes_all_that_are_waiting(double):
    model = warmed(double, batches=[1, 4, 8])
    answers, shapes = queued(model, [floats([n, 0]) for n in range(20, 39)])
    assert shapes == [(8, 2), (8, 2), (4, 2)]
    assert answers == [{"y": [[2 * n, 0]]} for n in range(20, 39)]


def test_only_requests_of_one_shape_share_a_batch(double):
    requests = [floats([1, 1]), floats([2, 2, 2]), floats([3, 3], [4, 4]), floats(*[[5, 5]] * 6)]
    answers, shapes = queued(warmed(double, batches=[1, 4, 8]), requests)
    assert shapes == [(4, 2), (1, 3), (8, 2)]
    assert answers == [{"y": (2 * x).tolist()} for (x,) in requests]


def test_padding_reaches_no_answer(text):
    requests = [tokens(3), tokens(*[1] * 7), tokens(2, 5)]
    answers, shapes = queued(warmed(text, batches=[1, 4], lengths=[8]), requests)
    assert shapes == [(4, 8)]
    assert answers == [{"total": [[x.sum()]], "tokens": (10 * x).tolist()} for x, _ in requests]


def test_a_request_that_the_model_fails_on_leaves_the_others_right(double):
    requests = [floats([n, 0]) for n in (1, 13, 2)]
    (first, bad, last), _ = queued(warmed(double, batches=[1, 4]), requests)
    assert first == {"y": [[2, 0]]}
    assert last == {"y": [[4, 0]]}
    assert bad.status == 422
    assert "unlucky" in str(bad)


def test_a_broken_model_is_not_blamed_on_the_request(double):
    model = warmed(double)
    model.folder.model = lambda x: 1 / 0
    (refusal,), _ = queued(model, [floats([1, 1])])
    assert refusal.status == 500


def test_the_queue_is_bounded(double):
    answers, _ = queued(warmed(double), [floats([1, 1])] * (MAX_WAITING + 1))
    assert answers[-2] == {"y": [[2, 2]]}
    assert answers[-1].status == 503
