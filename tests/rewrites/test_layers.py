"""Each layer that a rule inserts computes what it replaces, to FP64's rounding."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nbhelpers import NbhelpersError, compare
from trtkit.rewrites.layers.banded_conv import BandedConv
from trtkit.rewrites.layers.shortcuts import MergedConvs
from trtkit.rewrites.layers.splits import SplitChannels, SplitRows, SplitTaps
from trtkit.rewrites.layers.stems import PooledStem, SideBySideConv, SpaceToDepthConv

COLORS = st.integers(1, 4)
SIDES = st.tuples(st.integers(1, 9), st.integers(1, 9))


def assert_exact(actual, expected):
    compare(actual, expected, tolerance=1e-12).require()


def images(channels, height, width):
    return torch.randn(2, channels, height, width).double()


@given(
    channels=COLORS,
    size=st.integers(1, 7),
    stride=st.integers(2, 4),
    padding=st.integers(0, 3),
    sides=st.tuples(st.integers(8, 19), st.integers(8, 19)),
    bias=st.booleans(),
)
def test_space_to_depth_is_exact(channels, size, stride, padding, sides, bias):
    conv = nn.Conv2d(channels, 5, size, stride, padding, bias=bias).double()
    x = images(channels, *sides)
    assert_exact(SpaceToDepthConv(conv)(x), conv(x))


@given(channels=COLORS, sides=SIDES, bias=st.booleans())
def test_runs_of_four_pixels_are_exact(channels, sides, bias):
    conv = nn.Conv2d(channels, 5, 3, padding=1, bias=bias).double()
    x = images(channels, sides[0], 4 * sides[1])
    assert_exact(SideBySideConv(conv)(x), conv(x))


@given(channels=COLORS, cells=SIDES, bias=st.booleans())
def test_the_pooled_stem_is_exact(channels, cells, bias):
    conv = nn.Conv2d(channels, 8, 7, 2, 3, bias=bias).double()
    x = images(channels, 4 * cells[0], 4 * cells[1])
    assert_exact(PooledStem(conv)(x), F.max_pool2d(conv(x).relu(), 3, 2, 1))


def test_the_pooled_stem_refuses_a_part_of_a_cell():
    stem = PooledStem(nn.Conv2d(3, 8, 7, 2, 3).double())
    with pytest.raises(NbhelpersError, match="4 divides"):
        stem(images(3, 36, 42))


@pytest.mark.parametrize(("form", "size"), [(SplitTaps, 3), (SplitRows, 3), (SplitChannels, 1)])
@given(stride=st.integers(1, 3), sides=SIDES, bias=st.booleans())
def test_a_split_is_exact(form, size, stride, sides, bias):
    conv = nn.Conv2d(8, 6, size, stride, size // 2, bias=bias).double()
    x = images(8, *sides)
    assert_exact(form(conv)(x), conv(x))


@given(stride=st.integers(1, 3), sides=SIDES, biases=st.tuples(st.booleans(), st.booleans()))
def test_merged_convolutions_are_exact(stride, sides, biases):
    shortcut = nn.Conv2d(3, 6, 1, stride, bias=biases[0]).double()
    last = nn.Conv2d(5, 6, 1, bias=biases[1]).double()
    x = images(3, *sides)
    y = images(5, *shortcut(x).shape[2:])
    assert_exact(MergedConvs(shortcut, last)(x, y), shortcut(x) + last(y))


def test_a_kernel_too_long_for_its_pieces_is_refused():
    with pytest.raises(NbhelpersError, match="pieces of 48 frames"):
        BandedConv(nn.Conv1d(4, 4, 39, groups=4), piece=32)
