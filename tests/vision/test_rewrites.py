import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nbhelpers import NbhelpersError, compare
from nbhelpers.vision.rewrites import TapsFirstConv, pooled_stem, space_to_depth_stem, taps_first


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


@pytest.mark.parametrize("make", [timm.models.resnet18, torchvision.models.resnet18])
def test_the_pooled_stem_is_exact(make):
    model = make().double()
    model(torch.randn(4, 3, 32, 32).double() + 1)  # gives batch norm some statistics
    for parameter in model.bn1.parameters():
        nn.init.normal_(parameter)
    for name, parameter in model.named_parameters():
        if name.endswith("bn2.weight"):  # timm starts these at zero
            nn.init.ones_(parameter)
    rewritten, x = pooled_stem(model), torch.randn(2, 3, 36, 44).double()
    assert compare(rewritten(x), model.eval()(x), tolerance=1e-12)
    with pytest.raises(NbhelpersError, match="4 divides"):
        rewritten(x[..., :42])


def test_a_deep_stem_is_not_pooled():
    with pytest.raises(NbhelpersError, match="ResNet's stem"):
        pooled_stem(timm.models.resnet10t())


@given(stride=st.integers(1, 3), sides=st.tuples(st.integers(1, 9), st.integers(1, 9)))
def test_taps_first_is_exact_and_leaves_other_convolutions(stride, sides):
    model = nn.Sequential(nn.Conv2d(4, 5, 3, stride, 1, bias=False), nn.Conv2d(5, 2, 3, 1, 1))
    rewritten, x = taps_first(model.double(), 4), torch.randn(2, 4, *sides).double()
    assert [type(layer) for layer in rewritten] == [TapsFirstConv, nn.Conv2d]
    assert compare(rewritten(x), model(x), tolerance=1e-12)
