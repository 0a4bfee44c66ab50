"""Checkpoints as training loops write them."""

import collections
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from nbhelpers import NbhelpersError
from trtkit.models.tensor_files import load_weights


def model(layers=2):
    parts = {f"fc{number}": nn.Linear(4, 4) for number in range(layers)}
    return nn.Sequential(collections.OrderedDict(norm=nn.BatchNorm1d(4), **parts))


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


class Runs:
    def __reduce__(self):
        return open, ("ran", "w")


OBJECTS = {
    "best_acc": np.float64(0.9),
    "history": np.arange(3),
    "hyper_parameters": {"data": Path("data"), "counts": collections.defaultdict(int, a=1)},
    "callback": Runs(),
}
LOSS = {"criterion.weight": torch.ones(4)}
# Each takes the trained weights and other ones, and gives a checkpoint and what is passed over.
FORMS = {
    "plain": lambda own, other: (own, ""),
    "DataParallel": lambda own, other: ({"epoch": 3, "model": under("module.", own)}, ""),
    "objects": lambda own, other: ({"state_dict": own, **OBJECTS}, ""),
    "a loss beside it": lambda own, other: (own | LOSS, "criterion"),
    "Lightning": lambda own, other: ({"state_dict": under("net.", own) | LOSS}, "criterion"),
    "compiled inside": lambda own, other: (under("backbone._orig_mod.", own), ""),
    "one part compiled": lambda own, other: (
        {key.replace("fc1.", "fc1._orig_mod."): value for key, value in own.items()},
        "",
    ),
    "EMA first": lambda own, other: ({"model_ema": other, "weights": own}, "model_ema"),
    "EMA inside": lambda own, other: (
        {"state_dict": under("ema.module.", other) | under("encoder.", own)},
        "ema",
    ),
    "equal copies": lambda own, other: ({"model": own, "net": own}, "net"),
    "a best score": lambda own, other: ({"model": own, "best": torch.tensor(0.9)}, "best"),
    "EMA alone": lambda own, other: ({"ema": own}, ""),
    "a teacher": lambda own, other: (under("teacher.", other) | under("model.", own), "teacher"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_trained_weights_load_and_the_rest_is_named(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = model().state_dict()
    fresh = model()
    checkpoint, others = FORMS[form](trained, model().state_dict())
    torch.save(checkpoint, "last.ckpt")
    said = load_weights(fresh, "last.ckpt")
    assert said == "weights from last.ckpt" + (f" (passed over: {others})" if others else "")
    assert all(torch.equal(value, trained[key]) for key, value in fresh.state_dict().items())
    assert not Path("ran").exists()


def test_safetensors_load_too(tmp_path):
    trained = model()
    fresh = model()
    safetensors.torch.save_file(trained.state_dict(), tmp_path / "w.safetensors")
    load_weights(fresh, tmp_path / "w.safetensors")
    assert torch.equal(fresh.fc1.weight, trained.fc1.weight)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda: model(3).state_dict(), r"has 2 others \['fc2"),
        (lambda: {"net": model(1).state_dict()}, r"lacks 2 weights \['fc1"),
        (lambda: {"left": model().state_dict(), "right": model().state_dict()}, "several such"),
        (lambda: {"model": model().state_dict(), "net": model().state_dict()}, "several such"),
        (lambda: model().state_dict() | {"adapter.weight": torch.ones(4)}, r"others \['adapter"),
        (lambda: {"model": model().state_dict(), "head": nn.Linear(4, 2).state_dict()}, "head"),
        (lambda: under("net.", model().state_dict()) | {"mean": torch.ones(4)}, r"\['mean"),
        (model, "could run code"),
    ],
    ids=[
        "deeper",
        "shallower",
        "two models",
        "two models in usual places",
        "a further layer",
        "a head beside it",
        "a wrapper's normalization",
        "a pickled module",
    ],
)
def test_a_checkpoint_of_another_model_is_refused(content, said, tmp_path):
    torch.save(content(), tmp_path / "w.pt")
    with pytest.raises(NbhelpersError, match=said):
        load_weights(model(), tmp_path / "w.pt")


def test_a_tied_weight_need_be_stored_only_once(tmp_path):
    def tied():
        made = model()
        made.fc1.weight = made.fc0.weight
        return made

    trained = tied()
    fresh = tied()
    safetensors.torch.save_model(trained, tmp_path / "w.safetensors")
    load_weights(fresh, tmp_path / "w.safetensors")
    assert torch.equal(fresh.fc0.weight, trained.fc0.weight)
    assert torch.equal(fresh.fc1.weight, trained.fc1.weight)


def test_a_buffer_that_the_model_now_makes_itself_is_passed_over(tmp_path):
    fresh = model()
    fresh.fc0.register_buffer("positions", torch.arange(4), persistent=False)
    torch.save(model().state_dict() | {"fc0.positions": torch.arange(4)}, tmp_path / "w.pt")
    assert load_weights(fresh, tmp_path / "w.pt").endswith("(passed over: fc0.positions)")
