"""An export is right over its whole range, or is refused with the cause."""

import threading

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from awkward_models import REFUSED, RIGHT, Does
from torch import nn

from nbhelpers import (
    NbhelpersError,
    OrtRunner,
    TrtRunner,
    build_engine,
    cast,
    compare,
    export_onnx,
    export_program,
)
from trtkit.error_hints import explain
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.test_inputs import copied


def in_type(inputs, dtype):
    return [x.to(dtype) if x.is_floating_point() else x for x in inputs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("where", ["onnxruntime", pytest.param("tensorrt", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", RIGHT)
def test_right_at_both_inputs(name, where, dtype, tmp_path):
    model, first, shapes, second = RIGHT[name]()
    given = in_type(first, dtype)
    before = copied(given)
    path = export_onnx(cast(model, dtype), given, tmp_path / "m.onnx", shapes)
    assert compare(given, before, 0)
    run = (
        TrtRunner(build_engine(path, shapes), cuda_graph=True)
        if where == "tensorrt"
        else OrtRunner(path)
    )
    for call in (first, second):
        compare(run(*in_type(call, dtype)), model(*copied(call))).require()


@pytest.mark.parametrize("said", REFUSED)
def test_refused_with_the_cause(said, tmp_path):
    model, first, shapes, _ = REFUSED[said]()
    with pytest.raises(NbhelpersError, match=said):
        export_onnx(model, first, tmp_path / "m.onnx", shapes)
    assert not list(tmp_path.glob("*.onnx"))


def test_a_program_is_held_to_its_range_too():
    model, first, shapes, _ = next(iter(REFUSED.values()))()
    with pytest.raises(NbhelpersError, match="holds at 16 to 40"):
        export_program(model, first, shapes)


def test_a_length_past_the_position_table_is_refused(tmp_path):
    model = Does(lambda m, x, _: x + m.places[: x.shape[1]], places=torch.randn(50))
    with pytest.raises(NbhelpersError, match=r"axis 1 of input 'x'.*holds at 2 to 50\."):
        export_onnx(model, torch.ones(1, 9), tmp_path / "m.onnx", {"x": ((1, 2), (1, 9), (1, 99))})


def test_constants_stay_and_outputs_keep_their_names(tmp_path):
    class Options(nn.Module):
        def forward(self, x, mask=None, gain=1.0, flip=False):
            return {"scores": x.flip(1) * gain if flip else x, "x": x + (mask is None)}

    model = Options().eval()
    x = torch.randn(2, 8)
    for given in [(x, None, 3.0, True), {"flip": True, "x": x, "gain": 3.0}]:
        path = export_onnx(model, given, tmp_path / "m.onnx")
        assert [value.name for value in OnnxFile(path).model.graph.output] == ["scores", "x_out"]
        assert compare(OrtRunner(path)(x), model(x, None, 3.0, True))


def test_a_half_precision_spectrum_comes_with_a_fix():
    assert "need FP32" in explain(KeyError(torch.complex32))  # as the exporter fails, from a GPU


def test_a_loaded_program_exports_in_fp16(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    x = torch.randn(2, 3, 8, 8)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    loaded = cast(torch.export.load(tmp_path / "m.pt2").module(), torch.float16)
    assert compare(OrtRunner(export_onnx(loaded, x.half(), tmp_path / "m.onnx"))(x), model(x))


@pytest.mark.builder
@pytest.mark.parametrize(
    ("step", "x", "said"),
    [
        (lambda _, x, y: x[x > 0], torch.randn(9), "NonZero.*topk"),
        (lambda _, x, y: torchvision.ops.nms(x, x[:, 0], 0.5), torch.rand(9, 4), "NonMax.*topk"),
        (lambda _, x, y: x.T.float(), torch.ones(2, 3, dtype=torch.uint8), "only cast uint8"),
        (lambda _, x, y: x.index_add(0, x[:, 0].long(), x), torch.rand(3, 4), "ScatterND.*one-hot"),
        (lambda _, x, y: F.fold(x, (4, 4), 2, stride=2), torch.rand(1, 8, 4), "Col2Im.*shuffle"),
    ],
)
def test_what_tensorrt_rtx_cannot_build_comes_with_a_fix(step, x, said, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    with pytest.raises(NbhelpersError, match=f"(?s){said}") as refused:
        build_engine(export_onnx(Does(step), x, tmp_path / "m.onnx", check=False))
    assert "Internal Error" not in str(refused.value)
    assert "catchCudaError" not in str(refused.value)


def test_a_file_that_is_too_new_says_what_to_do(dense_onnx):
    path = dense_onnx()[0]
    model = OnnxFile(path).model
    model.ir_version = 99
    path.write_bytes(model.SerializeToString())
    with pytest.raises(NbhelpersError, match="Upgrade onnxruntime"):
        OrtRunner(path)


def test_a_shared_axis_that_differs_names_both_inputs(scorer, tmp_path):
    model, inputs, shapes = scorer
    runner = OrtRunner(export_onnx(model, inputs(2, 5), tmp_path / "m.onnx", shapes))
    with pytest.raises(NbhelpersError, match=r"'weights' is 7.*'tokens' is 5"):
        runner(inputs(2, 5)["tokens"], torch.rand(2, 7))


class Head(nn.Conv2d):
    """Caches its grid over the class's defaults, as YOLOv8's head does."""

    seen = None
    grid = torch.empty(0)

    def forward(self, x):
        y = super().forward(x)
        if self.seen != y.shape:
            self.seen = y.shape
            self.grid = torch.arange(y.shape[2] * y.shape[3]).to(y)
            self.history.append(self.grid)
        return y.flatten(2) + self.grid


@pytest.mark.parametrize("shapes", [None, {"x": [(n, 3, 32, 32) for n in (1, 2, 4)]}])
def test_a_model_that_caches_exports_and_is_left_as_it_was(shapes, tmp_path):
    model = Head(3, 6, 8, 8).eval()
    x = torch.rand(1, 3, 32, 32)
    model.history = []
    runner = OrtRunner(export_onnx(model, x, tmp_path / "m.onnx", shapes))
    assert model.seen is None
    assert model.history == []
    assert model.weight.requires_grad
    assert type(model(x)) is torch.Tensor
    assert compare(runner(x), model(x))


def test_a_model_that_cannot_be_copied_still_exports(tmp_path):
    model = Does(lambda _, x, y: x.tanh(), lock=threading.Lock())
    x = torch.randn(2, 4)
    assert compare(OrtRunner(export_onnx(model, x, tmp_path / "m.onnx"))(x), x.tanh())


def test_a_learned_attention_bias_exports_as_it_was_loaded(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=64, **sizes)).eval()
    ids = torch.randint(64, (2, 9))
    path = export_onnx(model, {"input_ids": ids}, tmp_path / "m.onnx")
    assert compare(OrtRunner(path)(ids), model(ids))


def test_an_input_that_is_handed_back_keeps_its_name(tmp_path):
    call = torch.randn(2, 8), torch.tensor([8, 3])
    runner = OrtRunner(export_onnx(Does(lambda _, x, y: (2 * x, y)), call, tmp_path / "m.onnx"))
    assert compare(runner(x=call[0], y=call[1]), (2 * call[0], call[1]))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    "shapes", [None, {"x": [(1, 2, 8), (3, 6, 8), (4, 12, 8)], "y": [(1,), (3,), (4,)]}]
)
def test_packed_sequences_are_refused_with_the_fix(kind, shapes, tmp_path):
    def last_state(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return m.rnn(packed)[1][0][-1]

    model = Does(last_state, rnn=kind(8, 16, batch_first=True))
    call = torch.randn(3, 6, 8), torch.tensor([6, 3, 4])
    with pytest.raises(NbhelpersError, match=r"pack_padded_sequence\. Run the layer on the padded"):
        export_onnx(model, call, tmp_path / "m.onnx", shapes)
