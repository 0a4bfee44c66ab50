"""One function flattens whatever a model takes or returns."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from trtkit.measure.tensors import tensors_in


@dataclass
class Output:
    boxes: object
    scores: object


def test_tensors_come_in_order_and_all_else_is_left_out():
    a, b, c, d = torch.arange(4)
    found = tensors_in({"z": a, "y": (None, [b, "text"]), "x": Output(c, {"w": d}), "v": Output})
    assert [int(x) for x in found] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(3)[::-1],
        np.arange(1)[::-1],
        np.arange(3, dtype=">f4"),
        np.broadcast_to(np.ones(1), 3),
        np.array(2.0),
    ],
)
def test_any_array_of_numbers_becomes_a_tensor(array):
    (tensor,) = tensors_in(array)
    assert tensor.tolist() == array.tolist()
