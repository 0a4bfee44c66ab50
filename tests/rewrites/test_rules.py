"""Each rule matches on the graph, keeps the function, and leaves alone what only looks alike."""

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from awkward_models import Does
from torch import nn

from nbhelpers import NbhelpersError, OrtRunner, compare, count, export_onnx, rewrite
from trtkit.export.calls import Flat
from trtkit.rewrites.graph import Graph, Step
from trtkit.rewrites.nodes import aten
from trtkit.rewrites.rules import INEXACT, RULES, apply_rules, matching

Conv = nn.Conv2d
Chain = nn.Sequential


def frozen_norm(channels):
    norm = torchvision.ops.FrozenBatchNorm2d(channels)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    return norm


def attend(mask):
    return lambda m, x, _: F.scaled_dot_product_attention(x, m.dense(x), x, mask(x))


def two_biases(m, x, _):
    scores = (x @ x.mT + m.first).view(2, 2, 3, 8, 8) + m.second
    return scores.view(4, 3, 8, 8).softmax(-1)


def first_token(m, x, _):
    return m.dense(x + F.scaled_dot_product_attention(m.dense(x), x, x)).relu()[:, :, 0]


def one_query(m, x, _):
    return F.scaled_dot_product_attention(x[:, :, :1], x, x, x[:, :1, None, :, 0] > -1)


def first_and_all_tokens(m, x, _):
    y = m.dense(x)
    return y[:, :, 0], y.sum(2)


def less_its_complex_mean(m, x, _):
    z = torch.fft.fft2(x)
    return (z - z.mean((2, 3), keepdim=True)).abs()


def tokens(step, **layers):
    return Does(step, dense=nn.Linear(16, 16), **layers), (4, 3, 8, 16)


def gated(gate, side):
    return Does(lambda m, x, _: x * gate(x)), (2, 8, side, side + 2)


MATCHES = [
    ("stem", lambda: (Conv(3, 8, 3, 2, 1), (2, 3, 17, 21))),
    ("stem", lambda: (Conv(1, 8, 7, 4, 2), (2, 1, 30, 23))),
    ("stem", lambda: (Conv(3, 8, 3, 1, 1, bias=False), (2, 3, 8, 12))),
    (
        "stem",
        lambda: (
            Chain(Conv(3, 8, 7, 2, 3), frozen_norm(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
            (2, 3, 16, 24),
        ),
    ),
    ("groups", lambda: (Conv(48, 96, 3, 2, 1, groups=12), (2, 48, 7, 7))),
    ("patches", lambda: (Conv(3, 8, 4, 4), (2, 3, 8, 12))),
    ("patches", lambda: (Conv(8, 8, (2, 3), (2, 3)), (2, 8, 8, 12))),
    ("whole input", lambda: (Conv(8, 16, 5), (2, 8, 5, 5))),
    ("pointwise", lambda: (Conv(8, 16, 1), (2, 8, 3, 5))),
    ("pools", lambda: (nn.MaxPool2d(2), (2, 8, 7, 9))),
    ("pools", lambda: (Chain(Conv(8, 4, 1), nn.AvgPool2d(2)), (2, 8, 6, 9))),
    ("depthwise", lambda: (Conv(8, 8, 7, 1, 3, groups=8), (2, 8, 7, 9))),
    ("depthwise", lambda: (Conv(8, 8, 5, 2, 2, groups=8), (2, 8, 14, 14))),
    ("depthwise", lambda: (nn.Conv1d(8, 8, 11, 2, 5, groups=8), (2, 8, 75))),
    (
        "shortcuts",
        lambda: (
            Does(
                lambda m, x, _: m.a(x[:, :, ::2, ::2].sin()) + m.b(x),
                a=Conv(8, 4, 1),
                b=Conv(8, 4, 1, 2),
            ),
            (2, 8, 7, 7),
        ),
    ),
    ("split rows", lambda: (Conv(128, 8, 3, 2, 1), (1, 128, 7, 7))),
    ("split taps", lambda: (Conv(256, 8, 3, 1, 1), (1, 256, 5, 7))),
    ("split channels", lambda: (Conv(1024, 8, 1), (1, 1024, 3, 3))),
    ("means", lambda: gated(lambda x: x.mean((2, 3), keepdim=True), 7)),
    ("means", lambda: gated(lambda x: x.mean((-1, -2))[..., None, None], 40)),
    ("means", lambda: gated(lambda x: F.adaptive_avg_pool2d(x, 1), 90)),
    ("tanh SiLU", lambda: (nn.SiLU(), (4, 16))),
    ("tanh SiLU", lambda: gated(torch.sigmoid, 7)),
    ("tanh GELU", lambda: (nn.GELU(), (4, 16))),
    ("attention", lambda: tokens(attend(lambda x: torch.ones(8, 8, dtype=torch.bool)))),
    (
        "attention",
        lambda: tokens(two_biases, first=torch.randn(3, 8, 8), second=torch.randn(2, 1, 8, 8)),
    ),
    ("added masks", lambda: tokens(attend(lambda x: x[:, :1, None, :, 0] > -1))),
    ("unread", lambda: tokens(first_token)),
]
LOOKALIKES = [
    ("stem", lambda: (Conv(3, 8, 3, 2, 2, dilation=2), (2, 3, 16, 16))),
    ("stem", lambda: (Conv(8, 4, 3, 2), (2, 8, 16, 16))),
    ("split rows", lambda: (Conv(64, 8, 3, 1, 1), (1, 64, 5, 7))),  # too narrow
    ("split rows", lambda: (Conv(256, 8, 3, 1, 1, groups=2), (1, 256, 5, 7))),
    ("split taps", lambda: (Conv(256, 8, 3, 1, 2), (1, 256, 5, 7))),  # padded to grow
    ("split channels", lambda: (Conv(1026, 8, 1), (1, 1026, 3, 3))),  # 4 does not divide them
    ("patches", lambda: (Conv(3, 8, 4, 4, padding=1), (2, 3, 8, 12))),
    ("means", lambda: gated(lambda x: x.mean((1, 2), keepdim=True), 7)),
    ("means", lambda: gated(lambda x: F.adaptive_avg_pool2d(x, (1, 9)), 7)),
    ("tanh SiLU", lambda: gated(lambda x: x.sigmoid().log(), 7)),
    ("pools", lambda: (nn.MaxPool2d(2, ceil_mode=True), (2, 8, 7, 9))),
    ("attention", lambda: tokens(attend(lambda x: torch.ones(8, 8, dtype=torch.bool).tril()))),
    ("added masks", lambda: tokens(one_query)),
    ("unread", lambda: tokens(lambda m, x, _: m.dense(x).softmax(2)[:, :, 0])),
    ("unread", lambda: tokens(first_and_all_tokens)),
]


def test_every_rule_has_a_case():
    assert {name for name, _ in MATCHES} == set(RULES)


@pytest.mark.parametrize(("name", "make"), MATCHES)
def test_a_rule_keeps_the_function_and_exports(name, make, tmp_path):
    model, shape = make()
    x, other = torch.randn(2, *shape)
    rewritten, applied = apply_rules(Graph(model.eval(), x, {}), [name])
    assert applied == [name]
    limit = 1e-3 if name in INEXACT else 1e-5
    compare(rewritten(other), model(other), limit).require()
    exported = OrtRunner(export_onnx(rewritten, x, tmp_path / "m.onnx", check=False))
    compare(exported(other), model(other), limit).require()


@pytest.mark.parametrize(("name", "make"), LOOKALIKES)
def test_a_rule_leaves_alone_what_it_would_change(name, make):
    model, shape = make()
    assert name not in matching(Graph(model.eval(), torch.randn(shape), {}))


def hugging_face_vit():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "image_size": 64}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.ViTForImageClassification(config)


def small_regnet():
    blocks = torchvision.models.regnet.BlockParams([1], [32], [8], [1.0], [2], se_ratio=0.25)
    return torchvision.models.RegNet(blocks, num_classes=16)


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (
            lambda: timm.create_model("test_vit", img_size=64, depth=2),
            {"patches", "unread", "tanh GELU"},
        ),
        (hugging_face_vit, {"patches", "unread", "tanh GELU"}),
        (small_regnet, {"stem", "groups", "shortcuts", "means"}),
    ],
    ids=["timm", "transformers", "torchvision"],
)
def test_rules_reach_every_library_and_hold_over_a_range(make, found):
    model = make().eval()
    x = torch.randn(2, 3, 64, 64)
    other = torch.randn(3, 3, 64, 64)
    model = Flat(model, x)
    shapes = {"input_0": [(n, 3, 64, 64) for n in (1, 2, 4)]}
    graph = Graph(model, x, shapes)
    assert found <= set(matching(graph))
    rewritten, _ = apply_rules(graph, [name for name in RULES if name not in INEXACT])
    compare(rewritten(other), model(other), 1e-4).require()


def test_unread_work_is_really_left_out():
    model, shape = tokens(first_token)
    x = torch.randn(shape)
    assert count(rewrite(model, x, ["unread"]), x).macs == count(model, x).macs // 8


def test_an_unknown_rule_is_named():
    with pytest.raises(NbhelpersError, match="no rule 'magic'"):
        rewrite(nn.ReLU().eval(), torch.ones(2), ["magic"])


def drop_dense(graph, node):
    return node.target is aten.linear.default and graph.put(node, nn.Identity(), node.args[0])


@pytest.mark.parametrize("fault", [drop_dense, lambda graph, node: 1 / 0], ids=["wrong", "crashes"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_faulty_rule_is_left_out_and_the_others_are_applied(fault, device, monkeypatch):
    monkeypatch.setitem(RULES, "faulty", fault)
    model = Chain(nn.Linear(16, 16), nn.GELU()).eval().to(device, torch.float16)
    x = torch.randn(4, 16).to(device, torch.float16)
    with pytest.warns(UserWarning, match="'faulty' was left out"):
        rewritten = rewrite(model, x, ["faulty", "tanh GELU"])
    assert "approximate = 'tanh'" in rewritten.code
    assert compare(rewritten(x), model(x))


def test_a_rule_that_overflows_only_in_fp16_is_left_out(monkeypatch):
    def scale_up_and_down(graph, node):
        conv = graph.conv(node)
        if conv is None:
            return False
        step = Step(lambda x, weight: F.conv2d(x, weight) / 2**14, weight=conv.weight * 2**14)
        return graph.put(node, step, node.args[0])

    monkeypatch.setitem(RULES, "faulty", scale_up_and_down)
    model = Conv(4, 4, 3, bias=False).eval()
    x = 20 * torch.randn(1, 4, 8, 8)
    assert str(rewrite(model, x, ["faulty"])) != str(rewrite(model, x, []))
    with pytest.warns(UserWarning, match="'faulty' was left out.*(inf|finite)"):
        rewrite(model.half(), x.half(), ["faulty"])


def test_a_rewrite_is_held_to_its_range():
    model = Does(lambda _, x, y: x * 2 if x.shape[0] > 5 else x + 1)
    with pytest.raises(NbhelpersError, match=r"cannot be rewritten.*holds at 1 to 5\."):
        rewrite(model, torch.randn(2, 8), [], {"x": [(n, 8) for n in (1, 2, 8)]})


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, _: x.transpose(1, 2).contiguous().as_strided((2, 3, 4), (24, 4, 1)) * 1,
        lambda m, x, _: torch.view_as_complex(x.permute(0, 2, 3, 1).contiguous()).abs(),
        lambda m, x, _: F.batch_norm(
            m.conv(x), m.ones, m.ones, x.mean((0, 2, 3)), x.amax((0, 2, 3))
        ),
        lambda m, x, _: m.conv(x[0]) * m.ones.view(1, 2, 1, 1),
        less_its_complex_mean,
        lambda m, x, _: (x.half() + m.bias + m.bias.T).softmax(-1, dtype=torch.float32) @ x,
    ],
    ids=["strides", "complex view", "computed norm", "no batch", "complex mean", "softmax's type"],
)
def test_the_graph_keeps_what_is_easily_lost(step):
    layers = {"conv": Conv(2, 2, 5, 1, 2, groups=2), "bias": torch.randn(6, 6).half()}
    model = Does(step, ones=torch.ones(2), **layers)
    x = torch.randn(2, 2, 6, 6)
    rewritten, _ = apply_rules(Graph(model, x, {}), list(RULES))
    compare(rewritten(x), model(x)).require()
