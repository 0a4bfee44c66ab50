import pytest
import torch
import torch._inductor.config
from torch import nn

from nbhelpers import TrtRunner, build_engine, compare, new_network
from trtkit.measure.introspect import _watch, what_ran
from trtkit.runtime.baselines import best_torch_compile
from trtkit.runtime.libraries import import_torch_tensorrt


def two_operators():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), torch.randn(1, 3, 8, 8)


def test_a_graph_with_no_engine_is_not_called_tensorrt():
    model, x = two_operators()
    info = what_ran(torch.export.export(model, (x,)).module())
    assert info.backend == "eager"
    assert info.engines == 0
    assert info.torch_ops == ("aten.conv2d", "aten.relu")


# One matmul needs no C++ kernel, and so no test of the compiler's vector instructions.
@torch._inductor.config.patch({"cpp.vec_isa_ok": True})
def test_torch_compile_counts_only_where_inductor_ran():
    model = nn.Linear(4, 4).eval()
    x = torch.randn(2, 4)
    assert what_ran(torch.compile(model, backend="eager"), x).backend == "eager"
    assert repr(what_ran(best_torch_compile(model, x), x)) == "1 Inductor graph"


@pytest.mark.builder
def test_tensorrts_own_methods_are_seen():
    builder, _ = new_network()
    calls = _watch(lambda: builder.create_optimization_profile(), ())
    assert [n for name, n in calls.items() if name.endswith(".create_optimization_profile")] == [1]


@pytest.mark.gpu
def test_a_bare_context_counts_as_an_engine(dense_onnx):
    context = TrtRunner(build_engine(dense_onnx(batch=4)[0])).context()
    assert what_ran(lambda x: context(x), torch.randn(4, 16, device="cuda")).engines == 1


@pytest.mark.gpu
def test_engines_are_counted():
    model, x = (part.cuda() for part in two_operators())
    torch_tensorrt = import_torch_tensorrt()
    assert what_ran(torch_tensorrt.compile(model, inputs=[x])).backend == "eager"
    module = torch_tensorrt.compile(model, inputs=[x], min_block_size=1)
    assert repr(what_ran(module)) == "1 TensorRT engine"
    assert compare(module(x), model(x))
