"""Building plans, caching them, and saying why a build or a plan is refused."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

from nbhelpers import (
    NbhelpersError,
    OrtRunner,
    TrtRunner,
    build_engine,
    export_onnx,
    quantize_int8,
)
from trtkit import machine
from trtkit.paths import cache_folder
from trtkit.runtime import cache, cache_files, libraries
from trtkit.runtime.plan import Plan

pytestmark = pytest.mark.builder
SHAPES = {"x": ((1, 16), (4, 16), (8, 16))}


def test_a_second_build_is_a_cache_hit_under_any_name(dense_onnx):
    path, _ = dense_onnx()
    first = build_engine(path, SHAPES)
    second = build_engine(path.rename(path.with_name("renamed.onnx")), SHAPES)
    assert not first.cached
    assert second.cached
    assert first.data == second.data


def test_each_change_rebuilds_and_says_why(dense_onnx):
    build_engine(dense_onnx()[0], SHAPES)
    assert "weights" in build_engine(dense_onnx(seed=1)[0], SHAPES).reason
    assert "shapes changed" in build_engine(dense_onnx()[0], {"x": [(2, 16)] * 3}).reason
    assert "precision changed" in build_engine(dense_onnx(dtype=np.float16)[0], SHAPES).reason
    assert "options changed" in build_engine(dense_onnx()[0], SHAPES, tf32=False).reason
    assert len(cache_files.entries()) == 5
    assert cache_files.clear() == 5
    assert not build_engine(dense_onnx()[0], SHAPES).cached


@pytest.mark.parametrize(("key", "said"), [("gpu", "GPU"), ("tensorrt", "TensorRT version")])
def test_a_plan_from_elsewhere_is_not_reused(dense_onnx, key, said):
    path, _ = dense_onnx()
    built = build_engine(path, SHAPES)
    cache_files.clear()
    recipe = {name: built.metadata[name] for name in cache.CHANGES} | {key: "another"}
    cache.get_or_build(recipe, path, lambda: (built.data, {}))
    assert f"{said} changed" in build_engine(path, SHAPES).reason


def test_an_fp16_plan_is_about_half_the_size(dense_onnx):
    full = build_engine(dense_onnx(batch=4, dtype=np.float32, width=2048)[0])
    half = build_engine(dense_onnx(batch=4, dtype=np.float16, width=2048)[0])
    assert full.precision == "fp32"
    assert half.precision == "fp16"
    assert 0.45 < len(half.data) / len(full.data) < 0.6


@pytest.mark.parametrize(
    ("batch", "shapes", "said"),
    [
        ("batch", None, r"'x' has the dynamic shape \(-1, 16\).*shapes="),
        (4, SHAPES, r"'x' has shape \(4, 16\), so it cannot take \(1, 16\)"),
        ("batch", {"z": SHAPES["x"]}, r"'z', but the model's inputs are \['x'\]"),
        ("batch", {"x": ((4, 16), (2, 16), (8, 16))}, "min <= opt <= max"),
        ("batch", {"x": (1, 16)}, "three shapes"),
        ("batch", {"x": ((1,), (2,), (3,))}, "cannot take"),
    ],
)
def test_bad_ranges_are_explained(dense_onnx, batch, shapes, said):
    with pytest.raises(NbhelpersError, match=said):
        build_engine(dense_onnx(batch=batch)[0], shapes)


def test_external_weights(dense_onnx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    path, _ = dense_onnx(save_as_external_data=True, location="w.bin", size_threshold=0)
    assert not build_engine(path, SHAPES).cached
    weights = tmp_path / "w.bin"
    weights.write_bytes(np.ones(256, np.float32).tobytes())
    assert "weights" in build_engine(path, SHAPES).reason
    weights.unlink()
    with pytest.raises(NbhelpersError, match=r"w\.bin, which is missing"):
        build_engine(path, SHAPES)


def test_an_unknown_operator_is_named_with_its_node(vendor_onnx):
    with pytest.raises(NbhelpersError, match=r"node 'mystery' \(SecretSauce, com\.vendor\)"):
        build_engine(vendor_onnx)


@pytest.mark.parametrize("content", [b"", b"hello, world"])
def test_a_file_that_is_not_onnx(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(NbhelpersError, match=r"m\.onnx.* not an ONNX model"):
        build_engine(tmp_path / "m.onnx")


def test_builders_of_one_plan_build_it_once(dense_onnx):
    path, _ = dense_onnx()
    with ThreadPoolExecutor(3) as pool:
        plans = list(pool.map(lambda _: build_engine(path, SHAPES), range(3)))
    assert sorted(plan.cached for plan in plans) == [False, True, True]


def test_half_written_entries_are_never_loaded(dense_onnx):
    path, _ = dense_onnx()
    whole = build_engine(path, SHAPES).data
    (entry,) = cache_folder("engines").glob("*.plan")
    entry.write_bytes(whole[:-10])
    assert "damaged" in build_engine(path, SHAPES).reason
    entry.with_suffix(".plan.json").unlink()  # stopped between the two writes
    assert not build_engine(path, SHAPES).cached


def test_a_full_disk_loses_neither_the_plan_nor_the_cache(dense_onnx, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path, _ = dense_onnx()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space"):
        patch.setattr("os.fsync", full_disk)
        build_engine(path, SHAPES).check("the plan")
    assert cache_files.entries() == []


def test_ctrl_c_stops_a_build_and_caches_nothing(dense_onnx, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.std.tqdm.set_postfix_str", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_engine(dense_onnx()[0], SHAPES)
    assert cache_files.entries() == []


@pytest.mark.parametrize("with_metadata", [True, False])
def test_bad_plans_say_what_they_are(dense_onnx, tmp_path, with_metadata):
    if not (with_metadata or libraries.is_rtx()):
        pytest.skip("only TensorRT-RTX's header is read")
    onnx_path, _ = dense_onnx()
    plan = build_engine(onnx_path, SHAPES)
    path = plan.save(tmp_path / "m.plan")
    if not with_metadata:
        (tmp_path / "m.plan.json").unlink()
    assert Plan.load(path).data == plan.data
    cases = {
        "is empty": b"",
        "is truncated": plan.data[:1000],
        "is an ONNX model": onnx_path.read_bytes(),
        "is not a TensorRT plan": b"hello",
    }
    if libraries.is_rtx():
        cases["another version, TensorRT-RTX 1.0"] = plan.data[:25] + b"\0" + plan.data[26:]
    if with_metadata:
        cases["is damaged"] = plan.data[:-4] + b"oops"
    for said, content in cases.items():
        path.write_bytes(content)
        with pytest.raises(NbhelpersError, match=rf"m\.plan .*{said}.*build_engine"):
            TrtRunner(path)


def test_schema_1_metadata_opens_whole(dense_onnx, tmp_path):
    path = build_engine(dense_onnx()[0], SHAPES).save(tmp_path / "m.plan")
    stored = json.loads((tmp_path / "m.plan.json").read_text()) | {"theirs": 1}
    assert stored["schema"] == 1
    assert stored["precision"] == "fp32"
    assert stored["source"] == "dense.onnx"
    (tmp_path / "m.plan.json").write_text(json.dumps(stored))
    assert Plan.load(path).metadata == stored


def test_several_dynamic_inputs_build(scorer, tmp_path):
    model, inputs, shapes = scorer
    plan = build_engine(export_onnx(model, inputs(1, 5), tmp_path / "m.onnx", shapes), shapes)
    assert plan.metadata["shapes"]["tokens"] == [[1, 2], [2, 6], [4, 12]]


def test_zoo_models_build_or_say_why_not(eval_data):
    assert build_engine(eval_data / "onnx/mnist-8/model.onnx").precision == "fp32"
    with pytest.raises(NbhelpersError, match=r"node '.+' \(QLinearAdd, com\.microsoft\)"):
        build_engine(eval_data / "onnx/shufflenet-v2-12-int8/model.onnx")


def test_a_plan_says_which_gpus_it_is_for(dense_onnx):
    expected = machine.gpu().name if machine.gpu() else "any RTX GPU from the 30 series on"
    plan = build_engine(dense_onnx(batch=4)[0])
    assert plan.metadata["runs_on"] == expected
    assert f"for {expected}:" in repr(plan)


@pytest.fixture
def conv_onnx(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version:9,opset_import:["":18]> g (float[2,16,8,8] x)=>(float[2,16,6,6] y)'
        "{[conv] a=Conv(x,w) [relu] y=Relu(a)}"
    )
    weight = np.random.RandomState(0).randn(16, 16, 3, 3).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "conv.onnx")
    return tmp_path / "conv.onnx"


def test_an_internal_error_is_one_plain_line(conv_onnx, tmp_path, capfd):
    if libraries.is_rtx(at_least="1.7") or not libraries.is_rtx():
        pytest.skip("this TensorRT builds INT8 convolutions")
    path = quantize_int8(conv_onnx, [torch.randn(2, 16, 8, 8)], tmp_path / "int8.onnx")
    said = r"^[^\n]{0,120}\. Before 1.7, .* INT8 convolutions.*install 'tensorrt-rtx==1.7.*H100\).$"
    with pytest.raises(NbhelpersError, match=said):
        build_engine(path)
    with libraries.without_internal_errors():
        os.write(2, b"anything else\n")
    assert capfd.readouterr().err == "anything else\n"


def test_dynamic_int8_is_refused_with_its_operators(conv_onnx, tmp_path):
    quantize_dynamic(conv_onnx, tmp_path / "dynamic.onnx")
    with pytest.raises(NbhelpersError, match=r"ConvInteger.*DynamicQuantizeLinear"):
        build_engine(tmp_path / "dynamic.onnx")


@pytest.mark.parametrize("use", [build_engine, OrtRunner])
def test_an_output_that_is_not_a_tensor_is_refused_with_its_operator(use, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version:9,opset_import:["":18,"ai.onnx.ml":1]> g (float[2,2] x)=>'
        "(seq(map(int64,float)) y){y=ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(x)}"
    )
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(NbhelpersError, match=r"'y' \(ZipMap\) of m.onnx is not a tensor"):
        use(tmp_path / "m.onnx")
