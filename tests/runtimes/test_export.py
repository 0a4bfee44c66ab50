import onnx
import pytest
import torch
from torch import nn

from nbhelpers import NbhelpersError, export_onnx
from nbhelpers.runtimes.inputs import InputSpec
from nbhelpers.runtimes.onnx_file import OnnxFile


def test_export_is_repeatable_and_holds_no_paths(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5)).eval().half()
    x, shapes = torch.randn(1, 3, 8, 8).half(), {"input": [(n, 3, 8, 8) for n in (1, 2, 4)]}
    first, second = (export_onnx(model, x, tmp_path / name, shapes) for name in ("a", "b/c"))
    assert first.read_bytes() == second.read_bytes()
    assert b".py" not in first.read_bytes()
    assert OnnxFile(first).precision == "fp16"
    assert OnnxFile(first).count([(2, 3, 8, 8)]) == (112 + 725, 2 * (144 * 27 + 720))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "inputs", "shapes", "said"),
    [
        (nn.ReLU(), torch.ones(2), None, r"model\.eval\(\)"),
        (nn.ReLU().eval(), (3,), None, "only tensors"),
        (nn.ReLU().eval(), torch.ones(2), {"y": [(1,), (2,), (3,)]}, r"inputs are \['input'\]"),
        (Branching().eval(), torch.ones(2), None, "data-dependent"),
    ],
)
def test_failures_are_explained_and_write_nothing(tmp_path, model, inputs, shapes, said):
    with pytest.raises(NbhelpersError, match=said):
        export_onnx(model, inputs, tmp_path / "m.onnx", shapes)
    assert not (tmp_path / "m.onnx").exists()


def test_whole_numbers_narrow_only_if_they_fit():
    spec, cpu = InputSpec("ids", torch.int32, (1,), (4,)), torch.device("cpu")
    assert spec.admit(torch.tensor([7]), cpu).dtype == torch.int32
    with pytest.raises(NbhelpersError, match="do not fit"):
        spec.admit(torch.tensor([2**40]), cpu)


def test_folding_batch_norm_keeps_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr("numpy.sqrt", lambda x: x.astype("float32") ** 0.5)  # as newer NumPy does
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval().bfloat16()
    path = export_onnx(model, torch.ones(1, 3, 8, 8).bfloat16(), tmp_path / "m.onnx")
    graph = OnnxFile(path).model.graph
    assert [node.op_type for node in graph.node] == ["Conv"]
    assert {tensor.data_type for tensor in graph.initializer} == {onnx.TensorProto.BFLOAT16}
