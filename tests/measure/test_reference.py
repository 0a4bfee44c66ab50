"""The FP32 reference is exact, and leaves the model and PyTorch's settings as they were."""

import pytest
import torch
from torch import nn

from nbhelpers import Fp32Reference, NbhelpersError, Results, Trial, compare
from trtkit.runtime.reference import without_tf32

CUDNN = torch.backends.cudnn
MATMUL = torch.backends.cuda.matmul


def settings():
    found = [op.fp32_precision for op in (MATMUL, CUDNN.conv, CUDNN.rnn)]
    for read in (torch.get_float32_matmul_precision, lambda: CUDNN.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:  # the older and newer flags disagree
            found.append("unreadable")
    return [*found, CUDNN.benchmark]


@pytest.fixture
def own_settings():
    """Undo whatever a test sets."""
    before = settings()
    yield
    torch.set_float32_matmul_precision(before[3])
    CUDNN.allow_tf32 = before[4]
    MATMUL.fp32_precision = before[0]
    CUDNN.benchmark = before[5]


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
        lambda: setattr(CUDNN.conv, "fp32_precision", "ieee"),
        lambda: setattr(CUDNN, "benchmark", True),
    ],
)
def test_tf32_is_off_inside_and_the_settings_come_back_after_an_error(own_settings, choose):
    choose()
    before = settings()
    with pytest.raises(KeyError), without_tf32():
        inside = settings()
        raise KeyError
    assert inside[:3] == ["ieee"] * 3
    assert settings() == before


def test_the_model_runs_with_tf32_off_and_can_read_the_older_flags():
    class Reports(nn.Module):
        def forward(self, x):
            return [CUDNN.allow_tf32, MATMUL.allow_tf32]

    assert not any(Fp32Reference(Reports())(torch.ones(1)))


def test_it_computes_in_fp32_and_leaves_the_model_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).half()
    x = torch.randn(4, 8).half()
    with torch.autocast("cpu"):
        output = Fp32Reference(model)(input=x)
    expected = x.double() @ model[0].weight.double().T + model[0].bias.double()
    assert compare(output, expected, 1e-5)
    assert output.dtype == torch.float32
    assert output.device == x.device
    assert model.training
    assert model[0].weight.dtype == torch.float16
    assert model[0].weight.is_cpu


def test_a_trial_on_it_still_reports_pytorchs_own_error():
    model = nn.Linear(8, 8)
    x = torch.randn(4, 8)
    trial = Trial(Results(), Fp32Reference(model), x)
    row = trial.row("wrong", nn.Linear(8, 8).half(), x.half(), repetitions=1)
    assert "PyTorch's own FP16 error" in row["reason"]


def test_a_function_is_refused():
    with pytest.raises(NbhelpersError, match=r"needs an nn\.Module"):
        Fp32Reference(lambda x: x)


@pytest.mark.gpu
def test_on_a_gpu_it_is_as_exact_as_the_cpu(own_settings):
    torch.set_float32_matmul_precision("high")
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 14 * 14, 256)).eval()
    x = torch.randn(32, 64, 16, 16)
    reference = Fp32Reference(model)
    assert next(reference.parameters()).is_cuda
    assert reference(x).is_cpu
    assert reference(x.cuda()).is_cuda
    assert compare(reference(x), model(x), 5e-5)  # TF32's error is about 3e-4
