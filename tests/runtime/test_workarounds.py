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
from nbhelpers.vision import load_classifier
from trtkit.runtime import libraries, workarounds
from trtkit.runtime.builder import new_network

pytestmark = pytest.mark.builder


def is_where_the_bugs_were_seen():
    return edition().startswith("TensorRT-RTX 1.4") and torch.cuda.get_device_capability() == (9, 0)


def count_wrong_calls(runner, x, expected, calls):
    outputs = [runner(x).cpu() for _ in range(calls)]
    return sum(not compare(output, expected) for output in outputs)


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
    before = path.read_bytes()
    folder = tmp_path / "changed"
    folder.mkdir()
    changed, used = workarounds.apply_workarounds(path, folder)
    assert used == [name]
    assert path.read_bytes() == before
    if name != "respell_grid_sample":  # only TensorRT reads the old spelling in a new file
        assert compare(OrtRunner(changed)(*inputs), expected)


def parsed_grid_sample_mode(path):
    trt = libraries.import_tensorrt()
    _, network = new_network()
    parser = trt.OnnxParser(network, libraries.logger())
    assert parser.parse_from_file(str(path))
    layer = next(layer for layer in network if layer.type == trt.LayerType.GRID_SAMPLE)
    layer.__class__ = trt.IGridSampleLayer
    return layer.interpolation_mode.name


@pytest.mark.parametrize("mode", ["LINEAR", "CUBIC"])
def test_the_parser_reads_the_mode_rightly_only_with_it(mode, tmp_path, monkeypatch):
    model, inputs, *_ = warp(f"bi{mode.lower()}", "border")
    monkeypatch.setenv("NBHELPERS_WORKAROUNDS", "0")
    original = export_onnx(model, inputs, tmp_path / "in" / "m.onnx")
    changed, _ = workarounds.apply_workarounds(original, tmp_path)

    assert parsed_grid_sample_mode(changed) == mode
    is_fixed_upstream = libraries.is_rtx(at_least="1.6")
    assert parsed_grid_sample_mode(original) == (mode if is_fixed_upstream else "NEAREST")


@pytest.mark.gpu
def test_the_engine_is_right_with_it_and_wrong_without(fault):
    name, path, inputs, expected = fault
    plan = build_engine(path)
    assert plan.metadata["workarounds"] == [name]
    compare(TrtRunner(plan)(*inputs), expected, 0.01).require()
    if is_where_the_bugs_were_seen():
        unprotected = TrtRunner(build_engine(path, workarounds=False))
        assert not compare(unprotected(*inputs), expected, tolerance=0.01)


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
        mask[:, 0] = 1
        mask[0, :8] = 1
        ids = mask * torch.randint(1000, 9000, shape)
        ids[1:] = 0
        return ids, mask

    shapes = dict.fromkeys(["input_ids", "attention_mask"], ((1, 4), (8, 64), (32, 128)))
    path = export_onnx(cast(model, torch.float16), texts(8, 64), tmp_path / "m.onnx", shapes)
    plan = build_engine(path, shapes)
    calls = [texts(*shape) for shape in [(1, 32), (8, 32), (8, 64), (32, 32)]]
    expected = [model(*call).logits.detach() for call in calls]

    def agrees(runner):
        return compare([runner(*call) for call in calls], expected)

    agrees(TrtRunner(plan)).require()
    if is_where_the_bugs_were_seen():
        monkeypatch.setenv("NBHELPERS_WORKAROUNDS", "0")
        assert not agrees(TrtRunner(plan))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_no_call_of_resnet_50_on_one_image_is_wrong(dtype, tmp_path):
    resnet = load_classifier("resnet50.a1_in1k")
    images = resnet.photo_batch(2)
    shapes = {"x": [(n, 3, 224, 224) for n in (1, 128, 128)]}
    path = export_onnx(cast(resnet.model, dtype), images.to(dtype), tmp_path / "m.onnx", shapes)
    one = images[:1].to("cuda", dtype)
    expected = resnet.model(images[:1])

    fixed = TrtRunner(build_engine(path, {"x": [one.shape] * 3}), cuda_graph=True)
    assert count_wrong_calls(fixed, one, expected, calls=1000) == 0
    any_batch = TrtRunner(build_engine(path, shapes))
    any_batch(one.repeat(128, 1, 1, 1))
    assert count_wrong_calls(any_batch, one, expected, calls=1000) == 0
    assert len(layer_table(any_batch, one)) > 10


@pytest.mark.gpu
def test_an_fp32_resnet_50_with_no_metadata_is_right(tmp_path):
    resnet = load_classifier("resnet50.a1_in1k")
    image = resnet.photo_batch(1)
    expected = resnet.model(image)
    plan = build_engine(export_onnx(resnet.model, image, tmp_path / "m.onnx"))
    bare_file = tmp_path / "bare.plan"
    bare_file.write_bytes(plan.data)

    for source in (plan.data, bare_file):
        for cuda_graph in (False, True):
            runner = TrtRunner(source, cuda_graph=cuda_graph)
            assert runner.precision is None
            assert count_wrong_calls(runner, image.cuda(), expected, calls=100) == 0


@pytest.mark.gpu
def test_a_saved_fp32_resnet_50_is_right_only_with_its_kernels_kept_apart(run, monkeypatch):
    command = "build --model resnet50.a1_in1k --precision fp32 --batch-range 1,1,1 --save saved"
    status, printed = run(command)
    assert status == 0, printed
    status, printed = run("verify saved")
    assert status == 0, printed
    if libraries.is_rtx() and torch.cuda.get_device_capability() == (9, 0):
        monkeypatch.setenv("NBHELPERS_WORKAROUNDS", "0")
        status, printed = run("verify saved")
        assert status == 1, printed
