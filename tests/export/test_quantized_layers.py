"""Both quantizers reach the layers that they can, name the rest, and look at their result."""

import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from awkward_models import Does
from timm.layers import StdConv2d
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.pytorch_utils import Conv1D

from nbhelpers import (
    NbhelpersError,
    OrtRunner,
    TrtRunner,
    build_engine,
    cast,
    compare,
    export_onnx,
    export_program,
    quantize,
    quantize_int8,
    rewrite,
)
from trtkit.errors import BuildFailed
from trtkit.export import plain_onnx
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.tracing import Trace
from trtkit.runtime import libraries

pytestmark = pytest.mark.filterwarnings("error:Not quantized")


def weight_scales(path):
    """List each operator whose weight and input are quantized, with its count of weight scales."""
    graph = onnx.load(path).graph
    sizes = {tensor.name: torch.Size(tensor.dims).numel() for tensor in graph.initializer}
    scales = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            scales[node.output[0]] = sizes[node.input[1]]  # a KeyError if it is computed
        elif node.op_type in ("Transpose", "Reshape") and node.input[0] in scales:
            scales[node.output[0]] = scales[node.input[0]]
    nodes = [node for node in graph.node if set(node.input[:2]) <= scales.keys() and node.input[1:]]
    return [(node.op_type, scales[node.input[1]]) for node in nodes]


def with_head(*layers):
    return nn.Sequential(*layers, nn.Linear(8, 4)).eval()


def convolution():
    return nn.Conv1d(8, 6, 1)


LAYERS = {
    "dense": (lambda: nn.Linear(8, 8), ("MatMul", 1)),
    "GPT-2's dense": (lambda: Conv1D(8, 8), ("MatMul", 1)),
    "convolution": (convolution, ("Conv", 6)),
    "transposed": (lambda: nn.ConvTranspose1d(8, 6, 1), ("ConvTranspose", 6)),
    "transposed in groups": (lambda: nn.ConvTranspose1d(8, 6, 1, groups=2), ("ConvTranspose", 1)),
    "parametrized": (lambda: parametrizations.weight_norm(convolution()), ("Conv", 6)),
    "weight norm": (lambda: nn.utils.weight_norm(convolution()), ("Conv", 6)),
    "pruned": (lambda: prune.l1_unstructured(convolution(), "weight", 0.5), ("Conv", 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_is_quantized(name, tmp_path):
    make, expected = LAYERS[name]
    model = with_head(make())
    x = torch.randn(4, 8, 8)
    before = model(x)
    path = export_onnx(quantize(model, [x]), x, tmp_path / "m.onnx")
    assert weight_scales(path) == [expected]
    assert compare(OrtRunner(path)(x), before, 0.05)
    assert torch.equal(model(x), before)


def test_one_large_channel_does_not_round_the_others_away():
    model = with_head(convolution())
    model[0].weight.data[0] *= 1000
    x = torch.randn(4, 8, 8)
    assert compare(quantize(model, [x])(x)[:, 1:], model(x)[:, 1:], 0.05)


def test_fp8_leaves_convolutions_and_says_so(tmp_path):
    model = with_head(convolution(), nn.Linear(8, 8))
    x = torch.randn(4, 8, 8)
    with pytest.warns(UserWarning, match=r"FP8 convolutions.*: 0 \(Conv1d\)\.$"):
        quantized = quantize(model, [x], "fp8")
    assert weight_scales(export_onnx(quantized, x, tmp_path / "m.onnx")) == [("MatMul", 1)]
    with pytest.raises(NbhelpersError, match=r"left to quantize.*FP8 convolutions.*INT8"):
        quantize(with_head(convolution()), [x], "fp8")


def test_an_encoder_layer_is_calibrated_and_rounds_in_pytorch_too(tmp_path):
    model = with_head(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    x = torch.randn(4, 8, 8)
    with pytest.warns(UserWarning, match=r": 0.self_attn \(MultiheadAttention\)\.$"):
        quantized = quantize(model, [x])
    with torch.no_grad():
        assert 1e-4 < compare(quantized(x), model(x)).error < 0.05
    assert weight_scales(export_onnx(quantized, x, tmp_path / "m.onnx")) == [("MatMul", 1)] * 2


def test_an_encoder_that_nests_its_batch_is_refused_with_the_fix():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    model = Does(lambda m, x, y: m.encoder(x, src_key_padding_mask=y), encoder=encoder)
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    with pytest.raises(NbhelpersError, match="enable_nested_tensor=False"):
        quantize(model, [(torch.randn(2, 6, 8), padding)])


def test_layers_that_stay_in_floating_point_are_listed():
    layers = with_head(StdConv2d(8, 8, 1), nn.Linear(8, 8))
    model = Does(lambda m, x, _: m.layers(x), layers=layers, spare=nn.Linear(8, 8))
    x = torch.randn(2, 8, 8, 8)
    with pytest.warns(UserWarning, match=r"layers.0 \(StdConv2d\).*not call them: spare"):
        quantize(model, [x])
    quantize(model, [x], leave_out=["layers.0", "spare"])
    with pytest.raises(NbhelpersError, match=r"left to quantize.*StdConv2d"):
        quantize(model, [x], leave_out=["layers.1"])


def by_file(model, calls, folder, **options):
    path = export_onnx(model, calls[0], folder / "m.onnx", check=False)
    return OrtRunner(quantize_int8(path, calls, folder / "int8.onnx", **options))


QUANTIZERS = {
    "module": lambda model, calls, _: quantize(model, calls),
    "file": by_file,
    "file, by percentile": lambda *given: by_file(*given, percentile=99.9),
}


@pytest.mark.parametrize("how", QUANTIZERS)
@pytest.mark.parametrize(("value", "said"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_calibration_data_that_is_not_finite_is_refused(how, value, said, tmp_path):
    calls = list(torch.randn(2, 4, 8))
    calls[1][0, 0] = value
    with pytest.raises(NbhelpersError, match=f"'input' of calibration batch 2 holds {said}"):
        QUANTIZERS[how](with_head(nn.Linear(8, 8)), calls, tmp_path)
    assert not (tmp_path / "int8.onnx").exists()


@pytest.mark.parametrize("how", ["module", "file"])
def test_a_mask_of_minus_infinity_is_calibration_data_like_any_other(how, tmp_path):
    model = Does(lambda m, x, y: (m.layers(x) + y).softmax(1), layers=with_head(nn.Linear(8, 8)))
    call = torch.randn(4, 8), torch.tensor([0, 0, 0, -torch.inf])
    assert compare(QUANTIZERS[how](model, [call], tmp_path)(*call), model(*call), 0.05)


@pytest.mark.parametrize("how", ["module", "file"])
def test_a_result_that_answers_nan_is_refused(how, tmp_path):
    model = Does(lambda m, x, _: m.dense(x) / m.dense(x), dense=nn.Linear(8, 8, bias=False))
    x = torch.rand(2, 8) * torch.tensor([[1], [1e-4]])  # the second sample rounds to zeros
    with pytest.raises(NbhelpersError, match="Once quantized, output 0 is NaN"):
        QUANTIZERS[how](model, [x], tmp_path)
    assert not (tmp_path / "int8.onnx").exists()


@pytest.mark.parametrize("how", ["module", "file"])
def test_a_model_with_nothing_to_quantize_is_refused(how, tmp_path):
    with pytest.raises(NbhelpersError, match="left to quantize"):
        QUANTIZERS[how](nn.Tanh().eval(), [torch.randn(2, 8)], tmp_path)


def test_a_files_transposed_convolution_is_quantized_and_its_einsum_is_listed(tmp_path):
    def step(m, x, _):
        return torch.einsum("bct,bdt->bcd", m.up(x), x)

    model = Does(step, up=nn.ConvTranspose1d(8, 6, 1))
    x = torch.randn(4, 8, 8)
    with pytest.warns(UserWarning, match=r"Not quantized.*\(Einsum\)"):
        runner = by_file(model, [x], tmp_path)
    assert weight_scales(tmp_path / "int8.onnx") == [("ConvTranspose", 6)]
    assert compare(runner(x), model(x), 0.05)


def test_a_weight_that_a_file_shares_is_quantized_only_for_its_matmul(tmp_path):
    def step(m, ids, _):
        return m.table(ids), F.linear(m.table(ids).tanh(), m.table.weight)

    model = Does(step, table=nn.Embedding(20, 16))
    ids = torch.arange(20)
    rows, scores = by_file(model, [ids], tmp_path)(ids)
    assert torch.equal(rows, model.table.weight)
    assert 1e-4 < compare(scores, model(ids)[1]).error < 0.05


def test_a_file_of_an_old_opset_is_converted(tmp_path):
    model = nn.Sequential(convolution(), nn.Softmax(1)).eval()
    x = torch.randn(4, 8, 8)
    torch.onnx.export(model, (x,), tmp_path / "old.onnx", opset_version=11, dynamo=False)
    path = quantize_int8(tmp_path / "old.onnx", [x], tmp_path / "int8.onnx")
    assert weight_scales(path) == [("Conv", 6)]
    assert compare(OrtRunner(path)(x), model(x), 0.05)


def test_a_file_too_large_to_hold_its_weights_is_quantized(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_onnx, "MAX_INSIDE", 1000)
    model = nn.Linear(64, 64).eval()
    x = torch.randn(4, 64)
    assert compare(by_file(model, [x], tmp_path)(x), model(x), 0.05)
    assert OnnxFile(tmp_path / "int8.onnx").weight_files == [tmp_path / "int8.onnx.data"]


def test_tracing_does_not_take_a_quantizer_for_state():
    """If it did, it would run the model on its own device, which on a GPU needs nvcc."""
    x = torch.randn(4, 8)
    half = cast(quantize(with_head(nn.Linear(8, 8)), [x]), torch.float16)
    assert Trace(half, x.half(), None).run().watched.seen.changed == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_quantized_graphs_are_checked_with_no_cuda_extension(
    precision, device, tmp_path, monkeypatch
):
    from modelopt.torch.quantization import tensor_quant

    for loader in ("get_cuda_ext", "get_cuda_ext_fp8"):
        monkeypatch.setattr(tensor_quant, loader, lambda **_: pytest.fail("that needs nvcc"))
    model = Does(lambda m, x, _: m.layers(x)[:, 0], layers=with_head(nn.Linear(8, 8))).to(device)
    x = torch.randn(4, 6, 8, device=device)
    half = cast(quantize(model, [x], precision), torch.float16)
    assert "quantize_op" in export_program(half, x.half()).graph_module.code
    path = export_onnx(rewrite(half, x.half(), ["unread"]), x.half(), tmp_path / "m.onnx")
    assert compare(OrtRunner(path)(x.cpu()), model(x).cpu(), 0.2)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_engine_of_a_quantized_model_with_convolutions_is_right(precision, tmp_path):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs an Ada GPU or a later one")
    model, x = small_cnn_with_dense_layers()
    path = export_quantized(model, x, precision, tmp_path / "m.onnx")
    if precision == "int8" and libraries.is_rtx() and not libraries.is_rtx(at_least="1.7"):
        with pytest.raises(BuildFailed, match=r"cannot build INT8 convolutions\. Leave them out"):
            build_engine(path)
        path = export_quantized(model, x, precision, tmp_path / "m.onnx", leave_out=["2", "5"])
        assert [operator for operator, _ in weight_scales(path)] == ["Gemm"]
    answer = TrtRunner(build_engine(path))(x.half().cuda())
    compare(answer.float().cpu(), model(x), tolerance=0.15).require()


@pytest.mark.parametrize(
    ("precision", "operators"), [("int8", ["Conv", "Conv", "Gemm"]), ("fp8", ["Gemm"])]
)
def test_the_file_of_a_quantized_model_with_convolutions_is_right(precision, operators, tmp_path):
    model, x = small_cnn_with_dense_layers()
    path = export_quantized(model, x, precision, tmp_path / "m.onnx")
    assert [operator for operator, _ in weight_scales(path)] == operators
    compare(OrtRunner(path)(x.half()).float(), model(x), tolerance=0.1).require()


def export_quantized(model, x, precision, path, leave_out=()):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not quantized, because TensorRT-RTX gets FP8")
        quantized = quantize(model, [x], precision, leave_out=leave_out)
    return export_onnx(cast(quantized, torch.float16), x.half(), path)


def small_cnn_with_dense_layers():
    """Its answer depends on its input, because no bias outweighs the signal."""
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1, bias=False),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, stride=2, padding=1, bias=False),
        nn.Flatten(),
        nn.Linear(512, 64),
        nn.ReLU(),
        nn.Linear(64, 32, bias=False),
    )
    return model.eval(), 10 * torch.randn(32, 3, 16, 16)
