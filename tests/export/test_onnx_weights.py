"""External weights are found wherever a file holds them, and are read whole or refused."""

import os

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from nbhelpers import NbhelpersError, OrtRunner, build_engine, compare
from trtkit.export import plain_onnx
from trtkit.export.fp16 import onnx_to_fp16
from trtkit.export.onnx_file import OnnxFile

WEIGHT = np.arange(16, dtype=np.float32).reshape(4, 4)
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
READABLE = ["initializer", "constant", "function", "function default"]
PLACES = [*READABLE, "sparse initializer", "sparse", "tensor list", "sparse list", "graph list"]


def matrix(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 4])


def model_with_weight_in(place, weight):
    """Return y = x @ w. Where no standard operator has such an attribute, it does not run."""
    product = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([product], "product", [matrix("x")], [matrix("y")])
    model = helper.make_model(graph, opset_imports=OPSETS, ir_version=10)
    indices = numpy_helper.from_array(np.arange(16), "indices")
    sparse = helper.make_sparse_tensor(weight, indices, [4, 4])
    constant = helper.make_node("Constant", [], ["w"], value=weight)
    attributes = {
        "sparse": sparse,
        "tensor list": [weight],
        "sparse list": [sparse],
        "graph list": [helper.make_graph([], "inner", [], [matrix("w")], [weight])],
    }
    if place == "initializer":
        model.graph.initializer.append(weight)
    elif place == "sparse initializer":
        model.graph.sparse_initializer.append(sparse)
    elif place == "constant":
        model.graph.node.insert(0, constant)
    elif place in attributes:
        model.graph.node.insert(0, helper.make_node("Hold", [], ["w"], held=attributes[place]))
    else:
        function = helper.make_function("local", "F", ["x"], ["y"], [constant, product], OPSETS)
        if place == "function default":
            function.attribute_proto.append(helper.make_attribute("weight", weight))
            function.node[0].attribute[0].ClearField("t")
            function.node[0].attribute[0].ref_attr_name = "weight"
        model.functions.append(function)
        model.graph.node[0].CopyFrom(helper.make_node("F", ["x"], ["y"], domain="local"))
    return model


def write(folder, place="initializer", location="w.bin"):
    """Write m.onnx, whose weight lies 64 bytes into another file."""
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[4, 4])
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    weight.external_data.add(key="offset", value="64")
    weight.external_data.add(key="length", value="64")
    folder.mkdir(exist_ok=True)
    (folder / location).write_bytes(bytes(64) + WEIGHT.tobytes())
    (folder / "m.onnx").write_bytes(model_with_weight_in(place, weight).SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("place", PLACES)
def test_other_weights_give_another_fingerprint(place, tmp_path):
    path = write(tmp_path, place)
    before = OnnxFile(path).fingerprint()
    (tmp_path / "w.bin").write_bytes(bytes(64) + WEIGHT.T.tobytes())
    assert OnnxFile(path).fingerprint() != before


@pytest.mark.parametrize("place", PLACES)
def test_weights_that_lack_one_byte_are_refused(place, tmp_path):
    path = write(tmp_path, place)
    os.truncate(tmp_path / "w.bin", 127)
    with pytest.raises(NbhelpersError, match=r"w\.bin is cut short: it has 127 bytes"):
        OnnxFile(path)


@pytest.mark.parametrize(("key", "value"), [("offset", "-4"), ("offset", "x"), ("length", "8")])
def test_a_damaged_entry_is_refused(key, value, tmp_path):
    model = onnx.load(write(tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data.add(key=key, value=value)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(NbhelpersError, match="damaged entry for the weight 'w'"):
        OnnxFile(tmp_path / "m.onnx")


@pytest.mark.parametrize("place", READABLE)
def test_weights_with_a_second_hard_link_are_read(place, tmp_path):
    path = write(tmp_path / "model", place)
    os.link(tmp_path / "model/w.bin", tmp_path / "stored")
    plain = plain_onnx.write(plain_onnx.read_plain(OnnxFile(path)), tmp_path / "plain.onnx")
    assert compare(OrtRunner(plain)(torch.eye(4)), WEIGHT, 0)


def test_weights_with_a_second_hard_link_run(tmp_path):
    path = write(tmp_path / "model")
    os.link(tmp_path / "model/w.bin", tmp_path / "stored")
    assert compare(OrtRunner(path)(torch.eye(4)), WEIGHT, 0)


@pytest.mark.builder
def test_weights_with_a_second_hard_link_build(tmp_path):
    path = write(tmp_path / "model")
    os.link(tmp_path / "model/w.bin", tmp_path / "stored")
    assert build_engine(path).data


def test_weights_outside_the_models_folder_are_not_read(tmp_path):
    path = write(tmp_path / "model", location="../w.bin")
    with pytest.raises(NbhelpersError, match="outside its own folder"):
        plain_onnx.read_plain(OnnxFile(path))


def test_sparse_weights_are_not_dropped_from_a_copy(tmp_path):
    with pytest.raises(NbhelpersError, match="has sparse weights"):
        plain_onnx.read_plain(OnnxFile(write(tmp_path, "sparse initializer")))


@pytest.mark.parametrize("name", ["x", "w"])
def test_fp16_keeps_an_output_that_is_an_input_or_a_weight(name, tmp_path):
    model = model_with_weight_in("initializer", numpy_helper.from_array(WEIGHT, "w"))
    model.graph.output.insert(0, matrix(name))
    onnx.save(model, tmp_path / "m.onnx")
    half = onnx_to_fp16(tmp_path / "m.onnx", tmp_path / "half.onnx")
    x = torch.rand(4, 4)
    assert [value.name for value in OnnxFile(half).model.graph.output] == [name, "y"]
    assert compare(OrtRunner(half)(x), OrtRunner(tmp_path / "m.onnx")(x))


def test_fp16_does_not_clamp_a_large_negative_weight(tmp_path):
    weight = np.diag(np.float32([1, 2, 3, -2e5]))
    model = model_with_weight_in("initializer", numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "m.onnx")
    half = onnx_to_fp16(tmp_path / "m.onnx", tmp_path / "half.onnx")
    x = torch.full((4, 4), 0.01)
    assert compare(OrtRunner(half)(x), x.numpy() @ weight)
