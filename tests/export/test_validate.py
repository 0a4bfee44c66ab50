"""Whatever changes a model checks its own work, and raises no false alarm."""

import random
import runpy
from dataclasses import dataclass
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from awkward_models import Does
from torch import nn
from torch.nn.utils import prune

from nbhelpers import (
    NbhelpersError,
    OrtRunner,
    benchmark,
    cast,
    compare,
    export_onnx,
    export_program,
)
from trtkit.export import exporters as export
from trtkit.export.inputs import ModelInputs
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.validate import assert_equivalent

pytestmark = pytest.mark.filterwarnings("error::UserWarning:nbhelpers", "ignore:Noisy timing")
PLACES = torch.tensor([0, 0, 1, 2, 2, 2])


def step(fn):
    return Does(lambda _, x, y: {"fine": x + 1, "result": fn(x)})


def halved_sums(x):
    return F.avg_pool2d(x, 3, 2, divisor_override=2)


def distances(x):
    """Noise makes the diagonal negative, and so its root NaN."""
    z = F.avg_pool2d(x, 2, divisor_override=1).flatten(1)
    squares = (z * z).sum(1)
    return (squares[:, None] + squares[None] - 2 * z @ z.T + 1e-3).sqrt()


MISTRANSLATED = {
    "a model that noise turns to NaN": lambda: (distances, torch.randn(6, 3, 8, 8)),
    "a pool's divisor": lambda: (halved_sums, torch.randn(1, 2, 9, 9)),
    "the same, traced on zeros": lambda: (halved_sums, torch.zeros(1, 2, 9, 9)),
    "the same in FP16": lambda: (halved_sums, torch.randn(1, 2, 9, 9).half()),
    "the same in BF16": lambda: (halved_sums, torch.randn(1, 2, 9, 9).bfloat16()),
    "a scattered mean": lambda: (
        lambda x: x.new_zeros(3).scatter_reduce(0, PLACES, x, "mean", include_self=False),
        torch.randn(6),
    ),
    "large integers": lambda: (
        lambda x: torch.div(x, 7, rounding_mode="trunc"),
        torch.randint(2**40, 2**41, (8,)),
    ),
    "log sigmoid": lambda: (F.logsigmoid, torch.randn(4, 8) * 60),
}


@pytest.mark.parametrize("name", MISTRANSLATED)
def test_a_wrong_file_is_refused_by_its_output(name, tmp_path):
    fn, x = MISTRANSLATED[name]()
    with pytest.raises(NbhelpersError, match="output 'result' DIFFERS"):
        export_onnx(step(fn), x, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_wrong_at_every_size_is_refused_unless_the_check_is_off(tmp_path):
    x = torch.randn(4, 2, 9, 9)
    shapes = {"x": [(n, 2, 9, 9) for n in (1, 4, 8)]}
    with pytest.raises(NbhelpersError, match="output 'result' DIFFERS"):
        export_onnx(step(halved_sums), x, tmp_path / "m.onnx", shapes)
    assert export_onnx(step(halved_sums), x, tmp_path / "m.onnx", shapes, check=False).exists()


def test_a_heavy_fixed_batch_is_checked_on_two_samples(tmp_path, monkeypatch):
    batches = set()
    call = OrtRunner.__call__
    monkeypatch.setattr(OrtRunner, "__call__", lambda run, x: batches.add(len(x)) or call(run, x))
    monkeypatch.setattr(export, "MAX_MACS", 100)
    x = torch.randn(16, 2, 9, 9)
    conv = nn.Conv2d(2, 2, 1)
    with pytest.raises(NbhelpersError, match="DIFFERS"):
        export_onnx(Does(lambda m, x, _: halved_sums(m.conv(x)), conv=conv), x, tmp_path / "m")
    assert batches == {2}
    export_onnx(Does(lambda m, x, _: m.conv(x).view(16, 162), conv=conv), x, tmp_path / "m")
    assert batches == {2, 16}, "a model that takes no other batch is checked whole"


def test_an_encoder_that_zeroes_its_padding_is_refused_with_the_fix(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    model = Does(lambda m, x, y: m.encoder(x, src_key_padding_mask=y), encoder=encoder)
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    with pytest.raises(NbhelpersError, match=r"output 0 DIFFERS.*enable_nested_tensor=False"):
        export_onnx(model, (torch.randn(2, 6, 8), padding), tmp_path / "m.onnx")


def close_call(dtype):
    """Many winners among scores that differ by less than the type's rounding."""
    conv = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16))
    conv[1].running_var.uniform_(0.5, 2)
    model = Does(lambda m, x, _: m.conv(x).flatten(1).topk(200), conv=conv)
    return cast(model, dtype), torch.randn(2, 3, 16, 16).to(dtype)


def empty_row(_, x, y):
    return (x + (1 - y.to(x.dtype)) * torch.finfo(x.dtype).min).softmax(-1)


NO_FAULTS = {
    "ranks in FP16": lambda: close_call(torch.float16),
    "ranks in BF16": lambda: close_call(torch.bfloat16),
    "ties": lambda: (step(lambda x: x.relu().topk(40).indices), torch.randn(2, 50)),
    "an overflow that changes no answer": lambda: (
        step(lambda x: (x * x).tanh()),
        torch.full((2, 8), 300.0).half(),
    ),
    "an operator that a CPU lacks in FP16": lambda: (
        step(lambda x: F.avg_pool3d(x, 2)),
        torch.randn(1, 2, 4, 4, 4).half(),
    ),
    "an empty mask": lambda: (step(lambda x: (x - 12).sigmoid()), torch.randn(1, 1, 32, 32)),
    "NaN": lambda: (step(torch.log), torch.randn(2, 8)),
    "nothing found": lambda: (step(lambda x: x[x > 99]), torch.randn(9)),
    "a row that is all masked": lambda: (
        Does(empty_row),
        (torch.randn(2, 8).half(), torch.tensor([[1] * 8, [0] * 8])),
    ),
    "FP64": lambda: (nn.Conv1d(2, 4, 3).double().eval(), torch.randn(2, 2, 9).double()),
}


@pytest.mark.parametrize("name", NO_FAULTS)
def test_what_the_model_itself_does_is_no_fault(name, tmp_path):
    model, inputs = NO_FAULTS[name]()
    state = torch.get_rng_state()
    assert export_onnx(model, inputs, tmp_path / "m.onnx").exists()
    assert torch.equal(torch.get_rng_state(), state)


@dataclass(slots=True)
class Memory:
    past: torch.Tensor


def lacking(x):
    """ONNX Runtime has no Tan in FP64."""
    return x.double().tan().float()


def symbolic(x):
    return torch.onnx.ops.symbolic("vendor::Op", [x], dtype=x.dtype, shape=x.shape, version=1)


UNCHECKABLE = {
    "output 'result' is random": lambda: (lambda x: x + torch.randn_like(x), torch.randn(2, 8)),
    "output 'result' is all NaN": lambda: (torch.log, -1 - torch.rand(2, 8)),
    "ONNX Runtime cannot load": lambda: (lacking, torch.rand(2, export.MAX_EVALUATED_VALUES)),
    "torch.onnx.ops.symbolic": lambda: (symbolic, torch.randn(2, 8)),
}


@pytest.mark.parametrize("said", UNCHECKABLE)
def test_what_cannot_be_checked_is_written_only_on_request(said, tmp_path):
    fn, x = UNCHECKABLE[said]()
    with pytest.raises(
        NbhelpersError, match=f"could not be checked.*{said}.*check=False.*no-check"
    ):
        export_onnx(step(fn), x, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    assert export_onnx(step(fn), x, tmp_path / "m.onnx", check=False).exists()


def test_a_model_too_large_to_check_is_refused_before_it_is_traced(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_WEIGHTS", 10)
    model = Does(lambda *_: pytest.fail("the model ran"), dense=nn.Linear(4, 4))
    with pytest.raises(NbhelpersError, match=r"over 10 weights.*check=False"):
        export_onnx(model, torch.ones(1, 4), tmp_path / "m.onnx")


def test_a_small_file_that_onnx_runtime_cannot_load_is_checked_another_way(tmp_path):
    x = torch.rand(1, 2, 9, 9)
    path = export_onnx(step(lacking), x, tmp_path / "m.onnx")
    with pytest.raises(NbhelpersError, match="cannot load"):
        OrtRunner(path)
    with pytest.raises(NbhelpersError, match="output 'result' DIFFERS"):
        export_onnx(step(lambda x: halved_sums(lacking(x))), x, tmp_path / "wrong.onnx")


def test_a_random_program_is_compared_from_one_seed():
    x = torch.randn(2, 8)
    assert export_program(step(lambda x: x + torch.randn_like(x)), x)
    random.seed(0)
    with pytest.raises(NbhelpersError, match="is random"):
        export_program(step(lambda x: x + random.random()), x)


def test_a_random_model_is_found_though_two_of_its_draws_agree():
    draws = cycle([0.5, 0.5, 0.9])
    inputs = ModelInputs({"x": torch.randn(2, 8)})
    with pytest.raises(NbhelpersError, match="is random"):
        assert_equivalent(step(lambda x: x + next(draws)), step(lambda x: x), inputs)


def test_rounding_does_not_excuse_one_wild_value():
    def wild(x):
        return x.flatten().index_fill(0, torch.tensor([5]), 9.0).view_as(x)

    inputs = ModelInputs({"x": torch.randn(1, 1, 1000, 1000).clamp(-1, 1).bfloat16()})
    with pytest.raises(NbhelpersError, match="one value is out"):
        assert_equivalent(nn.Identity(), wild, inputs)


def test_the_tensors_of_a_dataclass_are_outputs_under_its_field_names(tmp_path):
    model = step(lambda x: Memory(x.cumsum(1)))
    x = torch.randn(2, 8)
    path = export_onnx(model, x, tmp_path / "m.onnx")
    assert [value.name for value in OnnxFile(path).model.graph.output] == ["fine", "result_past"]
    assert compare(OrtRunner(path)(x), (x + 1, x.cumsum(1)))


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_a_saved_folder_returns_the_tensors_of_a_dataclass(backend, tmp_path):
    model = Does(lambda m, x, _: Memory(m.dense(x)), dense=nn.Linear(8, 4))
    x = torch.randn(2, 8)
    benchmark(model, x, backends=[backend], device="cpu", repetitions=2, save=tmp_path / "s")
    saved = runpy.run_path(str(tmp_path / "s/run.py"))["model"]
    assert compare(saved.named(x), {"past": model(x).past})


def test_an_object_that_hides_tensors_is_refused_as_an_output(tmp_path):
    model = step(lambda x: SimpleNamespace(boxes=2 * x))
    with pytest.raises(NbhelpersError, match="output 'result' is an object that holds tensors"):
        export_onnx(model, torch.randn(2, 8), tmp_path / "m.onnx")


def cache_of(x):
    cache = transformers.DynamicCache()
    cache.update(x, x, 0)
    return cache


@pytest.mark.parametrize("fn", [cache_of, lambda x: "a label"])
def test_a_cache_or_a_plain_value_is_left_out_with_a_warning(fn, tmp_path):
    with pytest.warns(UserWarning, match="left out: result"):
        assert export_onnx(step(fn), torch.randn(1, 2, 3, 4), tmp_path / "m.onnx").exists()


def test_an_object_is_never_frozen_into_the_file_or_changed(tmp_path):
    def remember(_, x, cache):
        return cache.update(x, x, 0)[0] * 2

    x = torch.randn(1, 2, 3, 4)
    cache = transformers.DynamicCache()
    export_onnx(Does(remember), (x, cache), tmp_path / "m.onnx")
    assert cache.get_seq_length() == 0
    cache.update(x, x, 0)
    for holder in (cache, Memory(x)):
        with pytest.raises(NbhelpersError, match=f"Input 'y' is a {type(holder).__name__}"):
            export_onnx(Does(remember), (x, holder), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_layer_with_computed_weights_is_cast_and_exported(wrap, tmp_path):
    model = wrap(nn.Linear(8, 4)).eval()
    x = torch.randn(2, 8)
    assert compare(cast(model, torch.float16)(x.half()), model(x))
    assert compare(OrtRunner(export_onnx(model, x, tmp_path / "m.onnx"))(x), model(x))


OVERFLOWS = {
    "to zeros": lambda x: x * (x * x).mean(1, keepdim=True).rsqrt(),
    "to minus infinity": lambda x: -(x * x).sum(1),
    "in place": lambda x: x / x.clone().mul_(x),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_fp16_model_that_overflows_is_refused(name, device, tmp_path):
    model = step(OVERFLOWS[name])
    x = (300 + 30 * torch.rand(2, 8)).to(device, torch.float16)
    said = "operator mul_? gives infinity.*output 'result' DIFFERS.*Keep that step in FP32"
    with pytest.raises(NbhelpersError, match=said):
        export_onnx(model, x, tmp_path / "m.onnx")
    with pytest.raises(NbhelpersError, match=said):
        export_program(model, x)
    repaired = step(lambda x: OVERFLOWS["to zeros"](x.float()).to(x.dtype))
    assert export_onnx(repaired, x, tmp_path / "m.onnx").exists()


def test_an_overflow_at_the_end_of_a_range_is_refused(tmp_path):
    model = Does(lambda _, x, y: x.square().sum(1, keepdim=True) + x)
    x = 20 + torch.rand(2, 16).half()
    with pytest.raises(NbhelpersError, match=r"holds at 8 to 1\d\d\. .*NaN or infinite.*FP16"):
        export_onnx(model, x, tmp_path / "m.onnx", {"x": [(1, 8), (2, 16), (4, 900)]})


def test_cast_keeps_complex_values():
    turns = torch.randn(4, dtype=torch.complex64)
    assert torch.equal(cast(Does(None, turns=turns), torch.float16).turns, turns)


@pytest.mark.parametrize("mask", [[-1e9], [0, -1e9], [0.5, -1e9, -1e9], [-torch.inf, 1, torch.inf]])
def test_cast_lets_a_mask_become_minus_infinity(mask):
    half = cast(Does(None, mask=torch.tensor(mask)), torch.float16)
    assert torch.equal(half.mask, torch.tensor(mask).half())


@pytest.mark.parametrize("weight", [[1e5], [1, -1e5], [-1e5, -2e5]])
def test_cast_refuses_to_make_a_weight_infinite(weight):
    model = Does(None, gain=torch.tensor(weight))
    with pytest.raises(NbhelpersError, match=r"'gain' reaches .e\+05.*infinite in torch.float16"):
        cast(model, torch.float16)
    assert cast(model, torch.bfloat16).gain.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_model_on_the_gpu_is_checked_without_a_false_alarm(dtype, tmp_path):
    model, x = close_call(dtype)
    model = model.cuda()
    x = x.cuda()
    assert export_onnx(model, x, tmp_path / "m.onnx").exists()
    assert export.export_program(model, x)
    with pytest.raises(NbhelpersError, match="output 'result' DIFFERS"):
        export_onnx(step(halved_sums), x, tmp_path / "m.onnx")
