import ast
import inspect
import re
import runpy
import textwrap
from collections import Counter
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest

from nbhelpers import import_tensorrt
from nbhelpers.exercises.bank import EXERCISES
from nbhelpers.exercises.checker import check
from trtkit.errors import BadInput
from trtkit.paths import NOTEBOOKS

TRIED = runpy.run_path(Path(__file__).with_name("answers.py"))
ANSWERS = TRIED["ANSWERS"]
RIGHT = TRIED["RIGHT"]
WRONG = TRIED["WRONG"]
UNKNOWN = TRIED["UNKNOWN"]
IMPORTS = """
import math, statistics, numpy as np, torch
from collections import Counter
from itertools import groupby
from nbhelpers import in_groups
"""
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
WITH_BUILDER = {name for name, (_, stub, _) in SET.items() if stub.startswith("# needs: builder")}


def case(name, *more):
    marks = [pytest.mark.builder] if name in WITH_BUILDER else []
    return pytest.param(name, *more, marks=marks)


def defined(code, name):
    scope = {"check": check, "trt": import_tensorrt() if name in WITH_BUILDER else None}
    exec(IMPORTS + TRIED["LAYERS"] + TRIED["FIT"] + code, scope)
    return scope[name]


def verdict_on(name, body):
    """Check the notebook's stub with `body` in the place of its own."""
    header = re.search(r"def .*:\n", SET[name][1])[0]
    (first, *rest) = ast.parse(body).body
    if isinstance(first, ast.Expr) and not rest:
        body = f"return {body}"
    return check(defined(header + textwrap.indent(body, "    "), name))


def test_each_notebook_has_exercises_and_six_call_tensorrt():
    counts = Counter(notebook for notebook, *_ in SET.values())
    assert all(2 <= counts[notebook] <= 3 for notebook in CELLS)
    assert len({SET[name][0] for name in WITH_BUILDER}) >= 6


@pytest.mark.parametrize("name", map(case, SET))
def test_stubs_are_not_attempted_and_folded_solutions_are_right(name):
    _, stub, help_ = SET[name]
    arguments = list(inspect.signature(defined(stub, name)).parameters)
    assert (arguments[0] in ("network", "builder")) == (name in WITH_BUILDER)
    assert "not attempted" in repr(check(defined(stub, name)))
    assert "<summary>Hint" in help_
    assert check(defined(re.search(r"Solution.*```python(.*)```", help_, re.DOTALL)[1], name))


def test_every_exercise_is_tried_with_right_and_wrong_answers():
    assert set(SET) <= set(EXERCISES)
    assert set(EXERCISES) == set(ANSWERS)
    for name, answers in ANSWERS.items():
        assert 1 <= list(answers.values()).count(RIGHT) <= len(answers) - 3, name


@pytest.mark.parametrize(
    ("name", "body", "said"),
    [case(name, *answer) for name, answers in ANSWERS.items() for answer in answers.items()],
)
def test_an_answer_gets_its_verdict(name, body, said):
    verdict = verdict_on(name, body)
    assert repr(verdict).startswith(f"{name}: {said if said in (RIGHT, UNKNOWN) else WRONG}")
    assert bool(verdict) == (said == RIGHT)
    assert said in repr(verdict)


@pytest.mark.parametrize("name", map(case, SET))
def test_slips_are_described_in_the_readers_terms(name):
    assert "it raised ZeroDivisionError" in repr(verdict_on(name, "1 / 0"))
    for body in ("print(1); pass", "answer = 1"):
        assert "It gave None. End with `return`" in repr(verdict_on(name, body))
    for body in ("'hm'", "object()", "[]", "(1, 2)", "{}", "torch.ones(2, 2)", "float('nan')"):
        said = repr(verdict_on(name, body))
        assert said.startswith(f"{name}: {WRONG}")
        assert not re.search("0x|raised", said), said


def test_an_exercise_that_speaks_of_export_exports_the_answer():
    for notebook in CELLS.values():
        for task, stub in pairwise(notebook):
            if "# your answer" in stub:
                name = re.search(r"check\((\w+)\)", stub)[1]
                assert EXERCISES[name].exports == ("export" in task), name


def test_only_an_exercise_can_be_checked():
    with pytest.raises(BadInput, match="function itself"):
        check(lambda: 1)
