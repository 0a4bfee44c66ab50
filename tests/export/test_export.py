"""What `export_onnx` writes, and how it explains a refusal."""

from dataclasses import replace

import onnx
import pytest
import torch
import torch.nn.functional as F
from awkward_models import Does
from torch import nn

from nbhelpers import NbhelpersError, OrtRunner, cast, compare, export_onnx
from trtkit.export.dynamic_axes import multiples
from trtkit.export.inputs import ModelInputs, as_ranges
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime.input_spec import InputSpec


def test_export_is_repeatable_and_holds_no_paths(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5)).eval().half()
    x = torch.randn(1, 3, 8, 8).half()
    shapes = {"input": [(n, 3, 8, 8) for n in (1, 2, 4)]}
    first, second = (export_onnx(model, x, tmp_path / name, shapes) for name in ("a", "b/c"))
    assert first.read_bytes() == second.read_bytes()
    assert b".py" not in first.read_bytes()
    assert OnnxFile(first).shapes == as_ranges(shapes)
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
        (nn.ReLU().eval(), torch.ones(2), {"input": [(0,), (2,), (3,)]}, "starts at 0.*Start at 1"),
        (nn.ReLU().eval(), torch.ones(0), {"input": [(1,), (2,), (3,)]}, "'input' is empty"),
        (Does(lambda _, x, y: torch.fft.fft(x)), torch.ones(4), None, "view_as_real"),
        (
            Does(lambda _, x, y: x * y),
            (torch.ones(2, 4), torch.ones(2, 4)),
            {"x": [(2, n) for n in (2, 4, 8)]},
            r"inputs \['y'\] share a dynamic axis, give their ranges",
        ),
    ],
)
def test_failures_are_explained_and_write_nothing(tmp_path, model, inputs, shapes, said):
    with pytest.raises(NbhelpersError, match=said):
        export_onnx(model, inputs, tmp_path / "m.onnx", shapes)
    assert not (tmp_path / "m.onnx").exists()


def test_whole_numbers_narrow_only_if_they_fit():
    spec = InputSpec("ids", torch.int32, (1,), (4,))
    cpu = torch.device("cpu")
    assert spec.validate_input(torch.tensor([7]), cpu).dtype == torch.int32
    with pytest.raises(NbhelpersError, match="do not fit"):
        spec.validate_input(torch.tensor([2**40]), cpu)


def test_folding_batch_norm_keeps_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr("numpy.sqrt", lambda x: x.astype("float32") ** 0.5)  # as newer NumPy does
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval().bfloat16()
    path = export_onnx(model, torch.ones(1, 3, 8, 8).bfloat16(), tmp_path / "m.onnx")
    graph = OnnxFile(path).model.graph
    assert [node.op_type for node in graph.node] == ["Conv"]
    assert {tensor.data_type for tensor in graph.initializer} == {onnx.TensorProto.BFLOAT16}


def test_a_torchscript_model_is_refused_with_the_fix(tmp_path):
    model = cast(torch.jit.script(nn.Linear(4, 2)), torch.float32)
    with pytest.raises(NbhelpersError, match=r"TorchScript.*nn\.Module that it was made from"):
        export_onnx(model, torch.ones(1, 4), tmp_path / "m.onnx")


def test_positions_are_those_of_forward_whatever_the_order_of_a_dict(tmp_path):
    model = Does(lambda _, x, y: x - 2 * y)
    x, y = torch.randn(2, 3, 8)
    runner = OrtRunner(export_onnx(model, {"y": y, "x": x}, tmp_path / "m.onnx"))
    assert compare(runner(x, y), model(x, y))


def test_a_model_that_takes_only_multiples_is_checked_at_sizes_that_fit():
    shapes = {"x": [(1, 1, 30, 30), (1, 1, 64, 64), (1, 1, 128, 128)]}
    inputs = ModelInputs({"x": torch.randn(1, 1, 64, 64)}, shapes)
    found = multiples(lambda x: x + F.interpolate(F.max_pool2d(x, 4), None, 4), inputs)
    assert found == {("x", 2): 4, ("x", 3): 4}
    calls = replace(inputs, multiples=found).across_the_range()
    sides = [tuple(x.shape[2:]) for _, (x,) in calls]
    assert sides == [(32, 32), (128, 128), (52, 52), (32, 128)]
    assert multiples(lambda x: F.max_pool2d(x, 4), inputs) == {}
