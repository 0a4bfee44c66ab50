"""A trial finds each kind of wrong variant, and a metric excuses only what it may."""

import itertools
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from nbhelpers import Metric, NbhelpersError, Results, Trial, cast
from trtkit.measure.tables import table

TABLE = torch.randn(50, 8)
IDS = torch.randint(2, 50, (4, 8))
ONES = torch.ones(4, 8, dtype=torch.int64)
X = torch.randn(4, 8)


def tried(fn, reference, *inputs, given=None, **options):
    results = Results()
    trial = Trial(results, reference, *inputs, **options)
    trial.run("one", fn, *(given or inputs), strict=False, repetitions=2)
    return results.rows[0]


def lagging(model):
    held = []

    def fn(x):
        held.append(model(x))
        return held[-2:][0]

    return fn


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("with_reference", [True, False])
@pytest.mark.parametrize("fault", [None, "ignores", "lags", "overwrites"])
def test_stale_answers_are_wrong(batch, with_reference, fault):
    model = nn.Linear(8, 8).requires_grad_(False)
    x = torch.randn(batch, 8)
    expected = model(x)
    fn = {
        None: model,
        "ignores": lambda _: model(x),
        "lags": lagging(model),
        "overwrites": lambda x: expected.copy_(2 * model(x)),
    }[fault]
    row = tried(fn, model if with_reference else None, x, expected=expected)
    assert row["status"] == ("wrong" if fault else "ok")
    cause = {
        None: None,
        "ignores": "gives its answer to the first" if with_reference else "does not follow",
        "lags": "gives its answer to the first" if with_reference else "wrong after another input",
        "overwrites": "relative error",
    }[fault]
    if fault:
        assert cause in row["reason"]
    else:
        assert "second input" in row["checked"]


def test_the_reference_answers_each_case_once():
    calls = []

    def reference(x):
        calls.append(x)
        return x + 1

    trial = Trial(Results(), reference, X, check_inputs=[2 * X])
    variants = {"a": lambda x: x + 1, "b": lambda x: 1 + x}
    for label, fn in variants.items():
        trial.run(label, fn, repetitions=1)
    trial.race({label: (fn, X) for label, fn in variants.items()}, repetitions=1)
    assert len(calls) == len(trial.cases())


@dataclass
class Output:
    values: torch.Tensor


@pytest.mark.parametrize("wrap", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist, Output])
@pytest.mark.parametrize("wrong_call", [2, 10])
def test_one_wrong_call_among_identical_ones_is_caught(wrap, wrong_call):
    numbers = itertools.count(1)

    def fn(x):
        return wrap(-x if next(numbers) == wrong_call else x)

    assert Trial(Results(), wrap, X).judge(fn)["status"] == "wrong"


def test_with_no_reference_only_the_whole_inputs_can_be_checked():
    trial = Trial(Results(), None, X, expected=X)
    with pytest.raises(NbhelpersError, match="no reference"):
        trial.judge(torch.clone, X[:2])


def test_the_timed_input_is_checked_ten_times_however_slow_it_is():
    def slow(x):
        time.sleep(0.04)
        return x + 1

    for fn in (slow, lambda x: x + 1):
        assert tried(fn, lambda x: x + 1, X)["checks"] == 10 + 1  # and once on a second input


def test_a_function_that_changes_its_input_passes_and_spares_the_callers():
    x = 255 * torch.rand(2, 8)
    before = x.clone()
    row = tried(lambda x: x.div_(255), lambda x: x.div_(255), x)
    assert row["status"] == "ok"
    assert row["error"] == 0
    assert "changes its input" in row["note"]
    assert torch.equal(x, before)


def test_a_reference_that_ignores_its_input_proves_nothing():
    row = tried(torch.zeros_like, torch.zeros_like, torch.randn(2, 8))
    assert row["error"] is None
    assert "proves nothing" in row["checked"]


def test_a_check_input_can_show_that_the_reference_does_read_its_input():
    def rare(x):
        return (x == 7).float()

    assert tried(rare, rare, torch.zeros(2), check_inputs=[torch.full((2,), 7.0)])["error"] == 0


@pytest.mark.parametrize(
    "x", [torch.ones(2), torch.zeros(1, 4), torch.tensor([[5, 5]]), np.ones(3)]
)
def test_even_a_flat_input_gets_a_second(x):
    assert (
        tried(lambda x: x + 1, lambda x: x + 1, x)["checked"] == "the timed input, a second input"
    )


def test_further_inputs_are_checked_and_the_worst_is_named():
    further = [torch.randn(3, 8), 100 * torch.randn(5, 8)]
    row = tried(lambda x: x.clamp(-9, 9), torch.clone, torch.randn(2, 8), check_inputs=further)
    assert row["status"] == "wrong"
    assert row["worst"].startswith("check input 2 in sample")


def test_the_first_rows_of_the_inputs_can_be_tried_in_another_type():
    model = nn.Linear(8, 8)
    x = torch.randn(6, 8)
    row = tried(lambda x: model(x.float()).half(), model, x, given=[x[:2].half()])
    assert row["status"] == "ok"
    assert row["batch"] == 2
    assert row["precision"] == "fp16"


def scored(first, second, fn=torch.clone, wrap=lambda score: score):
    scores = iter([first, second])
    results = Results()
    trial = Trial(results, torch.clone, torch.randn(4, 8), score=wrap(lambda *_: next(scores)))
    for label, each in [("reference", torch.clone), ("variant", fn)]:
        trial.run(label, each, strict=False, repetitions=1)
    return results


@pytest.mark.parametrize(
    ("name", "first", "second", "ok"),
    [
        ("wer", 5, 90, False),
        ("WER", 0.05, 0.9, False),
        ("wer", 5, 2, True),
        ("f1", 95, 10, False),
        ("top1", 0.95, 0.2, False),
        ("top1", 0.95, 0.945, True),
        ("mAP", 45.9, np.float32(45.85), True),
        ("map", 45.9, float("nan"), False),
    ],
)
def test_familiar_metrics_gate_and_show(name, first, second, ok):
    limit = 1 if first > 1 else 0.01
    results = scored(first, second, wrap=lambda score: Metric(name, score, limit))
    assert (results.rows[1]["status"] == "ok") == ok
    assert f"{first:g}" in repr(table(results))


def test_a_metric_decides_but_never_excuses_nan_a_shape_or_a_stale_answer():
    def own(score):
        return Metric("loss", score, limit=0.1, higher_is_better=False)

    rough = scored(2.0, 2.05, lambda x: 1.5 * x, own).rows[1]
    assert rough["status"] == "ok"
    assert round(rough["error"], 1) == 0.5
    assert scored(2.0, 2.2, wrap=own).rows[1]["reason"] == "loss is 2.2, and the reference's is 2"
    for fn in (lambda x: x * torch.nan, lambda x: x[:1], lagging(torch.clone)):
        assert scored(2.0, 2.0, fn, own).rows[1]["status"] == "wrong"
    with pytest.raises(NbhelpersError, match="higher_is_better"):
        Metric("loss", print, limit=1)


def test_a_metric_that_cannot_fail_does_not_decide():
    chance = {"top1": 100 / 600, "images": 600}
    assert scored(chance, chance, lambda x: 1.5 * x).rows[1]["status"] == "wrong"


def test_a_low_precision_failure_shows_pytorchs_own_error():
    model = nn.Linear(8, 8)
    x = torch.randn(4, 8)
    row = tried(lambda x: 1.2 * model(x.float()).half(), model, x, given=[x.half()])
    assert "PyTorch's own FP16 error is" in row["reason"]


def test_what_is_typed_is_not_proof():
    results = Results()
    model = nn.Linear(4, 4)
    x = torch.randn(2, 4)
    trial = Trial(results, None, x, expected=model(x))
    claims = {
        "typed": {"backend": "tensorrt", "engines": 1},
        "never called": {"via": (nn.Conv1d(1, 1, 1),)},
        "called": {"via": (model,)},
    }
    for label, claim in claims.items():
        trial.run(label, lambda x: model(x), repetitions=1, **claim)
    assert [row["proof"] for row in results.rows] == ["supplied", "supplied", "seen"]
    assert ["SUPPLIED" in row["ran"] for row in results.rows] == [True, True, False]
    trial.run("no", lambda x: -model(x), strict=False, repetitions=1, status="ok", error=0)
    assert results.row("no")["status"] == "wrong"
    assert results.row("no")["error"] > 1


def test_finalists_take_turns():
    results = Results()
    x = torch.randn(2, 4)
    order = []
    trial = Trial(results, torch.clone, x)
    rivals = {name: (lambda x, name=name: order.append(name) or x + 0, x) for name in "ab"}
    for name, call in rivals.items():
        trial.run(name, *call, repetitions=1)
    order.clear()
    trial.race(rivals, repetitions=12)
    assert len(list(itertools.groupby(order))) >= 10
    assert [row["samples"] for row in results.rows] == [12, 12]
    assert all(row["interleaved"] for row in results.rows)


def pooled(ids, mask):
    return (TABLE[ids] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def up_to(x, lengths):
    return x * (torch.arange(8) < lengths[:, None])


TWO_INPUTS = {
    "a mask of ones": (pooled, IDS, ONES),
    "a mask of one sample": (pooled, IDS[:1], ONES[:1]),
    "a mask of floats": (pooled, IDS, ONES.float()),
    "a mask with padding": (pooled, IDS[:1], torch.tensor([[1, 1, 1, 1, 1, 0, 0, 0]])),
    "a mask of False": (lambda x, hide: x.masked_fill(hide, -torch.inf), X, ONES == 0),
    "a mask that is added": (lambda x, mask: (x + mask).softmax(-1), X, torch.zeros(4, 8)),
    "a mask that selects": (lambda x, keep: x[keep], X, torch.ones(4, dtype=torch.bool)),
    "segments": (lambda ids, kinds: TABLE[ids] + TABLE[kinds], IDS, 0 * ONES),
    "equal lengths": (up_to, X, torch.full((4,), 8)),
    "a gain of one": (torch.mul, X, torch.tensor(1.0)),
    "a step": (lambda x, step: x + TABLE[step], X, torch.tensor(3)),
    "a flag": (lambda x, flag: torch.where(flag, x, -x), X, torch.tensor(True)),
    "a Python number": (torch.mul, X, 0.5),
    "a side input of batch 1": (torch.add, X, torch.randn(1, 8)),
    "an array": (np.add, X.numpy(), np.ones((1, 8), "f")),
    "a dict": (lambda x, more: x + more["bias"], X, {"bias": torch.randn(8)}),
    "texts": (lambda x, texts: x * torch.tensor([*map(len, texts)]), X[:, :2], ["a", "abc"]),
}


@pytest.mark.parametrize("score", [None, Metric("f1", lambda *_: 90.0, limit=1)])
@pytest.mark.parametrize("name", TWO_INPUTS)
def test_a_variant_that_ignores_one_input_is_wrong(name, score, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    reference, x, other = TWO_INPUTS[name]
    trial = Trial(Results(), reference, x, other, score=score)
    assert trial.judge(reference)["checked"].endswith("seen to matter: input 1, input 2")
    assert "a second input for input 2" in trial.judge(lambda x, _: reference(x, other))["reason"]


@pytest.mark.parametrize("batch", [1, 2, 64])
@pytest.mark.parametrize("statistic", [torch.mean, torch.std, torch.amax, torch.amin])
def test_a_frozen_statistic_is_wrong(statistic, batch):
    x = torch.randn(batch, 8)
    assert tried(lambda t: t - statistic(x), lambda t: t - statistic(t), x)["status"] == "wrong"


def test_a_frozen_statistic_of_ids_is_wrong():
    row = tried(lambda i: TABLE[i] - TABLE[IDS].mean(0), lambda i: TABLE[i] - TABLE[i].mean(0), IDS)
    assert row["status"] == "wrong"


def test_an_input_that_does_not_matter_is_no_fault_and_is_not_listed():
    trial = Trial(Results(), lambda a, spare, b: a - b, X, X, X)
    trial.input_names = ["a", "spare", "b"]
    outcome = trial.judge(lambda a, _, b: a - b)
    assert outcome["status"] == "ok"
    assert outcome["checked"].endswith("seen to matter: a, b")


def test_many_inputs_cost_no_more_than_eight_and_all_are_changed():
    inputs = tuple(torch.randn(40, 2, 8))
    trial = Trial(Results(), lambda *x: torch.stack(x), *inputs)
    assert len(trial.cases()) == 9
    assert trial.judge(lambda *x: torch.stack([*x[:-1], inputs[-1]]))["status"] == "wrong"


def test_no_index_grows_and_no_row_is_all_padding_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    columns = torch.tensor([[900, 2, 0, 40]])
    offsets = torch.tensor([0, 3, 5])
    masks = [ONES[:1], ONES[:1, :1], ONES[:1].tril(2), ONES[:1].triu(6), torch.eye(8)[1:2]]
    calls = []
    Trial(Results(), lambda *x: calls.append(x) or 1, columns, offsets, 0 * ONES, *masks).cases()
    assert len(calls) > 5
    for given_columns, given_offsets, zeros, *given_masks in calls:
        assert (given_columns <= columns).all()
        assert (given_offsets <= offsets).all()
        assert not zeros.any()
        assert all(mask.any(1).all() for mask in given_masks)


def test_a_change_that_overflows_fp16_is_not_used():
    def scaled(x, spread):
        return x / (spread + 1e-8)

    trial = Trial(Results(), scaled, X, torch.ones(1, 8))
    assert trial.judge(scaled, X.half(), torch.ones(1, 8).half())["status"] == "ok"
    assert trial.judge(lambda x, _: x)["status"] == "wrong"


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.complex64])
def test_inputs_of_any_type_get_a_second(dtype):
    row = tried(
        lambda x: x.to(torch.complex64), lambda x: x.to(torch.complex64), IDS.tril().to(dtype)
    )
    assert row["status"] == "ok"
    assert row["checked"] == "the timed input, a second input"


def test_what_lies_in_the_padding_may_differ_but_nothing_else():
    def centred(x, lengths, filler=0.0, counted=None):
        real = torch.arange(x.shape[1]) < lengths[:, None]
        mean = (x * real).sum(1, keepdim=True) / (counted or lengths[:, None])
        return (x - mean).where(real, filler)

    trial = Trial(Results(), centred, 3 + torch.randn(4, 32), torch.full((4,), 32))
    outcome = trial.judge(partial(centred, filler=5.0))
    assert outcome["status"] == "ok"
    assert outcome["excused"] == ["a second input for input 2"]
    assert trial.judge(partial(centred, counted=32))["status"] == "wrong"


PASSES = Metric("f1", lambda *_: 90.0, limit=1)


@pytest.mark.parametrize("usual", [1.0, 1.05, 1.5])
@pytest.mark.parametrize("elsewhere", [0.0, -1.0])
@pytest.mark.parametrize("other", [torch.randn(4, 8), X.repeat(2, 1), X[:, :5]])
def test_a_metric_does_not_excuse_a_useless_answer_to_another_call(other, elsewhere, usual):
    trial = Trial(Results(), torch.clone, X, check_inputs=[other], score=PASSES)
    outcome = trial.judge(lambda x: x * (elsewhere if torch.equal(x, other) else usual))
    assert "on check input 1" in outcome["reason"]
    assert outcome["worst"].startswith("check input 1")


@pytest.mark.parametrize(
    ("timed", "other", "ok"),
    [(0.05, 0.49, True), (0.05, 0.51, False), (0.4, 0.79, True), (0.4, 0.81, False)],
)
def test_a_metric_excuses_a_half_or_twice_the_timed_error_and_says_so(timed, other, ok):
    trial = Trial(Results(), torch.clone, X, check_inputs=[X[:1]], score=PASSES)
    assert trial.judge(torch.clone)["excused"] == []
    outcome = trial.judge(lambda x: x * (1 + (timed if len(x) > 1 else other)))
    excused = [case.name for case in trial.cases()[: 3 if ok else 2]]
    assert (outcome["status"] == "ok") == ok
    assert outcome["excused"] == excused


def test_a_metric_needs_a_limit():
    with pytest.raises(TypeError, match="limit"):
        Metric("f1", print)


@pytest.mark.parametrize("limit", [None, -1, float("inf"), float("nan")])
def test_a_limit_must_be_a_number_from_zero_up(limit):
    with pytest.raises(NbhelpersError, match="limit must be"):
        Metric("f1", print, limit=limit)


def test_a_score_with_no_name_is_refused():
    with pytest.raises(NbhelpersError, match="must be a Metric"):
        scored(0.95, 0.95)


def test_an_unfamiliar_score_is_shown_and_excuses_nothing():
    row = scored({"sharpness": 3.0}, {"sharpness": 3.0}, lambda x: 1.2 * x).rows[1]
    assert row["sharpness"] == 3.0
    assert row["status"] == "wrong"


@pytest.mark.parametrize("scores", [{"f1": 0.95}, {"top1": 0.95}, {"top1": 0.95, "images": 500}])
def test_a_limit_is_never_guessed_from_the_size_of_a_score(scores):
    with pytest.raises(NbhelpersError, match=r"Metric\(.*limit="):
        scored(scores, scores)


@pytest.mark.parametrize(
    ("top1", "images", "status"),
    [(82, 500, "ok"), (79, 500, "ok"), (78.8, 500, "wrong"), (75, 20, "ok"), (70, 20, "wrong")],
)
def test_top1_in_percent_may_lose_one_point_or_one_image(top1, images, status):
    row = scored({"top1": 80.0, "images": images}, {"top1": top1, "images": images}).rows[1]
    assert row["status"] == status
    assert row["drop"] == pytest.approx(80 - top1)


def test_a_metric_decides_in_both_directions():
    def share_wrong(fn, x):
        return float((fn(x).argmax(1) != x.argmax(1)).float().mean())

    trial = Trial(Results(), torch.clone, X, score=Metric("wer", share_wrong, limit=0.1))
    assert trial.judge(torch.neg)["status"] == "wrong"
    assert trial.judge(lambda x: 1.2 * x)["status"] == "ok"


def test_a_perfect_score_passes_and_a_scores_name_takes_no_field_of_the_row():
    def decibels(fn, x):
        return -(fn(x) - x).square().mean().log10()

    psnr = Metric("psnr", decibels, limit=1, higher_is_better=True)
    assert tried(torch.positive, torch.clone, X, score=psnr)["status"] == "ok"
    f1 = Metric("f1", lambda *_: {"precision": 0.93, "f1": 0.86}, limit=0.01)
    row = tried(torch.positive, torch.clone, X, score=f1)
    assert row["precision"] == "fp32"
    assert row["precision score"] == 0.93
    assert row["f1"] == 0.86


def test_a_race_finds_each_functions_own_row_when_a_label_is_in_two_scopes():
    results = Results()
    trial = Trial(results, torch.clone, X)
    functions = {"alone": torch.positive, "with its files": lambda x: x + 0}
    for scope, fn in functions.items():
        trial.run("a", fn, repetitions=1, scope=scope)
    trial.race({"a": (functions["alone"], X)}, repetitions=2)
    assert ["interleaved" in row for row in results.rows] == [True, False]


@pytest.mark.parametrize("reference_scores", [True, False])
def test_the_baseline_is_never_a_wrong_variants_score(reference_scores, recwarn):
    def accuracy(fn, x):
        assert reference_scores or fn is not torch.clone
        return 100 * float((fn(x).argmax(1) == X.argmax(1)).float().mean())

    trial = Trial(Results(), torch.clone, X, score=Metric("top1", accuracy, limit=1))
    outcomes = [trial.judge(fn) for fn in (torch.neg, torch.neg, torch.positive, torch.neg)]
    assert [each["status"] for each in outcomes] == ["wrong", "wrong", "ok", "wrong"]
    assert outcomes[-1]["gate"] == "top1 within 1 of 100"
    assert ("gate" in outcomes[0]) == reference_scores
    assert bool(recwarn) == (not reference_scores)


def test_a_race_checks_its_functions_and_finds_its_own_models_rows():
    results = Results(model="first")
    trials = [Trial(results, torch.clone, X), Trial(results, torch.clone, X, model="second")]
    for trial in trials:
        trial.run("a", torch.clone, repetitions=1)
        trial.run("b", lambda x: 1.1 * x, repetitions=1, tolerance=0.2)
    with pytest.warns(UserWarning, match="a was wrong when timed in turns"):
        trials[0].race({"a": (torch.neg, X), "b": (lambda x: 1.1 * x, X)}, repetitions=2)
    assert [row["status"] for row in results.rows] == ["wrong", "ok", "ok", "ok"]
    assert ["interleaved" in row for row in results.rows] == [True, True, False, False]


@pytest.mark.gpu
def test_a_reference_kept_on_the_cpu_is_scored_on_the_gpu():
    model = nn.Linear(8, 8)
    places = []

    def score(fn, x):
        places.append(fn(x).device.type)
        return 90.0

    trial = Trial(Results(), model, X, score=Metric("f1", score, limit=1))
    outcome = trial.judge(cast(model, torch.float32, device="cuda"), X.cuda())
    assert outcome["status"] == "ok"
    assert places == ["cuda", "cuda"]
    assert not model.weight.is_cuda
