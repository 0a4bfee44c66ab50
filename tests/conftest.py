import copy
import gc
import os
import shlex
import typing
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import settings
from onnx import TensorProto, helper, numpy_helper

from nbhelpers.course.cli import main

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("NBHELPERS_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_warm_up(request, monkeypatch):
    """A warm-up steadies a time, which no test on the CPU asserts. test_timing.py keeps it."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("trtkit.measure.timing.WARM_UP_SECONDS", 0)


@pytest.fixture(autouse=True, scope="session")
def exporters_tables_are_built_once():
    """PyTorch lists its operators and their translations anew for each export.

    These three patches of its private parts save 0.3 s of each of the tests' hundreds of exports:
    export/test_validate.py takes 8 s with them and 27 s without. If a release of PyTorch breaks
    one, delete it: the tests only become slower.

    The notebooks, and commands in a process of their own, run the exporter as it comes.
    """
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    built = cache(ONNXRegistry.from_torchlib)

    def own_copy(opset_version):  # an export may add translations of its own
        registry = copy.copy(built(opset_version))
        registry.functions = {name: list(ways) for name, ways in registry.functions.items()}
        return registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(own_copy))
        patch.setattr(utils, "_materialize_cpp_cia_ops", cache(utils._materialize_cpp_cia_ops))
        # One annotation there is evaluated thousands of times an export, and typing's is cached.
        patch.setattr(torch._ops, "Callable", typing.Callable)
        yield


@pytest.fixture(autouse=True, scope="session")
def libraries_are_not_searched_for_garbage():
    """Each full collection would otherwise walk all that the test files have imported."""
    gc.freeze()
    gc.set_threshold(20_000)  # tracing makes many short-lived objects


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in an empty folder; return its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), "".join(capsys.readouterr()))


@pytest.fixture
def eval_data():
    if "NBHELPERS_EVAL_DATA" not in os.environ:
        pytest.skip("NBHELPERS_EVAL_DATA does not name a folder of evaluation data")
    return Path(os.environ["NBHELPERS_EVAL_DATA"])


@pytest.fixture
def dense_onnx(tmp_path):
    """Write y = x @ W as ONNX, and return its path and W."""

    def make(seed=0, batch="batch", dtype=np.float32, width=16, **save_options):
        weight = np.random.RandomState(seed).randn(width, width).astype(dtype)
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            [helper.make_node("MatMul", ["x", "w"], ["y"], name="product")],
            "dense",
            [helper.make_tensor_value_info("x", kind, [batch, width])],
            [helper.make_tensor_value_info("y", kind, [batch, width])],
            [numpy_helper.from_array(weight, "w")],
        )
        return save_graph(graph, tmp_path / "dense.onnx", **save_options), torch.tensor(weight)

    return make


@pytest.fixture
def vendor_onnx(tmp_path):
    node = helper.make_node("SecretSauce", ["x"], ["y"], name="mystery", domain="com.vendor")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
    return save_graph(helper.make_graph([node], "vendor", [x], [y]), tmp_path / "vendor.onnx")


def save_graph(graph, path, **options):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.vendor", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, **options)
    return path


class Scorer(torch.nn.Module):
    """Two inputs, one of them integers, and a dict of two outputs."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, 16)
        self.dense = torch.nn.Linear(16, 4)

    def forward(self, tokens, weights):
        hidden = self.embed(tokens) * weights[..., None]
        return {"scores": self.dense(hidden.sum(1)), "hidden": hidden}


@pytest.fixture
def scorer():
    """A model, a maker of its inputs for a batch and a length, and their ranges."""

    def inputs(batch, length):
        return {"tokens": torch.randint(50, (batch, length)), "weights": torch.rand(batch, length)}

    shapes = dict.fromkeys(["tokens", "weights"], ((1, 2), (2, 6), (4, 12)))
    return Scorer().eval().requires_grad_(False), inputs, shapes
