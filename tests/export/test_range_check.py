"""A graph is checked along each dynamic axis, without running every axis large at once."""

import pytest
import torch
from awkward_models import Does
from torch import nn

from nbhelpers import NbhelpersError, export_onnx
from trtkit.export.inputs import ModelInputs
from trtkit.export.validate import assert_equivalent

SHAPES = {"x": [(1, 2), (32, 128), (128, 256)]}


def inputs():
    return ModelInputs({"x": torch.randn(32, 128)}, SHAPES)


def wrong_where(condition):
    return lambda x: -x if condition(*x.shape) else x


def test_each_end_of_each_axis_is_run_once_and_none_of_the_calls_is_large():
    shapes = []

    def graph(x):
        shapes.append(tuple(x.shape))
        return x

    assert_equivalent(nn.Identity(), graph, inputs())
    assert {batch for batch, _ in shapes} >= {1, 2, 33, 127, 128}
    assert {length for _, length in shapes} >= {2, 3, 129, 255, 256}
    assert max(batch * length for batch, length in shapes) <= 1024
    assert len(shapes) == len(set(shapes)) + 1, "only the example's shape runs twice"


def test_a_graph_that_is_wrong_only_for_large_batches_is_refused():
    graph = wrong_where(lambda batch, _: batch > 100)
    with pytest.raises(NbhelpersError, match=r"axis 0 of input 'x'.*holds at 1 to 100\."):
        assert_equivalent(nn.Identity(), graph, inputs())


def test_short_lengths_that_are_wrong_are_not_blamed_on_the_batch():
    graph = wrong_where(lambda _, length: length < 20)
    with pytest.raises(NbhelpersError, match=r"axis 1 of input 'x'.*holds at 20 to 256\."):
        assert_equivalent(nn.Identity(), graph, inputs())


def test_a_mismatch_that_needs_two_axes_to_move_names_the_shape():
    graph = wrong_where(lambda batch, length: batch > 100 and length < 20)
    with pytest.raises(NbhelpersError, match=r"for the shapes \{'x': \(127, 8\)\}"):
        assert_equivalent(nn.Identity(), graph, inputs())


def test_a_model_that_refuses_short_inputs_has_its_batch_checked_on_long_ones():
    model = Does(lambda _, x, y: x + 0 * x[0, 100])
    graph = wrong_where(lambda batch, _: batch > 100)
    with pytest.raises(NbhelpersError, match=r"axis 0 of input 'x'.*holds at 1 to 100\."):
        assert_equivalent(model, graph, inputs())


def test_a_branch_that_only_the_largest_shapes_take_is_found(tmp_path):
    model = Does(lambda _, x, y: -x if x.shape[0] * x.shape[1] > 20_000 else x + 1)
    with pytest.raises(NbhelpersError, match=r"for the shapes \{'x': \(128, 256\)\}"):
        export_onnx(model, torch.randn(2, 8), tmp_path / "m.onnx", SHAPES)
