import re

import nbformat
import numpy as np
import pytest
import torch

from nbhelpers.lesson.exercise_bank import EXERCISES
from nbhelpers.lesson.exercises import check
from nbhelpers.paths import NOTEBOOKS


def defined(code, name):
    scope = {"np": np, "torch": torch, "check": check}
    exec(code, scope)
    return scope[name]


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_stubs_are_not_attempted_and_folded_solutions_are_right(path):
    cells = [cell.source for cell in nbformat.read(path, 4).cells]
    places = [i for i, source in enumerate(cells) if "# your answer" in source]
    assert 2 <= len(places) <= 3
    for place in places:
        name = re.search(r"check\((\w+)\)", cells[place])[1]
        assert "not attempted" in repr(check(defined(cells[place], name)))
        assert "<summary>Hint" in cells[place + 1]
        solution = re.search(r"Solution.*```python(.*)```", cells[place + 1], re.DOTALL)[1]
        assert check(defined(solution, name))


@pytest.mark.parametrize("name", EXERCISES)
def test_wrong_answers_are_told_what_is_wrong(name):
    others = {"One case gave 'hm'": lambda *_: "hm", "ZeroDivisionError": lambda *_: 1 / 0}
    for said, wrong in (EXERCISES[name].mistakes | others).items():

        def answer(*args, wrong=wrong):
            return wrong(*args)

        answer.__name__ = name
        verdict = check(answer)
        assert not verdict
        assert said in repr(verdict)
