import runpy

import pytest
import torch
import torchvision
from torch import nn

from nbhelpers import NbhelpersError, benchmark, compare
from nbhelpers.benchmarking import backends
from nbhelpers.benchmarking.keep import keep
from nbhelpers.benchmarking.run import _subject, recommend
from nbhelpers.measuring.tensors import tensors_in

QUICK = {"device": "cpu", "repetitions": 3}


class RmsNorm(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_failing_back_end_is_a_row_and_the_rest_still_run():
    model = Branching()
    results = benchmark(model, torch.ones(2, 3), backends=["onnxruntime", "eager:fp16"], **QUICK)
    assert [row["status"] for row in results.rows] == ["ok", "failed", "ok"]
    assert "data-dependent" in results.rows[1]["reason"]
    assert model.training


def test_running_out_of_memory_is_a_row():
    class Greedy(nn.Module):
        def forward(self, x):
            return x + 1 if x.dtype == torch.float32 else torch.empty(2**60, dtype=torch.uint8)

    results = benchmark(Greedy(), torch.ones(2), backends=["eager:fp16"], **QUICK)
    assert "allocate" in results.rows[1]["reason"]


def test_a_wrong_variant_is_never_recommended_or_saved(tmp_path):
    x = 300 + torch.randn(4, 64)
    results = benchmark(RmsNorm(), x, backends=["eager:fp16"], save=tmp_path / "out", **QUICK)
    assert [(row["status"], row["saved"]) for row in results.rows[:1]] == [("ok", True)]
    assert results.rows[1]["status"] == "wrong"
    assert "FP32" in recommend(results)


def test_a_drop_in_accuracy_fails_the_row():
    def score(fn, x):
        return {"top1": 80.0 if x.dtype == torch.float32 else 78.9, "images": 1000}

    results = benchmark(nn.ReLU(), torch.ones(2), backends=["eager:fp16"], score=score, **QUICK)
    assert results.rows[1]["reason"] == "top-1 is 1.1 points below the reference"


def test_an_onnx_file_is_counted_and_run(dense_onnx):
    (row,) = benchmark(dense_onnx()[0], torch.ones(3, 16), **QUICK).rows
    assert (row["backend"], row["batch"], row["params"], row["macs"]) == (
        "onnxruntime",
        3,
        256,
        256,
    )


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "run.py").write_text("mine")
    with pytest.raises(NbhelpersError, match=r"already holds run\.py"):
        benchmark(nn.ReLU(), torch.ones(2), save=tmp_path, **QUICK)
    assert (tmp_path / "run.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("backend", "device"),
    [("eager", "cpu"), ("onnxruntime", "cpu")]
    + [
        pytest.param(backend, "cuda", marks=pytest.mark.gpu)
        for backend in ("torch.compile", "torch-tensorrt", "tensorrt", "onnxruntime-tensorrt")
    ],
)
def test_what_is_saved_runs_by_itself_at_another_size(scorer, tmp_path, backend, device):
    model, inputs, shapes = scorer
    given, variant = inputs(2, 6), backends.Variant(backend, "fp32")
    subject = _subject(model, given, shapes, device, tmp_path)
    built, folder = backends.build(subject, variant), tmp_path / "out"
    for _ in range(2):  # a second save replaces the first
        keep(built, {"tolerance": 0.01}, subject.inputs_for(variant), model(**given), folder)
    assert "nbhelpers" not in (folder / "run.py").read_text()
    saved = runpy.run_path(str(folder / "run.py"), run_name="__main__")["model"]
    other = inputs(3, 9)
    with torch.no_grad():
        assert compare(saved(*(x.to(device) for x in tensors_in(other))), model(**other))


@pytest.mark.parametrize("side", [32, 34])
def test_a_tuned_row_uses_a_rewrite_that_fits_the_image(side):
    model, x = torchvision.models.resnet18(), torch.randn(1, 3, side, side)
    row = benchmark(model, x, backends=["eager+tuned"], **QUICK).rows[1]
    assert (row["label"], row["status"]) == ("PyTorch eager FP32, rewritten", "ok")
