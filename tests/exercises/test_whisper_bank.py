"""Notebook 15's exercises, with answers that readers might give."""

import textwrap

import pytest
import torch

from nbhelpers import check, in_groups

RIGHT = "right, on every case"
ARGUMENTS = {"sorted_steps": "lengths, batch", "next_tokens": "logits, recent, end"}
BEST = "logits.argmax(1)"
FINISHED = "(recent[:, 2] == end)"
REPEATS = f"(recent.T == {BEST})"
ALIKE = "(recent.amin(1) == recent.amax(1))"
# Each answer is what the function returns, with the words that its verdict must have.
ANSWERS = {
    "sorted_steps": {
        "sum(g.max() for g in torch.tensor(lengths).sort().values.split(batch))": RIGHT,
        "sum(map(max, in_groups(lengths, batch)))": "Sort it first",
        "sum(sorted(lengths)[::-batch])": "longest first",
        "sum(sorted(lengths)[batch - 1 :: batch])": "short last batch",
        "sum(lengths)": "every clip of its batch",
    },
    "next_tokens": {
        f"torch.where({FINISHED} | ({REPEATS}.sum(0) == 3), end, {BEST})": RIGHT,
        BEST: "best token alone",
        f"torch.where({REPEATS}.all(0), end, {BEST})": "stay finished",
        f"torch.where({FINISHED}, end, {BEST})": "fourth time",
        f"torch.where({FINISHED} | {REPEATS}.any(0), end, {BEST})": "all three",
        f"torch.where({FINISHED} | {ALIKE}, end, {BEST})": "may go on",
        f"torch.tensor([end if r[2] == end or r == [b] * 3 else b "
        f"for r, b in zip(recent.tolist(), {BEST}.tolist())])": "does not export",
    },
}
CASES = [(name, *answer) for name, answers in ANSWERS.items() for answer in answers.items()]


def verdict_on(name, expression):
    scope = {"torch": torch, "in_groups": in_groups}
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
