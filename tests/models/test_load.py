"""`load_model` builds a model as its library does, and gives it inputs and ranges."""

import io
import zipfile
from pathlib import Path

import onnx
import pytest
import timm
import torch
import torchvision
from torch import nn

from nbhelpers import NbhelpersError, compare
from trtkit.export.onnx_file import OnnxFile
from trtkit.models.classifiers import load_classifier
from trtkit.models.load import load_model
from trtkit.models.onnx_model import OnnxModel
from trtkit.models.torch_model import TorchModel

RANDOM_RESNET = {"pretrained": False, "image_size": 32}
TASK = {"with_task": True, "task_shapes": True}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batch_range_of(model):
    (shapes,) = model.inputs.shapes.values()
    return [shape[0] for shape in shapes]


def test_a_name_gives_a_torch_model_and_a_file_an_onnx_model():
    model = load_model("test_resnet", batch_range=(1, 2, 4), **RANDOM_RESNET)
    assert isinstance(model, TorchModel)
    assert model.inputs.call[0].shape == (2, 3, 32, 32)
    path = model.onnx("fp32")
    file = load_model(path)
    assert isinstance(file, OnnxModel)
    assert file.inputs.shapes == model.inputs.shapes
    model.close()
    assert not path.exists()


def test_another_batch_size_shares_the_weights_but_not_the_inputs():
    model = load_model("test_resnet", batch_sizes=[1, 3], **RANDOM_RESNET)
    assert len(model.inputs.call[0]) == 1
    larger = model.at_batch(3)
    assert len(larger.inputs.call[0]) == 3
    assert larger.module is model.module


def test_a_task_supplies_the_ranges_and_the_models_own_image_size():
    model = load_model("test_vit", pretrained=False, **TASK)
    assert model.inputs.shapes == model.task.shapes
    assert model.inputs.call[0].shape == (8, 3, 160, 160)


def test_a_stated_batch_replaces_the_tasks():
    ranged = load_model("test_resnet", batch_range=(2, 3, 5), **RANDOM_RESNET, **TASK)
    assert batch_range_of(ranged) == [2, 3, 5]
    fixed = load_model("test_resnet", batch_sizes=[4], **RANDOM_RESNET, **TASK)
    assert fixed.inputs.shapes == {}
    assert len(fixed.inputs.call[0]) == 4


@pytest.mark.parametrize(("side", "has_task"), [(224, True), (40, False)])
def test_inputs_that_the_transform_could_not_make_leave_no_task(side, has_task):
    torch.save(torch.randn(2, 3, side, side), "x.pt")
    model = load_model("test_resnet", pretrained=False, input_files=[Path("x.pt")], with_task=True)
    assert (model.task is not None) == has_task
    assert ("do not fit its task" in model.description) != has_task


def test_labels_need_a_classification_task():
    with pytest.raises(NbhelpersError, match="no classification task"):
        load_model("torch.nn:ReLU", labels=["cat", "dog"])


def test_a_vit_with_own_weights_is_built_at_its_own_size():
    trained = timm.create_model("test_vit", num_classes=3).eval()
    torch.save(trained.state_dict(), "w.pt")
    model = load_model("test_vit", weights=Path("w.pt"), num_classes=3)
    (x,) = model.inputs.call
    assert x.shape == (1, 3, 160, 160)
    assert compare(model.module(x), trained(x))
    with pytest.raises(NbhelpersError, match="--image-size"):
        load_model("test_vit", weights=Path("w.pt"), num_classes=3, image_size=224)


@pytest.mark.parametrize("aux_logits", [True, False])
def test_a_fine_tuned_googlenet_scales_its_input_as_the_pretrained_one_does(aux_logits):
    trained = torchvision.models.googlenet(
        num_classes=3, aux_logits=aux_logits, transform_input=True, init_weights=False
    ).eval()
    torch.save(trained.state_dict(), "w.pt")
    loaded = load_classifier("torchvision:googlenet", weights="w.pt", num_classes=3).model
    assert loaded.transform_input
    assert torch.equal(loaded.fc.weight, trained.fc.weight)


def test_a_files_batch_is_found_by_its_name_on_any_axis():
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "g (float[B,4] x, float[1,B,4] state) => (float[1,B,4] y) { y = Add(x, state) }"
    )
    path = Path("m.onnx")
    onnx.save(graph, path)
    call = {"x": torch.randn(2, 4), "state": torch.randn(1, 2, 4)}
    torch.save(call, "call.pt")
    for input_files in ([], [Path("call.pt")]):
        model = load_model(path, batch_range=(1, 3, 6), input_files=input_files)
        assert model.inputs.examples["state"].shape == (1, 3, 4)
        assert model.inputs.shapes["state"][2] == [1, 6, 4]


def test_a_calibration_file_is_split_into_batches_that_cover_it():
    samples = torch.randn(10, 3, 32, 32)
    torch.save(samples, "typical.pt")
    model = load_model(
        "test_resnet", batch_sizes=[4], calibration_paths=[Path("typical.pt")], **RANDOM_RESNET
    )
    assert [len(call) for call in model.calibration_calls] == [4, 4, 4]
    assert torch.equal(torch.cat(model.calibration_calls)[:10], samples)


class Runs:
    """Leaves a file behind if it is ever unpickled."""

    def __reduce__(self):
        return open, ("ran", "w")


def save_program_with(change):
    """Save a program as m.pt2, with each entry's content passed through `change`."""
    saved = io.BytesIO()
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(nn.Linear(4, 4), (torch.randn(2, 4),), dynamic_shapes=shapes)
    torch.export.save(program, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile("m.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))


def with_a_pickled_object(name, content):
    if "sample_inputs" not in name:
        return content
    pickled = io.BytesIO()
    torch.save(((Runs(),), {}), pickled)
    return pickled.getvalue()


def with_code_as_a_size(name, content):
    if not name.endswith("model.json"):
        return content
    return content.replace(b'"Symbol(', b"\"open('ran', 'w') and Symbol(")


def test_a_pt2_file_of_tensors_loads():
    save_program_with(lambda name, content: content)
    assert load_model("m.pt2").inputs.call[0].shape == (2, 4)


@pytest.mark.parametrize("change", [with_a_pickled_object, with_code_as_a_size])
def test_a_pt2_file_that_would_run_code_is_refused(change):
    save_program_with(change)
    with pytest.raises(NbhelpersError, match="code"):
        load_model("m.pt2")
    assert not Path("ran").exists()


def test_half_of_an_even_batch_exports_for_a_second_stream():
    model = load_model("test_resnet", batch_sizes=[4], **RANDOM_RESNET)
    (spec,) = OnnxFile(model.halved().onnx("fp32")).specs
    assert spec.high == (2, 3, 32, 32)
    assert model.at_batch(3).halved() is None
