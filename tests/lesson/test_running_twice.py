"""Notebook 00 times a model with autograd on, which at its batch takes most of a GPU's memory."""

import time
import weakref
from types import SimpleNamespace

import nbformat
import torch

from nbhelpers import compare
from trtkit.paths import NOTEBOOKS


def test_no_cell_that_times_with_autograd_keeps_its_activations(monkeypatch):
    """The cells run on the CPU, where autograd holds on to tensors just as it does on a GPU."""
    event = SimpleNamespace(record=lambda: None, elapsed_time=lambda end: 0.0)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    x = torch.randn(2, 4)
    scope = {"model": model, "x": x, "expected": model(x).detach(), "compare": compare}
    scope |= {"torch": torch, "time": time, "results": SimpleNamespace(notes={})}
    activations = []
    model[0].register_forward_hook(lambda _, __, made: activations.append(weakref.ref(made)))

    cells = nbformat.read(NOTEBOOKS / "00_measuring.ipynb", 4).cells
    for words in ("def stopwatch", "def waited", "warm, waited for", "cuda.Event", "for autograd"):
        (source,) = (c.source for c in cells if c.cell_type == "code" and words in c.source)
        for _ in range(2):
            exec(source, scope)
            assert not [held for held in activations if held() is not None], words
    assert len(activations) == 8
