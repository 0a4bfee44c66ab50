import itertools

import numpy as np
import pytest
import torch
from torch import nn

from nbhelpers import Metric, NbhelpersError, Results, Trial
from nbhelpers.display import table


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    monkeypatch.setattr("nbhelpers.measuring.timing.WARM_UP_SECONDS", 0)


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
    model, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(batch, 8)
    expected = model(x)
    fn = {
        None: model,
        "ignores": lambda _: model(x),
        "lags": lagging(model),
        "overwrites": lambda x: expected.copy_(2 * model(x)),
    }[fault]
    row = tried(fn, model if with_reference else None, x, expected=expected)
    assert row["status"] == ("wrong" if fault else "ok")
    assert "second input" in row["checked"] or fault


def test_a_function_that_changes_its_input_passes_and_spares_the_callers():
    x = 255 * torch.rand(2, 8)
    before = x.clone()
    row = tried(lambda x: x.div_(255), lambda x: x.div_(255), x)
    assert (row["status"], row["error"]) == ("ok", 0)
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
    assert row["worst"].startswith("check input 2 at [")


def test_the_first_rows_of_the_inputs_can_be_tried_in_another_type():
    model, x = nn.Linear(8, 8), torch.randn(6, 8)
    row = tried(lambda x: model(x.float()).half(), model, x, given=[x[:2].half()])
    assert (row["status"], row["batch"], row["precision"]) == ("ok", 2, "fp16")


def scored(first, second, fn=torch.clone, wrap=lambda score: score):
    scores, results = iter([first, second]), Results()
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
    results = scored({name: first}, {name: second})
    assert (results.rows[1]["status"] == "ok") == ok
    assert f"{first:g}" in repr(table(results))


def test_a_metric_decides_but_never_excuses_nan_a_shape_or_a_stale_answer():
    def own(score):
        return Metric("loss", score, limit=0.1, higher_is_better=False)

    rough = scored(2.0, 2.05, lambda x: 1.5 * x, own).rows[1]
    assert (rough["status"], round(rough["error"], 1)) == ("ok", 0.5)
    assert scored(2.0, 2.2, wrap=own).rows[1]["reason"] == "loss is 2.2, and the reference's is 2"
    for fn in (lambda x: x * torch.nan, lambda x: x[:1], lagging(torch.clone)):
        assert scored(2.0, 2.0, fn, own).rows[1]["status"] == "wrong"
    with pytest.raises(NbhelpersError, match="higher_is_better"):
        Metric("loss", print)


def test_a_metric_that_cannot_fail_does_not_decide():
    chance = {"top1": 100 / 600, "images": 600}
    assert scored(chance, chance, lambda x: 1.5 * x).rows[1]["status"] == "wrong"


def test_a_low_precision_failure_shows_pytorchs_own_error():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    row = tried(lambda x: 1.2 * model(x.float()).half(), model, x, given=[x.half()])
    assert "PyTorch's own FP16 error is" in row["reason"]


def test_what_is_typed_is_not_proof():
    results, model, x = Results(), nn.Linear(4, 4), torch.randn(2, 4)
    claims = {
        "typed": {"backend": "tensorrt", "engines": 1},
        "never called": {"via": (nn.Conv1d(1, 1, 1),)},
        "called": {"via": (model,)},
    }
    for label, claim in claims.items():
        results.run(label, lambda x: model(x), x, expected=model(x), repetitions=1, **claim)
    assert [row["proof"] for row in results.rows] == ["supplied", "supplied", "seen"]
    assert ["SUPPLIED" in row["ran"] for row in results.rows] == [True, True, False]
    results.run("no", torch.neg, x, expected=x, strict=False, repetitions=1, status="ok", error=0)
    assert (results.row("no")["status"], results.row("no")["error"]) == ("wrong", 2)


def test_finalists_take_turns():
    results, x, order = Results(), torch.randn(2, 4), []
    trial = Trial(results, torch.clone, x)
    rivals = {name: (lambda x, name=name: order.append(name) or x + 0, x) for name in "ab"}
    for name, call in rivals.items():
        trial.run(name, *call, repetitions=1)
    order.clear()
    trial.race(rivals, repetitions=12)
    assert len(list(itertools.groupby(order))) >= 10
    assert [(row["samples"], row["interleaved"]) for row in results.rows] == [(12, True)] * 2
