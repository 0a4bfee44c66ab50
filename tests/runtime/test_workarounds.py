"""Each workaround gives the right answer, and with the switch off its fault shows."""

import pytest
import torch
from awkward_models import warp
from torch import nn
from transformers import AutoModelForSequenceClassification

from nbhelpers import (
    DISTILBERT,
    OrtRunner,
    TrtRunner,
    build_engine,
    cast,
    compare,
    edition,
    export_onnx,
    layer_table,
    model_folder,
)
from nbhelpers.course.cli import main
from nbhelpers.vision import load_classifier
from trtkit.runtime import libraries, workarounds
from trtkit.runtime.builder import new_network

pytestmark = pytest.mark.builder


def head():
    return nn.Sequential(nn.Conv2d(960, 1280, 1, bias=False), nn.Hardswish()), (32, 960, 1, 1)


def tail():
    return nn.Sequential(nn.Conv2d(1152, 320, 1), nn.Conv2d(320, 1280, 1)), (8, 1152, 7, 7)


@pytest.fixture(params=["respell_grid_sample", "give_a_bias", "part_convolutions"])
def fault(request, tmp_path, monkeypatch):
    """A workaround's name, an ONNX file as any tool might write it, inputs and the answer."""
    if not workarounds.WORKAROUNDS[getattr(workarounds, request.param)]():
        pytest.skip(f"{edition()} does not have this fault")
    if request.param == "respell_grid_sample":
        model, inputs, *_ = warp("bilinear", "border")
    else:
        model, shape = head() if request.param == "give_a_bias" else tail()
        inputs = (torch.randn(shape),)
    half = [x.half() for x in inputs]
    with monkeypatch.context() as patched:
        patched.setenv("NBHELPERS_WORKAROUNDS", "0")
        path = export_onnx(cast(model, torch.float16), half, tmp_path / "m.onnx")
    return request.param, path, half, model(*inputs)


def test_it_is_applied_to_a_copy_and_changes_no_answer(fault, tmp_path):
    name, path, inputs, expected = fault
    before, folder = path.read_bytes(), tmp_path / "changed"
    folder.mkdir()
    changed, made = workarounds.apply(path, folder)
    assert (made, path.read_bytes()) == ([name], before)
    if name != "respell_grid_sample":  # only TensorRT reads the old spelling in a new file
        assert compare(OrtRunner(changed)(*inputs), expected)


@pytest.mark.parametrize("mode", ["LINEAR", "CUBIC"])
def test_the_parser_reads_the_mode_rightly_only_with_it(mode, tmp_path, monkeypatch):
    model, inputs, *_ = warp(f"bi{mode.lower()}", "border")
    monkeypatch.setenv("NBHELPERS_WORKAROUNDS", "0")
    path = export_onnx(model, inputs, tmp_path / "in" / "m.onnx")
    trt, modes = libraries.import_tensorrt(), []
    for file in (path, workarounds.apply(path, tmp_path)[0]):
        _, network = new_network()
        assert (_parser := trt.OnnxParser(network, libraries.logger())).parse_from_file(str(file))
        layer = next(layer for layer in network if layer.type == trt.LayerType.GRID_SAMPLE)
        layer.__class__ = trt.IGridSampleLayer
        modes.append(layer.interpolation_mode.name)
    assert modes == [mode if libraries.is_rtx(at_least="1.6") else "NEAREST", mode]


@pytest.mark.gpu
def test_the_engine_is_right_with_it_and_wrong_without(fault):
    name, path, inputs, expected = fault
    plan = build_engine(path)
    assert plan.metadata["workarounds"] == [name]
    compare(TrtRunner(plan)(*inputs), expected, 0.01).require()
    if edition().startswith("TensorRT-RTX 1.4") and torch.cuda.get_device_capability() == (9, 0):
        assert not compare(
            TrtRunner(build_engine(path, workarounds=False))(*inputs), expected, 0.01
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mobilenetv3_large_100", "efficientnet_b0"])
def test_the_models_in_which_they_were_found_are_right(name, tmp_path):
    classifier = load_classifier(name, pretrained=False)
    x = classifier.photo_batch(32)
    path = export_onnx(cast(classifier.model, torch.float16), x.half(), tmp_path / "m.onnx")
    compare(TrtRunner(build_engine(path))(x), classifier.model(x)).require()


@pytest.mark.gpu
def test_one_shapes_kernels_never_serve_another(tmp_path, monkeypatch):
    model = AutoModelForSequenceClassification.from_pretrained(model_folder(DISTILBERT)).eval()

    def texts(*shape):  # one of 8 tokens, and empty ones to fill the batch
        mask = torch.zeros(shape, dtype=torch.int64)
        mask[:, 0] = mask[0, :8] = 1
        return mask * torch.randint(1000, 9000, shape) * (mask.sum(1, True) > 1), mask

    shapes = dict.fromkeys(["input_ids", "attention_mask"], ((1, 4), (8, 64), (32, 128)))
    path = export_onnx(cast(model, torch.float16), texts(8, 64), tmp_path / "m.onnx", shapes)
    plan = build_engine(path, shapes)
    calls = [texts(*shape) for shape in [(1, 32), (8, 32), (8, 64), (32, 32)]]
    expected = [model(*call).logits.detach() for call in calls]

    def agrees(runner):
        return compare([runner(*call) for call in calls], expected)

    agrees(TrtRunner(plan)).require()
    if edition().startswith("TensorRT-RTX 1.4") and torch.cuda.get_device_capability() == (9, 0):
        monkeypatch.setenv("NBHELPERS_WORKAROUNDS", "0")
        assert not agrees(TrtRunner(plan))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_no_call_of_resnet_50_on_one_image_is_wrong(dtype, tmp_path):
    resnet = load_classifier("resnet50.a1_in1k")
    images, shapes = resnet.photo_batch(2), {"x": [(n, 3, 224, 224) for n in (1, 128, 128)]}
    path = export_onnx(cast(resnet.model, dtype), images.to(dtype), tmp_path / "m.onnx", shapes)
    one, expected = images[:1].to("cuda", dtype), resnet.model(images[:1])

    def wrong_calls(runner):
        outputs = [runner(one).cpu() for _ in range(1000)]
        return sum(not compare(output, expected) for output in outputs)

    fixed, plan = build_engine(path, {"x": [one.shape] * 3}), build_engine(path, shapes)
    assert wrong_calls(TrtRunner(fixed, cuda_graph=True)) == 0
    any_batch = TrtRunner(plan)
    any_batch(one.repeat(128, 1, 1, 1))
    assert wrong_calls(any_batch) == 0
    assert len(layer_table(any_batch, one)) > 10


@pytest.mark.gpu
def test_a_saved_fp32_resnet_50_is_right_only_with_its_kernels_kept_apart(tmp_path, monkeypatch):
    build = [
        "build",
        "--model",
        "resnet50.a1_in1k",
        "--precision",
        "fp32",
        "--batch-range",
        "1,1,1",
    ]
    assert main([*build, "--save", str(tmp_path / "saved")]) == 0
    assert main(["verify", str(tmp_path / "saved")]) == 0
    if libraries.is_rtx() and torch.cuda.get_device_capability() == (9, 0):
        monkeypatch.setenv("NBHELPERS_WORKAROUNDS", "0")
        assert main(["verify", str(tmp_path / "saved")]) == 1
