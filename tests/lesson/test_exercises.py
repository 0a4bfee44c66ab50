import re
from collections import Counter
from itertools import pairwise

import nbformat
import numpy as np
import pytest
import torch

from nbhelpers import import_tensorrt
from nbhelpers.lesson.exercises import ALL, WITH_BUILDER, check
from nbhelpers.paths import NOTEBOOKS

CELLS = {
    path.stem: [cell.source for cell in nbformat.read(path, 4).cells]
    for path in sorted(NOTEBOOKS.glob("[0-9]*.ipynb"))
}
SET = {
    re.search(r"check\((\w+)\)", stub)[1]: (notebook, stub, help_)
    for notebook, cells in CELLS.items()
    for stub, help_ in pairwise(cells)
    if "# your answer" in stub
}


def cases(names):
    return [pytest.param(n, marks=[pytest.mark.builder] * (n in WITH_BUILDER)) for n in names]


def defined(code, name):
    scope = {"np": np, "torch": torch, "check": check}
    scope |= {"trt": import_tensorrt()} if name in WITH_BUILDER else {}
    exec(code, scope)
    return scope[name]


def verdict_on(name, wrong):
    def answer(*args):
        return wrong(*args)

    answer.__name__ = name
    verdict = check(answer)
    assert not verdict
    return repr(verdict)


def test_each_notebook_has_exercises_and_six_call_tensorrt():
    counts = Counter(notebook for notebook, *_ in SET.values())
    assert all(2 <= counts[notebook] <= 3 for notebook in CELLS)
    assert len({SET[name][0] for name in WITH_BUILDER}) >= 6


@pytest.mark.parametrize("name", cases(SET))
def test_stubs_are_not_attempted_and_folded_solutions_are_right(name):
    _, stub, help_ = SET[name]
    assert stub.startswith("# needs: builder") == (name in WITH_BUILDER)
    assert "not attempted" in repr(check(defined(stub, name)))
    assert "<summary>Hint" in help_
    assert check(defined(re.search(r"Solution.*```python(.*)```", help_, re.DOTALL)[1], name))


@pytest.mark.parametrize("name", cases(ALL))
def test_wrong_answers_are_told_what_is_wrong(name):
    others = {"Given (": lambda *_: "hm", "ZeroDivisionError": lambda *_: 1 / 0}
    others["instead of printing"] = lambda *_: print(1)
    for said, wrong in (ALL[name].mistakes | others).items():
        assert said in verdict_on(name, wrong)


def test_a_verdict_gives_the_input_and_the_place_of_the_difference():
    def last_is_off(x):
        return torch.cat([x.flatten(1)[:, :-1], torch.full((len(x), 1), 9.0)], 1)

    said = verdict_on("flatten_any_batch", last_is_off)
    assert "Given (a float32 tensor of shape [2, 4, 3, 3]), at index 0, 35, it gave 9, not" in said
    assert "[2, 4, 9], not a float32 tensor of shape [2, 36]" in verdict_on(
        "flatten_any_batch", lambda x: x.flatten(2)
    )
    assert "Given (30)" in verdict_on("dense_inputs", lambda side: 50 * (side / 4 - 3) ** 2)
