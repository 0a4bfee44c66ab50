import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nbhelpers import NbhelpersError, compare
from nbhelpers.vision.rewrites import space_to_depth_stem


@given(
    channels=st.integers(1, 4),
    size=st.integers(1, 7),
    padding=st.integers(0, 3),
    sides=st.tuples(st.integers(8, 19), st.integers(8, 19)),
    bias=st.booleans(),
)
def test_space_to_depth_is_exact(channels, size, padding, sides, bias):
    model = nn.Sequential(nn.Conv2d(channels, 5, size, 2, padding, bias=bias)).double()
    x = torch.randn(2, channels, *sides).double()
    assert compare(space_to_depth_stem(model)(x), model(x), tolerance=1e-12)
    assert type(model[0]) is nn.Conv2d


@pytest.mark.parametrize("stem", [nn.Conv2d(3, 4, 3), nn.Conv2d(8, 4, 3, 2), nn.Linear(2, 2)])
def test_other_stems_are_refused(stem):
    with pytest.raises(NbhelpersError, match="stride 2"):
        space_to_depth_stem(nn.Sequential(stem))
