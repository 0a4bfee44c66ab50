"""On a CPU, every dynamic axis meets its maximum, but large ones do so apart."""

import pytest
import torch

from trtkit.export.inputs import ModelInputs

TEXTS = ((1, 4), (8, 64), (128, 512))


def shapes_across(examples, shapes):
    calls = ModelInputs(examples, shapes).across_the_range()
    return [[tuple(x.shape) for x in call] for _, call in calls]


def test_the_largest_batch_and_the_largest_length_are_checked_apart():
    examples = {"ids": torch.ones(8, 64), "mask": torch.ones(8, 64)}
    found = shapes_across(examples, {"ids": TEXTS, "mask": TEXTS})
    assert [(128, 4), (128, 4)] in found
    assert [(1, 512), (1, 512)] in found
    assert [(128, 512), (128, 512)] not in found


def test_a_batch_on_another_axis_moves_with_the_first():
    examples = {"x": torch.ones(8, 64), "state": torch.ones(2, 8)}
    found = shapes_across(examples, {"x": TEXTS, "state": ((2, 1), (2, 8), (2, 128))})
    assert [(128, 4), (2, 128)] in found
    assert [(1, 512), (2, 1)] in found


def test_a_small_joint_maximum_is_still_checked():
    found = shapes_across({"x": torch.ones(2, 8)}, {"x": ((1, 4), (2, 8), (16, 128))})
    assert [(16, 128)] in found


@pytest.mark.gpu
def test_a_gpu_meets_the_joint_maximum():
    found = shapes_across({"x": torch.ones(8, 64, device="cuda")}, {"x": TEXTS})
    assert [(128, 512)] in found
