"""Engines that cannot be captured, shapes from values, threads, and kept kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from awkward_models import RIGHT
from onnx import TensorProto, helper, save

from nbhelpers import NbhelpersError, TrtRunner, build_engine, compare, export_onnx

VALUES = {"shape": ((1, 4), (2, 4), (6, 4))}


@pytest.fixture
def expand_onnx(tmp_path):
    described = helper.make_tensor_value_info
    graph = helper.make_graph(
        [helper.make_node("Expand", ["x", "shape"], ["y"])],
        "expand",
        [described("x", TensorProto.FLOAT, [1, 4]), described("shape", TensorProto.INT64, [2])],
        [described("y", TensorProto.FLOAT, ["rows", 4])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    save(model, tmp_path / "expand.onnx")
    return tmp_path / "expand.onnx"


@pytest.mark.builder
def test_values_that_set_a_shape_need_a_range(expand_onnx):
    with pytest.raises(NbhelpersError, match="values of input 'shape' set a shape"):
        build_engine(expand_onnx)
    assert build_engine(expand_onnx, VALUES).data


@pytest.mark.gpu
def test_values_set_the_shape_of_each_call(expand_onnx):
    runner = TrtRunner(build_engine(expand_onnx, VALUES), cuda_graph=True)
    x = torch.randn(1, 4)
    for rows in (3, 6, 1):
        assert compare(runner(x, torch.tensor([rows, 4])), x.expand(rows, 4))
    with pytest.raises(NbhelpersError, match=r"holds \[7, 4\], but must be from"):
        runner(x, torch.tensor([7, 4]))


@pytest.mark.gpu
def test_a_branch_runs_with_no_graph_and_says_so(tmp_path):
    model, first, _, second = RIGHT["torch.cond"]()
    runner = TrtRunner(build_engine(export_onnx(model, first, tmp_path / "m")), cuda_graph=True)
    assert compare(runner(*first), model(*first))
    assert compare(runner(*second), model(*second))
    assert not runner.what_ran(*first).cuda_graph
    assert any("cannot be captured" in warning for warning in runner.warnings)


@pytest.mark.gpu
def test_runners_capture_on_several_threads(dense_onnx):
    path, weight = dense_onnx()
    plan = build_engine(path, {"x": ((1, 16), (4, 16), (8, 16))})
    inputs = [torch.randn(batch, 16) for batch in range(1, 9)] * 2

    def work(_):
        runner = TrtRunner(plan, cuda_graph=True)
        return [runner(x).cpu() for x in inputs], runner.what_ran(inputs[-1]).cuda_graph

    with ThreadPoolExecutor(3) as pool:
        for outputs, graphed in pool.map(work, range(3)):
            assert graphed
            assert compare(outputs, [x @ weight for x in inputs])


@pytest.mark.gpu
def test_kernels_are_kept_and_damaged_ones_are_ignored(dense_onnx):
    pytest.importorskip("tensorrt_rtx")
    path, weight = dense_onnx(batch=4)
    plan = build_engine(path)
    x = torch.randn(4, 16)
    first = TrtRunner(plan)
    first(x)
    kept = first.kernels.path.read_bytes()
    assert TrtRunner(plan).kernels.loaded
    for damaged in (b"", kept[:-1], kept[:40] + bytes(len(kept))):
        first.kernels.path.write_bytes(damaged)
        runner = TrtRunner(plan)
        assert not runner.kernels.loaded
        assert compare(runner(x), x @ weight)
