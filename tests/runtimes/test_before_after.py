"""Whatever changes a model checks its own work, and raises no false alarm."""

import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from awkward_models import Does
from torch import nn
from torch.nn.utils import prune

from nbhelpers import NbhelpersError, OrtRunner, cast, compare, export_onnx
from nbhelpers.runtimes.exporting import export

pytestmark = pytest.mark.filterwarnings("error::UserWarning:nbhelpers", "error:.*checked")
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
    x, shapes = torch.randn(4, 2, 9, 9), {"x": [(n, 2, 9, 9) for n in (1, 4, 8)]}
    with pytest.raises(NbhelpersError, match="output 'result' DIFFERS"):
        export_onnx(step(halved_sums), x, tmp_path / "m.onnx", shapes)
    assert export_onnx(step(halved_sums), x, tmp_path / "m.onnx", shapes, check=False).exists()


def test_a_heavy_fixed_batch_is_checked_on_two_samples(tmp_path, monkeypatch):
    batches, call = set(), OrtRunner.__call__
    monkeypatch.setattr(OrtRunner, "__call__", lambda run, x: batches.add(len(x)) or call(run, x))
    monkeypatch.setattr(export, "MAX_MACS", 100)
    x, conv = torch.randn(16, 2, 9, 9), nn.Conv2d(2, 2, 1)
    with pytest.raises(NbhelpersError, match="DIFFERS"):
        export_onnx(Does(lambda m, x, _: halved_sums(m.conv(x)), conv=conv), x, tmp_path / "m")
    assert batches == {2}
    with pytest.warns(UserWarning, match="could not be checked.*batch is large"):
        export_onnx(Does(lambda m, x, _: m.conv(x).view(16, 162), conv=conv), x, tmp_path / "m")


def test_an_encoder_that_zeroes_its_padding_is_refused_with_the_cure(tmp_path):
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
    "overflow": lambda: (step(lambda x: x / x.square().sum()), torch.full((2, 8), 300.0).half()),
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


@pytest.mark.parametrize(
    ("fn", "said"),
    [
        (lambda x: x + torch.randn_like(x), "output 'result' is random"),
        (lambda x: Memory(x.cumsum(1)), "left out: result"),
        (lambda x: x.to(torch.int16).amax(1), "could not be checked.*ONNX Runtime"),
    ],
)
def test_what_cannot_be_checked_or_kept_is_exported_with_a_warning(fn, said, tmp_path):
    with pytest.warns(UserWarning, match=said):
        assert export_onnx(step(fn), torch.randn(2, 8), tmp_path / "m.onnx").exists()


def test_an_object_is_never_frozen_into_the_file_or_changed(tmp_path):
    def remember(_, x, cache):
        return cache.update(x, x, 0)[0] * 2

    x, cache = torch.randn(1, 2, 3, 4), transformers.DynamicCache()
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
    model, x = wrap(nn.Linear(8, 4)).eval(), torch.randn(2, 8)
    assert compare(cast(model, torch.float16)(x.half()), model(x))
    assert compare(OrtRunner(export_onnx(model, x, tmp_path / "m.onnx"))(x), model(x))


def test_a_model_that_overflows_by_itself_is_no_fault_of_the_export(tmp_path):
    model = Does(lambda _, x, y: x.square().sum(1, keepdim=True) + x)
    x = 20 + torch.rand(2, 16).half()
    path = export_onnx(model, x, tmp_path / "m.onnx", {"x": [(1, 8), (2, 16), (4, 900)]})
    assert OrtRunner(path)(x[:1, :1].repeat(4, 900)).isinf().all()


def test_cast_keeps_complex_values_and_names_weights_that_overflow():
    turns, mask = torch.randn(4, dtype=torch.complex64), torch.full((4,), -1e9)
    with warnings.catch_warnings(action="error"):
        half = cast(Does(None, turns=turns, mask=mask), torch.float16)
    assert torch.equal(half.turns, turns)
    with pytest.warns(UserWarning, match="infinite: variance"):
        cast(Does(None, variance=torch.tensor([1e5])), torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_model_on_the_gpu_is_checked_without_a_false_alarm(dtype, tmp_path):
    model, x = close_call(dtype)
    model, x = model.cuda(), x.cuda()
    assert export_onnx(model, x, tmp_path / "m.onnx").exists()
    assert export.export_program(model, x)
    with pytest.raises(NbhelpersError, match="output 'result' DIFFERS"):
        export_onnx(step(halved_sums), x, tmp_path / "m.onnx")
