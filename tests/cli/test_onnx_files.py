"""ONNX files as other tools write them: each converts and builds, or gets the cause and a hint."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from nbhelpers import OrtRunner, build_engine, compare
from trtkit.export import plain_onnx
from trtkit.export.onnx_file import OnnxFile
from trtkit.runtime.plan import Plan

BENCH = "bench --device cpu --repetitions 2 --model"


def write(graph, path="m.onnx", opset=17, version=8, more=""):
    header = f'<ir_version: {version}, opset_import: ["": {opset}{more}]> '
    onnx.save(onnx.parser.parse_model(header + graph), path)


def saved():
    return json.loads(Path("s/saved.json").read_text())


def with_weights_apart(dense_onnx, folder, seed=0):
    options = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 0}
    path, weight = dense_onnx(seed, batch=2, **options)
    os.mkdir(folder)
    path.rename(f"{folder}/model.onnx")
    os.rename("model.onnx_data", f"{folder}/model.onnx_data")
    return weight


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_two_exports_into_one_folder_keep_their_own_weights(
    run, dense_onnx, monkeypatch, large, precision
):
    monkeypatch.setattr(plain_onnx, "MAX_INSIDE", 0 if large else plain_onnx.MAX_INSIDE)
    weights = {name: with_weights_apart(dense_onnx, name, n) for n, name in enumerate("ab")}
    for name in weights:
        assert (
            run(f"export {name}/model.onnx --precision {precision} --out out/{name}.onnx")[0] == 0
        )
    x = torch.randn(2, 16)
    assert all(compare(OrtRunner(f"out/{n}.onnx")(x), x @ w) for n, w in weights.items())
    assert Path("out/a.onnx.data").exists() == large
    assert "is what this command reads" in run("export a/model.onnx --out a/model.onnx_data")[1]


def test_a_file_in_hugging_faces_cache_converts(run, dense_onnx):
    weight = with_weights_apart(dense_onnx, "blobs")
    x = torch.randn(2, 16)
    os.mkdir("snapshot")
    for number, name in enumerate(["model.onnx", "model.onnx_data"]):
        os.rename(f"blobs/{name}", f"blobs/{number}")
        os.symlink(f"../blobs/{number}", f"snapshot/{name}")
    assert run("export snapshot/model.onnx --precision fp16 --out h.onnx")[0] == 0
    assert compare(OrtRunner("h.onnx")(x), x @ weight)


FORMS = {
    "weights listed as inputs": lambda: write(
        "g (float[2,2] x, float[2,2] w) => (float[2,2] y) <float[2,2] w = {1,2,3,4}>"
        "{ y = MatMul(x, w) }",
        opset=9,
        version=3,
    ),
    "a local function": lambda: write(
        "g (float[2,2] x) => (float[2,2] y) { y = my.Gate(x) }"
        '<domain: "my", opset_import: ["": 17]>'
        "Gate (a) => (b) { k = Constant<value=float[2,2] {1,2,3,4}>() b = Mul(a, k) }",
        more=', "my": 1',
    ),
    "a weight past 65,504": lambda: write(
        "g (float[2,2] x) => (float[2,2] y) { s = Constant<value=float[2] {1e4, 1}>()"
        "z = Constant<value=float[2] {0, 0}>() v = Constant<value=float[2] {1e8, 1}>()"
        "n = BatchNormalization(x, s, z, z, v) w = Constant<value=float[2,8] "
        "{1,2,3,4,5,6,7,8,1,2,3,4,5,6,7,8}>() p = MatMul(n, w) y = Gemm<transB=1>(p, w) }"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_converts_to_fp16(run, form):
    FORMS[form]()
    status, text = run("export m.onnx --precision fp16 --out h.onnx")
    assert status == 0, text
    assert OnnxFile("h.onnx").precision == "fp16", text


def test_axes_of_one_name_share_a_range(run):
    write("g (float[B,T] x, float[T,B] z, float[3] k) => (float[B,B] y) { y = MatMul(x, z) }")
    assert run(f"{BENCH} m.onnx --range x=1x4,2x16,4x32 --save s")[0] == 0
    assert [spec["max"] for spec in saved()["inputs"]] == [[4, 32], [32, 4], [3]]


@pytest.mark.builder
def test_a_question_mark_is_no_name(run):
    write("g (float[1,a,b] x) => (float[1,c,d] y) { y = Relu(x) }")
    model = onnx.load("m.onnx")
    for axis in model.graph.input[0].type.tensor_type.shape.dim[1:]:
        axis.dim_param = "?"
    onnx.save(model, "m.onnx")
    assert build_engine("m.onnx", {"x": [(1, 4, 8), (1, 4, 16), (1, 4, 32)]}).data
    assert run("build m.onnx --range x=1x4x8,1x4x16,1x4x32 --out m.plan")[0] == 0
    assert Plan.load("m.plan").metadata["shapes"]["x"][2] == [1, 4, 32]


def test_a_further_call_is_checked_as_it_was_given(run):
    write("g (float[T,8] a, float[I,8] b) => (float[I,T] y) { y = Gemm<transB=1>(b, a) }")
    for name, texts, images in [("one", 5, 2), ("two", 3, 1)]:
        np.savez(f"{name}.npz", a=torch.randn(texts, 8), b=torch.randn(images, 8))
    flags = "--inputs one.npz --inputs two.npz --range a=1x8,5x8,9x8 --range b=1x8,2x8,4x8"
    assert run(f"{BENCH} m.onnx {flags} --save s")[0] == 0
    stored = {case["name"]: case for case in torch.load("s/example.pt")["others"]}
    assert [len(x) for x in stored["check input 1"]["inputs"]] == [3, 1]


def test_the_files_open_axes_are_the_batch_and_the_picture(run):
    write("g (float[n,h,w,3] x, float[3] k) => (float[n,h,w,3] y) { y = Mul(x, k) }")
    assert run(f"{BENCH} m.onnx --image-size 32 --batch-range 1,2,4 --save s")[0] == 0
    assert [spec["max"] for spec in saved()["inputs"]] == [[4, 32, 32, 3], [3]]
    write("g (float[n,c,h,w] x) => (float[n,c,h,w] y) { y = Relu(x) }")
    assert "Give --input-shape or --range" in run(f"{BENCH} m.onnx --image-size 32")[1]


def test_the_folder_says_which_sizes_were_tried_and_which_failed(run):
    write("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    write("g (float[4,4] x) => (float[4,4] y) { y = Relu(x) }", "fixed.onnx")
    assert run(f"{BENCH} m.onnx --reference fixed.onnx --batch-range 1,4,16 --save s")[0] == 0
    (caveat,) = saved()["caveats"]
    assert "NOT at min (1x4), max (16x4)" in caveat
    assert "NOT at" in run("verify s")[1]


def test_a_file_is_no_reference_for_itself(run):
    write("g (float[4,4] x) => (float[4,4] y) { y = Relu(x) }")
    assert run(f"{BENCH} m.onnx --reference m.onnx --save s")[0] == 0
    assert saved()["unchecked"]
    assert "UNCHECKED" in run("verify s")[1]


def test_a_random_model_gets_the_cause_and_a_fix(run):
    write("g (float[4,4] x) => (float[4,4] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    status, text = run(f"{BENCH} m.onnx")
    assert status == 1
    assert "is random" in text
    assert "noise an input" in text


@pytest.mark.builder
def test_an_input_whose_values_set_a_shape_is_named(run):
    write(
        "g (float[1,1,8,8] masks, float[2] size) => (float[1,1,H,W] y) { s = Cast<to=7>(size)"
        "p = Constant<value=int64[2] {1,1}>() z = Concat<axis=0>(p, s) y = Resize(masks,,,z) }"
    )
    torch.save({"masks": torch.randn(1, 1, 8, 8), "size": torch.tensor([30.0, 40.0])}, "i.pt")
    status, text = run("build m.onnx --inputs i.pt --out m.plan")
    assert status == 1, text
    assert "'size'" in text, text
    assert "set a shape" in text, text
