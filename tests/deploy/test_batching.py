"""Every sample gets a place in exactly one call, of a shape that the model takes."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from trtkit.deploy.tasks.batching import Batching, Shape
from trtkit.runtime.input_spec import InputSpec


def spec(low, high):
    return InputSpec("input_ids", torch.int64, low, high)


@given(
    lengths=st.lists(st.integers(1, 200), max_size=300),
    low=st.tuples(st.integers(1, 12), st.integers(1, 40)),
    most_rows=st.integers(12, 128),
    on_gpu=st.booleans(),
)
def test_the_plan_covers_each_sample_once_within_the_range(lengths, low, most_rows, on_gpu):
    lengths.sort(reverse=True)
    batching = Batching(spec(low, (most_rows, 256)), max_length=200, on_gpu=on_gpu)
    covered = []
    for rows, shape in batching.plan(lengths):
        covered += lengths[rows]
        assert len(lengths[rows]) <= shape.rows
        assert max(lengths[rows]) <= shape.length
        assert low[0] <= shape.rows <= most_rows
        assert low[1] <= shape.length <= 256
        assert (shape in batching.shapes) == on_gpu
    assert covered == lengths


def test_a_few_long_texts_do_not_make_a_whole_batch_long():
    batching = Batching(spec((1, 2), (128, 256)), max_length=256, on_gpu=True)
    shapes = [shape for _, shape in batching.plan([250] * 3 + [10] * 130)]
    assert shapes == [Shape(8, 256), Shape(128, 16)]


def test_a_folder_of_one_shape_gets_only_that_shape():
    batching = Batching(spec((4, 64), (4, 64)), max_length=64, on_gpu=True)
    assert batching.shapes == [Shape(4, 64)]
