"""The `torch.compile` baseline on a GPU."""

import pytest
import torch

from nbhelpers import compare
from trtkit.measure.introspect import what_ran
from trtkit.runtime.baselines import best_torch_compile


@pytest.mark.gpu
@pytest.mark.parametrize("autotune", [False, True])
def test_the_baseline_is_right_and_leaves_cudnn_as_it_was(monkeypatch, autotune):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", autotune)
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.ReLU()).eval().cuda()
    example, other = torch.randn(2, 1, 8, 16, 16, device="cuda")

    compiled = best_torch_compile(model, example)

    assert torch.backends.cudnn.benchmark is autotune
    assert compare(compiled(other), model(other))
    assert repr(what_ran(compiled, other)) == "1 Inductor graph, CUDA graph"
