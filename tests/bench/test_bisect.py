"""The search is tested on faults planted in ONNX Runtime, and then on TensorRT's own."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from awkward_models import Does
from torch import nn

from nbhelpers import NbhelpersError, OrtRunner, cast, compare, edition, export_onnx, find_fault
from nbhelpers.vision import load_classifier


def planted(path):
    """A backend that takes Tanh for Sigmoid, but only where Cos alone feeds it."""
    model = onnx.load(path)
    marked = {value.name for value in model.graph.output}
    fused = {n.output[0] for n in model.graph.node if n.op_type == "Cos"} - marked
    for node in model.graph.node:
        if node.op_type == "Tanh" and node.input[0] in fused:
            node.op_type = "Sigmoid"
    onnx.save(model, path)
    return OrtRunner(path)


def tangled(m, x, y):
    for layer in m.layers[:6]:
        x = x + layer(x).tanh()
    early = x.cos()  # far from its Tanh, in the order of the nodes
    for layer in m.layers[6:]:
        y = y + layer(y).relu().reshape(y.shape[0], -1)
    return early.tanh() * y, y.sin()


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    torch.manual_seed(0)
    model = Does(tangled, layers=nn.ModuleList(nn.Linear(16, 16) for _ in range(12)))
    inputs = {"y": torch.randn(4, 16), "x": torch.randn(4, 16)}
    shapes = ((1, 16), (4, 16), (8, 16))
    path = tmp_path_factory.mktemp("graph") / "m.onnx"
    return export_onnx(model, inputs, path, dict.fromkeys(inputs, shapes)), inputs


def test_two_distant_nodes_are_found_and_their_files_reproduce_the_fault(graph, tmp_path):
    fault = find_fault(*graph, backend=planted, out=tmp_path / "bug.onnx")
    assert fault.outcome == "wrong"
    assert [n.split()[0] for n in fault.nodes] == ["Cos", "Tanh"]
    onnx.checker.check_model(fault.path, full_check=True)
    inputs, expected = (dict(np.load(tmp_path / f"bug.{n}.npz")) for n in ("inputs", "expected"))
    assert compare(OrtRunner(fault.path)(**inputs), expected)
    assert not compare(planted(fault.path)(**inputs), expected)


def test_no_fault_is_said_so_and_nothing_is_written(graph, tmp_path):
    fault = find_fault(*graph, backend="onnxruntime", out=tmp_path / "bug.onnx")
    assert not fault
    assert fault.outcome == "does not reproduce"
    assert not list(tmp_path.glob("bug*"))


def test_a_fault_that_comes_and_goes_is_not_cut(graph, tmp_path):
    def racy(path):
        runner = OrtRunner(path)
        calls = itertools.count()
        return lambda *x: [y * (next(calls) % 8 != 6) for y in runner(*x)]

    fault = find_fault(*graph, backend=racy, out=tmp_path / "bug.onnx")
    assert fault.outcome == "comes and goes"
    assert fault.detail[:7] == "5 of 20"


def test_running_out_of_time_is_said(graph, tmp_path):
    fault = find_fault(*graph, backend=planted, out=tmp_path / "bug.onnx", seconds=0)
    assert len(fault.nodes) > 30
    assert "Time ran out" in repr(fault)


def test_a_large_error_that_needs_many_nodes_is_not_put_down_to_rounding(tmp_path):
    def wrong_if_long(path):
        runner = OrtRunner(path)
        is_long = len(onnx.load(path).graph.node) > 8
        return (lambda x: -runner(x)) if is_long else runner

    model = nn.Sequential(*[nn.Tanh() for _ in range(9)]).eval()
    x = torch.randn(4, 16)
    path = export_onnx(model, x, tmp_path / "m.onnx")
    fault = find_fault(path, x, backend=wrong_if_long, out=tmp_path / "bug.onnx")
    assert fault.outcome == "wrong"
    assert len(fault.nodes) == 9
    assert "relative error 2.0e+00" in fault.detail
    assert fault.detail.endswith("For a far larger one, suspect how the backend fuses these nodes.")


def test_a_fault_after_a_branch_and_a_recurrent_layer_is_found(tmp_path):
    def step(m, x, _):
        hidden = m.rnn(x)[0]
        chosen = torch.cond(hidden.sum() > 0, torch.sin, torch.sigmoid, (hidden.contiguous(),))
        return chosen.cos().tanh()

    x = torch.randn(3, 2, 8)
    path = export_onnx(Does(step, rnn=nn.GRU(8, 4)), x, tmp_path / "m.onnx")
    fault = find_fault(path, x, backend=planted, out=tmp_path / "bug.onnx")
    assert [node.split()[0] for node in fault.nodes] == ["Cos", "Tanh"]


def test_a_file_whose_weights_have_a_second_hard_link_is_cut(dense_onnx, tmp_path):
    path, _ = dense_onnx(save_as_external_data=True, location="w.bin", size_threshold=0)
    (tmp_path / "link.bin").hardlink_to(tmp_path / "w.bin")

    def negated(part):
        return lambda x: -OrtRunner(part)(x)

    fault = find_fault(path, torch.randn(2, 16), backend=negated, out=tmp_path / "bug.onnx")
    assert fault.nodes == ("MatMul product",)


def test_the_model_itself_is_never_written_over(graph):
    path, inputs = graph
    with pytest.raises(NbhelpersError, match="out must name a new ONNX file"):
        find_fault(path, inputs, backend=planted, out=path)


@pytest.mark.builder
def test_the_node_that_tensorrt_cannot_build_is_found(tmp_path):
    model = Does(lambda m, x, _: torch.linalg.det(m.dense(x).tanh()).abs(), dense=nn.Linear(3, 3))
    x = torch.randn(4, 3, 3)
    fault = find_fault(export_onnx(model, x, tmp_path / "m.onnx"), x, out=tmp_path / "bug.onnx")
    assert fault.outcome == "does not build"
    assert [n.split()[0] for n in fault.nodes] == ["Det"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mobilenetv3_large_100", "efficientnet_b0"])
def test_tensorrts_own_faults_come_down_to_a_few_nodes(name, tmp_path):
    if not edition().startswith("TensorRT-RTX 1.4") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these faults are known in TensorRT-RTX 1.4 on Hopper")
    classifier = load_classifier(name, pretrained=False)
    x = classifier.photo_batch(32).half()
    path = export_onnx(cast(classifier.model, torch.float16), x, tmp_path / "m.onnx")
    fault = find_fault(path, x, out=tmp_path / "bug.onnx", workarounds=False, seconds=3600)
    print(fault)
    assert fault.outcome == "wrong"
    assert len(fault.nodes) <= 4
