"""From a model and typical calls to an 8-bit file, row or folder; or to the reason why not."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from awkward_models import Does
from packaging.version import Version
from torch import nn

from nbhelpers import (
    Metric,
    NbhelpersError,
    OrtRunner,
    benchmark,
    build_engine,
    cast,
    compare,
    export_onnx,
    quantize,
    quantize_int8,
)
from nbhelpers.vision import PHOTOS, load_classifier
from trtkit import machine
from trtkit.export import qdq
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime import libraries

QUICK = {"device": "cpu", "repetitions": 2, "seconds": 0.01}


def mlp():
    layers = [nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 16)]
    return nn.Sequential(*layers).eval()


def first_token():
    """Two inputs, one of them ids, and only one row of the last block is read."""

    def step(m, ids, mask):
        tokens = m.table(ids) * mask[..., None]
        return m.layers(tokens + tokens.mean(1, keepdim=True))[:, 0]

    def call(batch=24):
        return torch.randint(50, (batch, 6)), torch.rand(batch, 6)

    return Does(step, table=nn.Embedding(50, 32), layers=mlp()), call


def scales(path):
    graph = onnx.load(path).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    return [weights[node.input[1]] for node in graph.node if node.op_type == "QuantizeLinear"]


def by_modelopt(model, x, name):
    import modelopt.torch.quantization as modelopt

    return modelopt.quantize(model, getattr(modelopt, name), lambda m: m(x)).eval()


def skip_before_ada(precision):
    if precision == "fp8" and Version(machine.gpu()[1]) < Version("8.9"):
        pytest.skip("FP8 needs an Ada GPU or a later one")


def builds_eight_bits():
    return machine.gpu() or libraries.is_rtx(at_least="1.7")


@pytest.mark.parametrize(("precision", "dtype"), [("int8", torch.float16), ("fp8", torch.float32)])
def test_a_model_of_two_inputs_is_quantized_and_exported(precision, dtype, tmp_path):
    model, call = first_token()
    quantized = quantize(model, [call(), call(3)], precision)
    given = call()
    assert type(model.layers[0]) is nn.Linear
    assert 1e-3 < compare(quantized(*given), model(*given)).error < 0.15
    inputs = given[0], given[1].to(dtype)
    path = export_onnx(cast(quantized, dtype), inputs, tmp_path / "m.onnx")
    assert OnnxFile(path).precision == precision
    kind = onnx.TensorProto.FLOAT16 if dtype == torch.float16 else onnx.TensorProto.FLOAT
    assert [(scale.data_type, scale.dims) for scale in scales(path)] == [(kind, [])] * 4
    assert compare(OrtRunner(path)(*inputs), quantized(*given))


def test_a_stem_the_last_layer_and_those_named_are_left_out():
    def quantized_in(model, x, **options):
        layers = quantize(model, [x], **options).named_children()
        return [n for n, m in layers if hasattr(m, "weight") and m.input_quantizer.is_enabled]

    convs = nn.Sequential(*(nn.Conv2d(n, 8, 1) for n in (3, 8, 8, 8)))
    x = torch.randn(2, 3, 4, 4)
    assert quantized_in(convs, x) == ["1", "2"]
    assert quantized_in(convs, x, leave_out=["2*"]) == ["1"]
    assert quantized_in(convs[:1], x) == ["0"]
    for calls, options, said in [
        ([x], {"leave_out": ["head"]}, "'head', which names no"),
        ([x], {"leave_out": ["*"]}, "left to quantize"),
        (x, {}, "a list of calls"),
        ([x[:, :2]], {}, "A call to calibrate on fails"),
    ]:
        with pytest.raises(NbhelpersError, match=said):
            quantize(convs, calls, **options)


@pytest.mark.parametrize("recipe", ["INT8_DEFAULT_CFG", "INT8_SMOOTHQUANT_CFG"])
def test_modelopts_own_recipes_export_with_a_scale_for_each_channel(recipe, tmp_path):
    x = torch.randn(8, 32)
    quantized = by_modelopt(mlp(), x, recipe)
    path = export_onnx(quantized, x, tmp_path / "m.onnx", {"input": [(1, 32), (8, 32), (16, 32)]})
    assert [64] in [scale.dims for scale in scales(path)]
    assert compare(OrtRunner(path)(x), quantized(x))


def test_a_file_that_is_not_the_quantized_model_is_refused(tmp_path, monkeypatch):
    right = qdq._q_dq
    monkeypatch.setattr(qdq, "_q_dq", lambda x, amax, *rest: right(x, amax, 8, 4))
    x = torch.randn(8, 32)
    with pytest.raises(NbhelpersError, match="changes the model's answers"):
        export_onnx(quantize(mlp(), [x]), x, tmp_path / "m.onnx")


@pytest.mark.builder
def test_scales_for_each_channel_in_fp16_are_refused_with_the_fix(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    x = torch.randn(8, 32)
    half = cast(by_modelopt(mlp(), x, "INT8_DEFAULT_CFG"), torch.float16)
    with pytest.raises(NbhelpersError, match="one scale for each tensor"):
        build_engine(export_onnx(half, x.half(), tmp_path / "m.onnx"))


def test_fp8_needs_ada(monkeypatch):
    monkeypatch.setattr(machine, "gpu", lambda: ("NVIDIA GeForce RTX 3090", "8.6"))
    libraries.require_card_for("int8")
    with pytest.raises(NbhelpersError, match=r"FP8 needs an Ada GPU.*RTX 3090\. Use INT8"):
        libraries.require_card_for("fp8")


def test_a_file_of_two_inputs_is_quantized(tmp_path):
    model, call = first_token()
    given = call()
    path = export_onnx(model, given, tmp_path / "m.onnx")
    by_name = dict(zip("yx", reversed(call()), strict=True))
    int8 = quantize_int8(path, [given, by_name], tmp_path / "int8.onnx")
    assert 1e-3 < compare(OrtRunner(int8)(*given), model(*given)).error < 0.1


def test_with_no_data_or_no_judge_it_is_refused_before_any_work():
    model = Does(lambda *_: pytest.fail("the model ran"))
    x = torch.ones(2, 32)
    for options, said in [
        ({"tolerance": 0.1}, "calibration=, or --calibrate"),
        ({"calibration": [x]}, "score=.*--compute-accuracy.*tolerance=, --tolerance"),
    ]:
        with pytest.raises(NbhelpersError, match=said):
            benchmark(model, x, backends=["tensorrt:int8"], **options, **QUICK)


def benchmark_quantized(backends, **options):
    """Return the rows after the reference's, for a model that the rule "unread" rewrites."""
    model, call = first_token()
    options |= {"calibration": [call(), call()], "tolerance": 0.2, "search_seconds": 1, **QUICK}
    return benchmark(model, call(), backends=backends, **options).rows[1:]


@pytest.mark.parametrize(
    ("backend", "precision", "rules"),
    [
        ("eager+tuned", "int8", ["unread"]),
        ("eager", "fp8", None),
        ("onnxruntime+tuned", "int8", ["unread"]),
    ],
)
def test_a_benchmark_quantizes_with_the_rules(backend, precision, rules, monkeypatch):
    monkeypatch.setattr("trtkit.bench.autotune.MIN_GAIN", -1000)  # keep each rule, however slow
    (row,) = benchmark_quantized([f"{backend}:{precision}"])
    assert row["status"] == "ok", row
    assert row["precision"] == precision
    assert row["proof"] == "seen"
    assert row.get("rules") == rules
    assert row["error"] > 0.005


def test_a_saved_folder_says_how_it_was_calibrated_and_judged(tmp_path):
    benchmark_quantized(["onnxruntime:int8"], save=tmp_path / "s")
    assert json.loads((tmp_path / "s/saved.json").read_text())["caveats"] == [
        "Calibrated to int8 on the peaks of 48 samples.",
        "It was judged by a stated tolerance of 0.2, on 24 samples.",
    ]


def test_a_metric_fails_a_row_that_was_calibrated_on_the_wrong_data():
    model = mlp()
    x = torch.randn(200, 32)
    same = Metric("top1", lambda fn, x: 100 * (fn(x).argmax(1) == labels).float().mean(), limit=10)
    labels = model(x).argmax(1)
    options = {"backends": ["onnxruntime:int8"], "score": same, **QUICK}
    rows = [benchmark(model, x, calibration=[c], **options).rows[1] for c in (x, x / 100)]
    assert [row["status"] for row in rows] == ["ok", "wrong"]


@pytest.mark.builder
@pytest.mark.filterwarnings("ignore:Top-1 is")
def test_build_saves_an_eight_bit_folder_or_says_what_to_install(run):
    model = load_classifier("test_vit", False, 32, num_classes=3).model
    model.head.bias[0] = 0.5  # so that it gets the two images of the first class right
    torch.save(model.state_dict(), "w.pt")
    for name, photo in zip("aabc", PHOTOS, strict=True):
        Path("data", name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, f"data/{name}")
    own = "--model test_vit --weights w.pt --num-classes 3 --image-size 32 --batch-size 4"
    eight = "--precision int8 --calibrate data --compute-accuracy --images data"
    status, text = run(f"build {own} {eight} --save s")
    if not builds_eight_bits():
        assert status == 1, text
        assert "tensorrt-rtx==1.7" in text, text
        return
    assert status == 0, text
    facts = json.loads(Path("s/saved.json").read_text())
    assert facts["run"]["precision"] == "int8"
    for said in ("peaks of 4 samples", "judged by top1 within", "on 4 samples", "luck may decide"):
        assert said in str(facts["caveats"])
    assert not machine.gpu() or run("verify s")[0] == 0


def test_export_calibrates_a_file_on_files(run, dense_onnx):
    path, weight = dense_onnx()
    x = torch.randn(64, 16)
    np.save("x.npy", x)
    line = f"export {path} --inputs x.npy --precision int8 --calibrate x.npy --out int8.onnx"
    assert "by the error that you accept" in run(line)[1]
    assert run(f"{line} --tolerance 0.05")[0] == 0
    assert 1e-3 < compare(OrtRunner("int8.onnx")(x), x @ weight).error < 0.05
    assert "preprocessing is not known" in run(f"{line} --calibrate {PHOTOS[0].parent}")[1]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("backend", ["tensorrt", "torch.compile"])
def test_eight_bits_run_on_the_gpu_and_are_saved(backend, precision, tmp_path, run):
    skip_before_ada(precision)
    model, call = first_token()
    typical = [call(1024)]  # 32 samples miss the peaks of other calls, which are then clipped
    options = {"calibration": typical, "tolerance": 0.2, "save": tmp_path / "s", "seconds": 0.01}
    row = benchmark(model, call(32), backends=[f"{backend}:{precision}"], **options).rows[1]
    assert row["status"] == "ok", row
    assert row["precision"] == precision, row
    assert row.get("saved"), row
    assert row["error"] > 0.005
    status, text = run("verify s")
    assert status == 0, text


@pytest.mark.gpu
def test_torch_tensorrt_takes_fp8_and_says_that_it_has_no_int8():
    pytest.importorskip("tensorrt_rtx")
    skip_before_ada("fp8")
    x = torch.randn(32, 32)
    backends = ["torch-tensorrt:int8", "torch-tensorrt:fp8"]
    _, int8, fp8 = benchmark(mlp(), x, backends=backends, calibration=[x], tolerance=0.2).rows
    assert "Use tensorrt:int8" in int8["reason"]
    assert fp8["status"] == "ok", fp8
    assert fp8["engines"] == 1, fp8
