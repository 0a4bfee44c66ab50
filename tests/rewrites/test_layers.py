import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from nbhelpers.vision.rewrites import (
    merge_shortcuts,
    pooled_stem,
    rewrite_for,
    space_to_depth_stem,
    split_channels,
    split_rows,
    split_taps,
)
from torch import nn

from nbhelpers import NbhelpersError, compare
from trtkit.rewrites.layers.shortcuts import MergedConvs
from trtkit.rewrites.layers.splits import SplitChannels, SplitRows, SplitTaps


def lively(model):
    """Give every batch norm statistics and a scale. timm starts a block's last scale at zero."""
    model = model.double()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight, std=0.5)
            nn.init.normal_(norm.bias)
    model(torch.randn(4, 3, 32, 32).double() + 1)
    return model


def timm_resnet():
    return timm.models.ResNet(timm.models.resnet.Bottleneck, (1, 1, 1, 1))


def torchvision_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1])


def how_many(kind, model):
    return sum(isinstance(module, kind) for module in model.modules())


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
    model = lively(make())
    rewritten, x = pooled_stem(model), torch.randn(2, 3, 36, 44).double()
    assert compare(rewritten(x), model.eval()(x), tolerance=1e-12)
    with pytest.raises(NbhelpersError, match="4 divides"):
        rewritten(x[..., :42])


def test_a_deep_stem_is_not_pooled():
    with pytest.raises(NbhelpersError, match="ResNet's stem"):
        pooled_stem(timm.models.resnet10t())


@pytest.mark.parametrize(
    ("split", "size", "form"),
    [(split_taps, 3, SplitTaps), (split_rows, 3, SplitRows), (split_channels, 1, SplitChannels)],
)
@given(
    stride=st.integers(1, 3),
    sides=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    bias=st.booleans(),
)
def test_a_split_is_exact_and_leaves_other_convolutions(split, size, form, stride, sides, bias):
    model = nn.Sequential(
        nn.Conv2d(4, 8, size, padding=size // 2),  # too narrow
        nn.Conv2d(8, 8, size, stride, size // 2, bias=bias),
        nn.Conv2d(8, 8, size, padding=size // 2, groups=2),
        nn.Conv2d(8, 2, size, padding=2),
    ).double()
    rewritten, x = split(model, 8), torch.randn(2, 4, *sides).double()
    assert [type(layer) for layer in rewritten] == [nn.Conv2d, form, nn.Conv2d, nn.Conv2d]
    assert compare(rewritten(x), model(x), tolerance=1e-12)


def test_channels_that_do_not_divide_are_not_split():
    assert type(split_channels(nn.Sequential(nn.Conv2d(10, 2, 1)), 8)[0]) is nn.Conv2d


@pytest.mark.parametrize("make", [timm_resnet, torchvision_resnet])
def test_merged_shortcuts_are_exact(make):
    model, x = lively(make()), torch.randn(2, 3, 35, 44).double()
    merged = merge_shortcuts(model)
    assert model.training
    assert (how_many(MergedConvs, merged), how_many(nn.BatchNorm2d, merged)) == (4, 0)
    assert compare(merged(x), model.eval()(x), tolerance=1e-12)


class TwoConvs(nn.Module):
    def __init__(self, join, outputs=3):
        super().__init__()
        self.a, self.b, self.join = nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, outputs, 1), join

    def forward(self, x):
        return self.join(self.a, self.b, x.clone())


@pytest.mark.parametrize(
    ("join", "outputs", "merges"),
    [
        (lambda a, b, x: a(x) + b(x), 3, 1),
        (lambda a, b, x: a(x) + b(x), 1, 0),  # broadcast
        (lambda a, b, x: a(x) + b(x.relu_()), 3, 0),  # the first input changes in between
        (lambda a, b, x: (y := a(x)) + b(y), 3, 0),  # the first output has another reader
        (lambda a, b, x: a(x) * b(x) + 1, 3, 0),
    ],
)
def test_only_a_plain_sum_is_merged(join, outputs, merges):
    model, x = TwoConvs(join, outputs).double(), torch.randn(2, 3, 4, 4).double()
    merged = merge_shortcuts(model)
    assert how_many(MergedConvs, merged) == merges
    assert compare(merged(x), model(x), tolerance=1e-12)


def test_a_model_that_cannot_be_traced_is_not_merged():
    with pytest.raises(NbhelpersError, match=r"torch\.fx traces"):
        merge_shortcuts(TwoConvs(lambda a, b, x: a(x) if x.sum() > 0 else b(x)))


@pytest.mark.parametrize(("batches", "split"), [([1], True), ([2], False), ([1, 2], False)])
def test_rewrites_compose_and_only_batch_1_is_split(batches, split):
    model, x = lively(timm_resnet()).eval(), torch.randn(1, 3, 32, 32).double()
    rewritten = rewrite_for(model, *[(n, 3, 32, 32) for n in batches])
    assert how_many(MergedConvs, rewritten) == 4
    assert [how_many(form, rewritten) > 0 for form in (SplitRows, SplitChannels)] == [split] * 2
    assert compare(rewritten(x), model(x), tolerance=1e-12)
    with pytest.raises(NbhelpersError, match="4 divides"):
        rewritten(x[..., :30])


def test_a_shared_batch_norm_is_folded_once_for_each_call():
    model, x = TwoConvs(lambda a, b, x: a(x) + a(x.flip(3))), torch.randn(2, 3, 4, 4).double()
    model.a = nn.Sequential(model.a, nn.BatchNorm2d(3))
    merged = merge_shortcuts(lively(model).eval())
    assert how_many(nn.BatchNorm2d, merged) == 0
    assert compare(merged(x), model(x), tolerance=1e-12)


def hooked():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1))
    for conv in model:
        conv.register_forward_hook(lambda layer, inputs, output: -output)
    return model


@pytest.mark.parametrize(
    ("rewrite", "make"),
    [
        (pooled_stem, lambda: timm.create_model("resnet18", features_only=True)),
        (space_to_depth_stem, hooked),
        (lambda model: split_rows(model, 8), hooked),
        (merge_shortcuts, lambda: TwoConvs(lambda a, b, x: [y := x[..., :1, :1], a(x) + b(y)][1])),
    ],
)
def test_a_rewrite_that_would_change_the_answers_is_left_out(rewrite, make):
    model, x = make().eval(), torch.randn(2, 3, 32, 32)
    with pytest.warns(UserWarning, match="was left out"):
        rewritten = rewrite(model)
    assert rewritten is not model
    assert compare(rewritten(x), model(x), tolerance=0)
