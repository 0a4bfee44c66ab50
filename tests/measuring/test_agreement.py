import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbhelpers import NbhelpersError, compare


@given(rows=st.integers(1, 2000), scale=st.sampled_from([1e-12, 1.0, 1e12]), data=st.data())
def test_one_wrong_row_is_caught_at_any_size_and_scale(rows, scale, data):
    expected = (torch.rand(rows, 10) + 1) * scale
    actual = expected * 1.001
    assert compare(actual, expected)
    actual[data.draw(st.integers(0, rows - 1))] *= 1.1
    assert not compare(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "said"),
    [
        (torch.tensor([float("nan")]), torch.tensor([1.0]), "NaN"),
        (torch.tensor([float("nan")]), torch.tensor([float("nan")]), "NaN"),
        (torch.ones(1, 3), torch.ones(2, 3), "shape"),
        (torch.ones(2), torch.zeros(2), "relative error"),
        (torch.tensor([1000, 2]), torch.tensor([1001, 2]), "whole numbers"),
        ((torch.ones(2),), (torch.ones(2), torch.ones(2)), "1 outputs"),
        (None, torch.ones(2), "0 outputs"),
        ({"a": torch.ones(2)}, {"b": torch.ones(2)}, "keys"),
        (["a cat"], ["a hat"], "'a cat' where 'a hat'"),
    ],
)
def test_differences_are_named(actual, expected, said):
    with pytest.raises(AssertionError, match=said):
        compare(actual, expected).require()


def test_arrays_dict_order_and_matching_infinities_agree():
    masked = torch.tensor([1.0, -torch.inf])
    assert compare({"b": masked, "a": np.ones(2)}, {"a": torch.ones(2), "b": masked})


def test_an_empty_reference_is_refused():
    with pytest.raises(NbhelpersError, match="nothing to compare"):
        compare(torch.ones(0), torch.ones(0))


def test_rms_norm_overflow_gives_zeros_and_is_caught():
    def rms_norm(x, wide):
        return (x.to(wide) * x.to(wide).square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    x = 300 + torch.randn(4, 64)
    expected, overflowed = rms_norm(x, torch.float32), rms_norm(x.half(), torch.float16)
    assert overflowed.count_nonzero() == 0
    assert not compare(overflowed, expected)
    assert compare(rms_norm(x.half(), torch.float32), expected)
