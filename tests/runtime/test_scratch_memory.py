"""A context for one shape holds scratch memory for that shape, not for the profile's largest."""

import pytest
import torch
from torch import nn

from nbhelpers import TrtRunner, build_engine, cast, compare, export_onnx

pytestmark = pytest.mark.gpu
SHAPES = {"input": [(batch, 8, 64, 64) for batch in (1, 8, 256)]}


@pytest.fixture
def model():
    layers = [nn.Conv2d(8, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 8, 3)]
    return nn.Sequential(*layers).eval().requires_grad_(False)


@pytest.fixture
def plan(model, tmp_path):
    half = cast(model, torch.float16)
    return build_engine(export_onnx(half, images(2).half(), tmp_path / "m.onnx", SHAPES), SHAPES)


def images(batch):
    return torch.randn(batch, 8, 64, 64)


def test_a_context_for_a_small_batch_holds_little(model, plan):
    runner = TrtRunner(plan)
    context = runner.context(images(2).half().cuda())
    for _ in range(3):
        x = images(2)
        assert compare(context(x.half().cuda()), model(x))
    print("Scratch bytes:", context.scratch.numel(), "of", runner.engine.device_memory_size_v2)
    assert context.scratch.numel() < runner.engine.device_memory_size_v2 / 4


@pytest.mark.parametrize("specialize", [True, False])
def test_graphs_of_several_shapes_stay_right(model, plan, specialize):
    runner = TrtRunner(plan, cuda_graph=True, specialize=specialize)
    for batch in (2, 17, 1, 2, 17, 1):
        x = images(batch)
        assert compare(runner(x), model(x))
        assert runner.what_ran(x).cuda_graph
