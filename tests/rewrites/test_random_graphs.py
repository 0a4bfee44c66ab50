"""On random graphs, every rule gives the same answer or does not match.

The graphs share weights, read values twice, have odd sizes, and may have any axis dynamic. Rules
are applied without the check that `rewrite` makes, so that it cannot hide a wrong one.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from awkward_models import Does
from torch import nn

from nbhelpers import compare
from trtkit.rewrites.graph import Graph
from trtkit.rewrites.rules import INEXACT, RULES, apply_rules

WIDTH = 4


def read_twice(m, x):
    y = m.point(x)
    return y * m.scale - y.sin()


# Each step takes and returns (batch, WIDTH, height, width), with sides of at least 1.
STEPS = [
    lambda m, x: m.norm(m.square(x)).relu(),
    lambda m, x: m.square(x) + m.square(x.flip(3)) * m.scale,
    read_twice,
    lambda m, x: m.point(x) + m.other_point(x.cos()),
    lambda m, x: m.point(x) + m.other_point(x.mean(3, keepdim=True)),
    lambda m, x: m.strided(x),
    lambda m, x: F.max_pool2d(m.large(x).relu(), 3, 2, 1),
    lambda m, x: m.patch(F.pad(x, (1, 1, 1, 1))),
    lambda m, x: m.grouped(x) / m.scale,
    lambda m, x: m.depthwise(x),
    lambda m, x: m.depthwise(x[0])[None] + x,
    lambda m, x: m.along_time(x.flatten(2)).view_as(x),
    lambda m, x: m.along_time(x.mean(3).permute(2, 1, 0)).permute(2, 1, 0)[..., None] + x,
    lambda m, x: F.avg_pool2d(m.point(F.pad(x, (1, 0, 0, 1))), 2),
    lambda m, x: F.max_pool2d(F.pad(x, (0, 1, 1, 0)), 2),
    lambda m, x: x * m.point(x.mean((2, 3), keepdim=True)).sigmoid(),
    lambda m, x: F.silu(x) + F.gelu(x) * F.adaptive_avg_pool2d(x, 1),
    lambda m, x: x.transpose(0, 2),
    lambda m, x: (x + m.scale + m.scale.flip(0)).softmax(1),
]


def attend(m, x):
    return F.scaled_dot_product_attention(m.dense(x), x, x, x[..., None, :, 0] >= x[..., :1, :1])


def three_rows(m, x):
    y = m.dense(x)
    return y[:, 0], y[:, -1], (x @ x.mT).softmax(-1)[:, :, 0]


# Each end takes (batch, height, width, WIDTH), and reads only a part of what it computes.
ENDS = [
    lambda m, x: m.dense(x),
    lambda m, x: F.layer_norm(m.dense(x) + x, (WIDTH,))[:, :, -1],
    lambda m, x: m.dense(attend(m, x))[:, :, 0],
    lambda m, x: m.dense(x).reshape(x.shape[0], -1, WIDTH)[:, 0],
    lambda m, x: m.dense(F.pad(x, (0, 0, 0, -x.shape[2] % 4))).reshape(-1, 4, WIDTH)[:, 0].sum(0),
    lambda m, x: (m.dense(x) * x.sum(2, keepdim=True)).transpose(1, 2)[:, :1],
    three_rows,
]


def random_model(draw):
    def conv(size, *settings, **options):
        return nn.Conv2d(WIDTH, WIDTH, size, *settings, bias=draw.random() < 0.5, **options)

    steps = draw.sample(STEPS, 4)
    end = draw.choice(ENDS)

    def forward(m, x, _):
        for step in steps:
            x = step(m, x)
        return end(m, x.permute(0, 2, 3, 1))

    norm = nn.BatchNorm2d(WIDTH)
    for values in (norm.running_mean, norm.running_var, norm.weight.data):
        values.uniform_(0.5, 2)
    return Does(
        forward,
        square=conv(3, 1, 1),
        point=conv(1),
        other_point=conv(1),
        strided=conv(draw.randint(1, 5), draw.randint(2, 3), 2),
        large=conv(7, 2, 3),
        patch=conv(2, 2),
        grouped=conv(3, 1, 1, groups=2),
        depthwise=conv(5, 1, 2, groups=WIDTH),
        along_time=nn.Conv1d(WIDTH, WIDTH, 5, padding=2, groups=WIDTH),
        dense=nn.Linear(WIDTH, WIDTH),
        norm=norm,
        scale=torch.rand(WIDTH, 1, 1) + 0.5,
    ).double()


@pytest.mark.parametrize("seed", range(12))
def test_every_rule_keeps_the_answers_or_does_not_match(seed):
    draw = random.Random(seed)
    model = random_model(draw)
    shape = [draw.choice([2, 3, 8]), WIDTH, draw.choice([12, 13, 16]), draw.choice([11, 12, 16])]
    larger = list(shape)
    axis = draw.choice([None, 0, 2, 3])
    if axis is not None:
        # The tracer assumes that a size which is 1 in the example stays 1, so start well above.
        shape[axis] += 24
        larger[axis] = shape[axis] + draw.choice([3, 8, 13])
    ranges = {} if axis is None else {"x": [shape, shape, larger]}
    graph = Graph(model, torch.randn(shape).double(), ranges)
    for x in (torch.randn(shape).double(), torch.randn(larger).double()):
        expected = model(x)
        for rules in ([], *([name] for name in RULES), list(RULES)):
            rewritten, applied = apply_rules(graph, rules)
            if applied or not rules:
                is_exact = set(applied).isdisjoint(INEXACT)
                found = compare(rewritten(x), expected, tolerance=1e-8 if is_exact else 1e-2)
                assert found, (applied, x.shape, found)
