"""Notebook 14's exercises, with answers that readers might give."""

import textwrap

import pytest
import torch

from nbhelpers import check, in_groups

RIGHT = "right, on every case"
ARGUMENTS = {"computed_tokens": "lengths, rows, widths", "positions_from_owners": "owners"}
# Each answer is what the function returns, with the words that its verdict must have.
ANSWERS = {
    "computed_tokens": {
        "sum(rows * fit(b[-1], widths) for b in in_groups(sorted(lengths), rows))": RIGHT,
        "sum(rows * fit(max(b), widths) for b in in_groups(lengths, rows))": "Sort the lengths",
        "sum(rows * fit(n, widths) for n in sorted(lengths)[::-rows])": "shortest to longest",
        "sum(len(b) * fit(b[-1], widths) for b in in_groups(sorted(lengths), rows))": "filled up",
        "sum(rows * b[-1] for b in in_groups(sorted(lengths), rows))": "one of the widths",
        "sum(rows * fit(b[-1] + 1, widths) for b in in_groups(sorted(lengths), rows))": "exactly",
        "sum(fit(b[-1], widths) for b in in_groups(sorted(lengths), rows))": "multiply by",
        "sum(fit(n, widths) for n in lengths)": "share one width",
    },
    "positions_from_owners": {
        "torch.tensor([int(o and (owners[:n] == o).sum()) for n, o in enumerate(owners)])": RIGHT,
        "(owners[:, None] == owners).tril(-1).sum(1)": "padding position 0",
        "(owners[:, None] == owners).tril().sum(1) * (owners > 0)": "Count from 0",
        "torch.arange(len(owners)).where(owners > 0, 0)": "start again",
        "(owners[:, None] == owners).tril(-1).sum(0) * (owners > 0)": "later tokens",
    },
}
CASES = [(name, *answer) for name, answers in ANSWERS.items() for answer in answers.items()]


def fit(length, widths):
    return next(width for width in widths if width >= length)


def verdict_on(name, expression):
    scope = {"torch": torch, "in_groups": in_groups, "fit": fit}
    source = f"""
        def {name}({ARGUMENTS[name]}):
            return {expression}
    """
    exec(textwrap.dedent(source), scope)
    return check(scope[name])


@pytest.mark.parametrize(("name", "expression", "words"), CASES)
def test_an_answer_gets_its_verdict(name, expression, words):
    verdict = verdict_on(name, expression)
    assert bool(verdict) == (words == RIGHT)
    assert words in repr(verdict)
