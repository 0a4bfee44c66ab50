"""`benchmark` turns every backend into a checked row, and saves only what passed."""

from types import SimpleNamespace

import pytest
import torch
from awkward_models import Does
from torch import nn

from nbhelpers import Metric, NbhelpersError, Results, benchmark, export_onnx, recommend
from trtkit.bench import autotune
from trtkit.measure.trial import Trial
from trtkit.rewrites.rules import RULES

QUICK = {"device": "cpu", "repetitions": 3, "seconds": 0.01}


class RmsNorm(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_failing_backend_is_a_row_and_the_rest_still_run():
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
    baseline, asked = results.rows
    assert asked["status"] == "wrong"
    assert "FP32" in recommend(results)
    assert "No backend that was asked for passed" in baseline["save_error"]
    assert not (tmp_path / "out").exists()


def test_a_faster_baseline_is_saved_only_if_it_was_asked_for(tmp_path, monkeypatch):
    timed_row = Trial.row

    def eager_wins(trial, label, *inputs, **options):
        row = timed_row(trial, label, *inputs, **options)
        return row | {"median_ms": 1.0 if "eager" in label else 9.0}

    def saved_backend(backends):
        rows = benchmark(nn.Tanh(), x, backends=backends, save=tmp_path / "out", **QUICK).rows
        return [row["backend"] for row in rows if row["saved"]]

    monkeypatch.setattr(Trial, "row", eager_wins)
    x = torch.randn(2, 8)
    assert saved_backend(["onnxruntime"]) == ["onnxruntime"]
    assert saved_backend(["onnxruntime", "eager"]) == ["eager"]


def test_a_drop_in_accuracy_fails_the_row():
    def score(fn, x):
        return {"top1": 80.0 if x.dtype == torch.float32 else 78.9, "images": 1000}

    results = benchmark(nn.ReLU(), torch.ones(2), backends=["eager:fp16"], score=score, **QUICK)
    assert results.rows[1]["reason"] == "top1 is 78.9, and the reference's is 80"


def test_an_onnx_file_is_counted_and_run(dense_onnx):
    (row,) = benchmark(dense_onnx()[0], torch.ones(3, 16), **QUICK).rows
    assert row["backend"] == "onnxruntime"
    assert row["batch"] == 3
    assert row["params"] == 256
    assert row["macs"] == 256


def test_an_onnx_file_is_unchecked_until_it_has_a_reference(dense_onnx):
    path, weight = dense_onnx()
    x = torch.randn(3, 16)
    (row,) = benchmark(path, x, **QUICK).rows
    assert row["error"] is None
    assert row["checked"][:9] == "UNCHECKED"
    for reference, status in [(x @ weight, "ok"), (x @ weight.T, "wrong"), (nn.Tanh(), "wrong")]:
        assert benchmark(path, x, reference=reference, **QUICK).rows[0]["status"] == status


def test_an_fp32_file_runs_in_fp16_and_says_how_a_cpu_computes(tmp_path):
    x = 300 + torch.randn(4, 64)
    path = export_onnx(nn.Linear(64, 9).eval(), x, tmp_path / "m.onnx")
    row = benchmark(path, x, precision="fp16", **QUICK).rows[1]
    assert row["precision"] == "fp16"
    assert row["status"] == "ok"
    assert "computes in FP32" in row["ran"]
    assert row["tolerance"] == 0.03  # FP16's limit, though the output is still FP32
    row = benchmark(path, x, precision="fp16", keep_fp32=["Nothing"], **QUICK).rows[1]
    assert "no node or operator named ['Nothing']" in row["reason"]


def test_a_fault_on_a_check_input_fails_the_row_and_is_named():
    quiet = torch.randn(4, 64)
    loud = 300 + torch.randn(4, 64)
    assert benchmark(RmsNorm(), quiet, backends=["eager:fp16"], **QUICK).rows[1]["status"] == "ok"
    row = benchmark(RmsNorm(), quiet, backends=["eager:fp16"], check_inputs=[loud], **QUICK).rows[1]
    assert row["status"] == "wrong"
    assert row["worst"][:13] == "check input 1"


def test_every_variant_is_checked_across_the_range():
    model = Does(lambda _, x, y: x / x.square().sum(1, keepdim=True).sqrt())
    shapes = {"x": ((1, 8), (2, 16), (4, 900))}
    x = 20 + torch.rand(2, 16)
    good, bad = benchmark(model, x, backends=["eager:fp16"], shapes=shapes, **QUICK).rows
    assert all(size in good["checked"] for size in ("min (1x8)", "max (4x900)", "an odd size"))
    assert bad["status"] == "wrong"
    assert bad["worst"][:3] == "max"


def test_inputs_are_matched_by_name_and_a_misfit_is_refused(scorer):
    model, inputs, shapes = scorer
    turned = dict(reversed(inputs(3, 9).items()))
    options = {"backends": ["onnxruntime"], "shapes": shapes, **QUICK}
    arrays = {name: x.numpy() for name, x in inputs(2, 6).items()}
    assert benchmark(model, arrays, check_inputs=[turned], **options).rows[1]["status"] == "ok"
    with pytest.raises(NbhelpersError, match="check input 1 does not fit"):
        benchmark(model, inputs(2, 6), check_inputs=[inputs(2, 99)], **options)


def test_a_metric_decides_and_any_tolerance_can_be_stored(tmp_path):
    model = nn.Linear(64, 9)
    x = torch.randn(4, 64)
    gate = Metric("f1", lambda fn, x: 90.0, limit=1)
    for options, status in [
        ({"tolerance": 1e-9}, "wrong"),
        ({"tolerance": 1e-9, "score": gate}, "ok"),
        ({"tolerance": float("inf")}, "ok"),
    ]:
        results = benchmark(model, x, backends=["eager:fp16"], **options, **QUICK)
        assert results.rows[1]["status"] == status
        assert results.rows[1]["error"] > 1e-9
        results.save(tmp_path / "r.json")


@pytest.mark.gpu
def test_finalists_are_timed_in_turns_on_a_gpu():
    results = benchmark(nn.Linear(8, 8), torch.randn(2, 8), backends=["eager:fp16"], repetitions=5)
    assert [row["interleaved"] for row in results.rows] == [True, True]


@pytest.mark.parametrize(
    ("slower_ms", "spread", "is_a_tie"),
    [(1.02, 0.0, True), (1.1, 0.15, True), (1.2, 0.03, False), (2.0, 1.5, False)],
)
def test_only_a_narrow_margin_is_a_tie(slower_ms, spread, is_a_tie):
    results = benchmark(nn.Tanh(), torch.randn(2, 8), backends=["eager:bf16"], **QUICK)
    fast, slow = (row | {"spread": spread} for row in results.rows)
    rows = [fast | {"median_ms": 1.0}, slow | {"median_ms": slower_ms}]
    assert ("tie" in recommend(Results(rows))) == is_a_tie


def test_a_recommendation_writes_a_long_time_as_the_table_does():
    [row] = benchmark(nn.Tanh(), torch.randn(2, 8), backends=[], **QUICK).rows
    assert ", 1,417 ms" in recommend(Results([row | {"median_ms": 1416.89}]))


def test_each_batch_size_gets_its_own_recommendation():
    results = Results()
    for batch in (2, 4):
        benchmark(nn.Tanh(), torch.randn(batch, 8), backends=[], results=results, **QUICK)
    first, second = recommend(results).splitlines()
    assert first.startswith("Batch 2. Fastest that passed")
    assert second.startswith("Batch 4. Fastest that passed")


@pytest.mark.parametrize(("ms", "outcome"), [(0.5, "kept"), (1.0, "no faster")])
def test_a_tuned_row_reports_its_steps_and_remembers_its_decision(monkeypatch, ms, outcome):
    def timed_by_rule(calls, **_):
        tanh = ["tanh" in getattr(fn.model, "code", "") for fn, *_ in calls]
        return [SimpleNamespace(median_ms=ms if used else 1.0) for used in tanh]

    monkeypatch.setattr(autotune, "interleave", timed_by_rule)
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU())
    options = {"backends": ["eager+tuned"], "exact": False, **QUICK}
    first, again, other_batch = (
        benchmark(model, torch.randn(batch, 16), **options).rows[1] for batch in (8, 8, 9)
    )
    assert first["label"] == "PyTorch eager FP32, rewritten"
    assert first["status"] == "ok"
    assert [(step["step"], step["outcome"]) for step in first["steps"]] == [("tanh GELU", outcome)]
    assert [row["search_cached"] for row in (first, again, other_batch)] == [False, True, False]
    assert (again["error"] > 0) == (outcome == "kept")  # the rule is not exact, so it shows


def test_an_onnx_file_cannot_be_tuned_and_says_so(dense_onnx):
    plain, asked = benchmark(
        dense_onnx()[0], torch.randn(2, 16), backends=["onnxruntime+tuned"], **QUICK
    ).rows
    assert plain["status"] == "ok"
    assert asked["status"] == "failed"
    assert "cannot run or rewrite an ONNX file" in asked["reason"]


def test_the_users_cudnn_settings_are_left_alone(tmp_path, monkeypatch):
    cudnn = torch.backends.cudnn
    seen = set()
    for name, value in {"allow_tf32": False, "deterministic": True, "benchmark": False}.items():
        monkeypatch.setattr(cudnn, name, value)

    def score(fn, x):  # called for the reference, each variant and the saved form
        seen.add((cudnn.allow_tf32, cudnn.deterministic))
        return {"sharpness": 90.0}

    options = {"backends": [], "score": score, "save": tmp_path / "out"}
    assert benchmark(nn.Tanh(), torch.randn(2, 8), **options, **QUICK).rows[0]["saved"]
    assert seen == {(False, True)}
    assert not cudnn.benchmark


def test_the_search_keeps_no_wrong_rule_and_stays_inside_its_limits(monkeypatch):

    def drop_dense(graph, node):
        if node.target is not torch.ops.aten.linear.default:
            return False
        return graph.put(node, nn.Identity(), node.args[0])

    def steps(**options):
        model = nn.Sequential(nn.Linear(256, 256), nn.GELU())
        rows = benchmark(model, torch.randn(64, 256), backends=["eager+tuned"], **options, **QUICK)
        assert rows.rows[1]["status"] == "ok"
        return {step["step"]: step["outcome"] for step in rows.rows[1]["steps"]}

    monkeypatch.setitem(RULES, "too good", drop_dense)
    assert steps() == {"too good": "failed"}  # by default, no rule that approximates is tried
    untried = steps(search_seconds=0, exact=False)
    assert untried == dict.fromkeys(["tanh GELU", "too good"], "no time left")


def test_stated_rules_are_applied_with_no_search():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU())
    options = {"backends": ["eager+tuned"], **QUICK}
    row = benchmark(model, torch.randn(8, 16), rules=["stem", "tanh GELU"], **options).rows[1]
    assert row["rules"] == ["tanh GELU"]
    assert row["error"] > 0
    assert row["note"] == "Not exact: tanh GELU"
    assert "steps" not in row
    with pytest.raises(NbhelpersError, match="rules must be a list of any of"):
        benchmark(model, torch.randn(8, 16), rules=["no such rule"], **options)


def test_counting_a_model_with_a_branch_does_not_break_it():
    def either(m, x, y):
        return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,))

    model = Does(either)
    x = torch.rand(2, 4)
    rows = benchmark(model, x, check_inputs=[-x], backends=["onnxruntime"], **QUICK).rows
    assert [row["status"] for row in rows] == ["ok", "ok"]
