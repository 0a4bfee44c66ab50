"""The rules for convolutional networks are exact on whole models, and match only where they may."""

import pytest
import timm
import torch
import torchvision
from awkward_models import Does
from torch import nn

from nbhelpers import compare
from trtkit.rewrites.graph import Graph
from trtkit.rewrites.layers.shortcuts import MergedConvs
from trtkit.rewrites.layers.splits import SplitChannels, SplitRows
from trtkit.rewrites.layers.stems import PooledStem
from trtkit.rewrites.nodes import aten
from trtkit.rewrites.rules import apply_rules

RESNET_RULES = ["stem", "shortcuts", "split rows", "split channels"]


def lively(model):
    """Give every batch norm statistics and a scale. timm starts a block's last scale at zero."""
    model = model.double().train()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight, std=0.5)
            nn.init.normal_(norm.bias)
    model(torch.randn(4, 3, 32, 32).double() + 1)
    return model.eval()


def timm_resnet():
    return timm.models.ResNet(timm.models.resnet.Bottleneck, (1, 1, 1, 1))


def torchvision_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1])


def how_many(kind, model):
    return sum(isinstance(module, kind) for module in model.modules())


def batch_norms(module):
    norm = aten._native_batch_norm_legit_no_training.default
    return module.graph.find_nodes(op="call_function", target=norm)


def rewritten_exactly(model, shape, rules):
    """Apply rules with no check of their own, and compare on other values than were traced."""
    x, other = torch.randn(2, *shape).double()
    rewritten, _ = apply_rules(Graph(model, x, {}), rules)
    compare(rewritten(other), model(other), tolerance=1e-12).require()
    return rewritten


@pytest.mark.parametrize(("make", "batch"), [(timm_resnet, 1), (torchvision_resnet, 2)])
def test_the_rules_compose_and_only_batch_1_is_split(make, batch):
    rewritten = rewritten_exactly(lively(make()), (batch, 3, 36, 44), RESNET_RULES)
    assert not batch_norms(rewritten)
    assert how_many(PooledStem, rewritten) == 1
    assert how_many(MergedConvs, rewritten) == 4
    assert how_many(SplitRows, rewritten) == (3 if batch == 1 else 0)
    assert how_many(SplitChannels, rewritten) == (2 if batch == 1 else 0)


def test_sides_that_4_does_not_divide_get_no_pooled_stem():
    stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    rewritten = rewritten_exactly(stem.double().eval(), (2, 3, 35, 44), ["stem"])
    assert how_many(PooledStem, rewritten) == 0


def read_twice(m, x, _):
    y = m.a(x)
    return y + m.b(y)


def changed_in_between(m, x, _):
    x = x.clone()
    return m.a(x) + m.b(x.relu_())


@pytest.mark.parametrize(
    ("join", "outputs", "merges"),
    [
        (lambda m, x, _: m.a(x) + m.b(x), 3, 1),
        (changed_in_between, 3, 1),
        (lambda m, x, _: m.a(x) + m.b(x), 1, 0),  # broadcast over the channels
        (lambda m, x, _: m.a(x) + m.b(x[..., :1, :1]), 3, 0),  # and over the pixels
        (read_twice, 3, 0),
        (lambda m, x, _: m.a(x) * m.b(x) + 1, 3, 0),
    ],
)
def test_only_a_plain_sum_is_merged(join, outputs, merges):
    model = Does(join, a=nn.Conv2d(3, 3, 1, bias=False), b=nn.Conv2d(3, outputs, 1)).double()
    rewritten = rewritten_exactly(model, (2, 3, 4, 4), ["shortcuts"])
    assert how_many(MergedConvs, rewritten) == merges


def test_a_shared_batch_norm_is_folded_once_for_each_call():
    block = lively(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))
    model = Does(lambda m, x, _: m.block(x) + m.block(x.flip(3)), block=block)
    assert not batch_norms(rewritten_exactly(model, (2, 3, 4, 4), ["shortcuts"]))


def test_a_hook_on_a_convolution_is_kept():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1)).double().eval()
    model[0].register_forward_hook(lambda layer, inputs, output: -output)
    rewritten_exactly(model, (2, 3, 8, 8), ["stem"])
