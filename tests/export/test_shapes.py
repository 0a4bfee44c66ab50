"""Inputs inherit the ranges of the axes that they share."""

import pytest

from trtkit.errors import BadInput
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.shapes import batch_axes, resolve_shapes

RECURRENT = {"x": ["batch", 5, 8], "state": [1, "batch", 16]}
STATE_RANGE = [[1, 1, 16], [1, 2, 16], [1, 4, 16]]


def test_a_named_axis_is_inherited_wherever_it_stands():
    ranges = {"x": [[1, 5, 8], [2, 5, 8], [4, 5, 8]]}
    assert resolve_shapes(ranges, dims=RECURRENT) == {**ranges, "state": STATE_RANGE}


def test_the_batch_range_reaches_a_state_whose_batch_is_its_second_axis():
    resolved = resolve_shapes(dims=RECURRENT, batch_range=[1, 2, 4])
    assert resolved["x"] == [[1, 5, 8], [2, 5, 8], [4, 5, 8]]
    assert resolved["state"] == STATE_RANGE


def test_the_batch_is_found_when_the_state_is_the_first_input():
    dims = {"state": RECURRENT["state"], "x": RECURRENT["x"], "table": [7, 3]}
    assert batch_axes(dims) == {"state": [1], "x": [0]}


def test_axes_without_names_are_not_taken_for_one_axis():
    dims = {"x": [None, 8], "y": [3, None]}
    assert batch_axes(dims) == {"x": [0]}
    assert list(resolve_shapes({"x": [[1, 8], [2, 8], [4, 8]]}, dims=dims)) == ["x"]


def test_a_modules_inputs_share_axes_of_the_same_position_and_size():
    examples = {"ids": (2, 6), "mask": (2, 6), "lengths": (2,), "table": (9, 9)}
    resolved = resolve_shapes({"ids": [[1, 2], [2, 6], [4, 12]]}, examples=examples)
    assert resolved["mask"] == resolved["ids"]
    assert resolved["lengths"] == [[1], [2], [4]]
    assert "table" not in resolved


def test_an_axis_that_the_file_fixes_inherits_nothing():
    resolved = resolve_shapes(
        {"x": [[1, 8], [2, 8], [4, 8]]},
        examples={"x": (2, 8), "table": (2, 8)},
        dims={"x": ["batch", 8], "table": [2, 8]},
    )
    assert "table" not in resolved


def test_stated_sizes_replace_those_stored_in_a_file():
    file = {"dims": {"x": ["s0", "s1"]}, "stored": {"x": [[1, 2], [2, 6], [4, 12]]}}
    assert resolve_shapes(**file) == file["stored"]
    assert resolve_shapes(**file, batch_range=[2, 3, 3])["x"] == [[2, 2], [3, 6], [3, 12]]
    assert resolve_shapes(**file, sample_shapes={"x": [7]})["x"] == [[1, 7], [2, 7], [4, 7]]


def test_an_input_with_an_axis_of_unknown_size_is_left_out():
    assert resolve_shapes(dims={"x": ["batch", "time"]}, batch_range=[1, 2, 4]) == {}


def test_a_range_out_of_order_is_refused():
    with pytest.raises(BadInput, match="min <= opt <= max"):
        resolve_shapes({"x": [[4], [2], [1]]})


@pytest.mark.parametrize(("written", "read"), [("batch", "batch"), ("?", None), (3, 3)])
def test_a_file_declares_its_axes(dense_onnx, written, read):
    path, _ = dense_onnx(batch=written)
    assert OnnxFile(path).dims == {"x": [read, 16]}
