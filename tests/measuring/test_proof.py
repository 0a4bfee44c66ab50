import pytest
import torch
from torch import nn

from nbhelpers import compare
from nbhelpers.measuring.proof import what_ran
from nbhelpers.runtimes.baselines import best_torch_compile
from nbhelpers.runtimes.libraries import import_torch_tensorrt


def two_operators():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), torch.randn(1, 3, 8, 8)


def test_a_graph_with_no_engine_is_not_called_tensorrt():
    model, x = two_operators()
    proof = what_ran(torch.export.export(model, (x,)).module())
    assert (proof.backend, proof.engines) == ("eager", 0)
    assert proof.torch_ops == ("aten.conv2d", "aten.relu")


def test_torch_compile_counts_only_where_inductor_ran():
    model, x = two_operators()
    assert what_ran(torch.compile(model, backend="eager"), x).backend == "eager"
    assert repr(what_ran(best_torch_compile(model, x), x)) == "1 Inductor graph"


@pytest.mark.gpu
def test_engines_are_counted():
    model, x = (part.cuda() for part in two_operators())
    torch_tensorrt = import_torch_tensorrt()
    assert what_ran(torch_tensorrt.compile(model, inputs=[x])).backend == "eager"
    module = torch_tensorrt.compile(model, inputs=[x], min_block_size=1)
    assert repr(what_ran(module)) == "1 TensorRT engine"
    assert compare(module(x), model(x))
