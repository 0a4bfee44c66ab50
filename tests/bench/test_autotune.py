"""The search's decisions, on forms whose times are given and not measured."""

import math

import pytest

from trtkit.bench.autotune import STREAMS, Search, tries_in
from trtkit.bench.variant import Variant

# What each choice multiplies the time by.
EFFECTS = {"stem": 1.2, "attention": 0.7, "shortcuts": 0.9, "pointwise": 1.5, STREAMS: 0.95}
IDLE_RULE = "added masks"


class ScriptedSearch(Search):
    """A search in which a form is just its choice. `wrong` and `broken` name a rule at fault."""

    def __init__(self, wrong, broken):
        variant = Variant("tensorrt", "fp16")
        super().__init__(model=None, trial=None, variant=variant, seconds=0, exact=False)
        self.wrong = wrong
        self.broken = broken
        self.best = ()
        self.built = []

    @property
    def outcomes(self):
        return {step["step"]: step["outcome"] for step in self.steps}

    def _build(self, choice):
        self.built.append(choice)
        if self.broken in choice:
            raise MemoryError("out of memory")
        return choice

    def _problem(self, form):
        return "DIFFERS" if self.wrong in form else None

    def _time(self, *forms):
        return [math.prod(EFFECTS[name] for name in form) for form in forms]

    def _effective(self, names):
        return tuple(name for name in names if name != IDLE_RULE)


@pytest.fixture
def search(tmp_path):
    def run(tries, wrong=None, broken=None):
        found = ScriptedSearch(wrong, broken)
        found.cached = found.choose([*EFFECTS, IDLE_RULE], tries, tmp_path / "decision.json")
        return found

    return run


def test_the_usual_winners_come_first_together_and_then_single_changes(search):
    found = search(99)
    assert list(found.outcomes.items()) == [
        ("stem + attention + shortcuts", "kept"),
        (STREAMS, "kept"),
        ("without stem", "kept"),
        ("pointwise", "no faster"),
        ("without attention", "no faster"),
        ("without shortcuts", "no faster"),
    ]
    assert found.choice == ("attention", "shortcuts", STREAMS)
    assert found.best == found.choice
    assert len(found.built) == len(set(found.built)) == 6
    assert "not exact" not in found.summary()


@pytest.mark.parametrize("tries", [0, 1, 2])
def test_a_search_makes_its_number_of_tries_and_is_not_remembered_if_cut_short(search, tries):
    for _ in range(2):
        found = search(tries)
        assert len(found.built) == tries
        assert not found.cached
        assert "no time left for " in found.summary()


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_one_bad_rule_does_not_cost_the_others_and_the_search_is_not_remembered(search, fault):
    for _ in range(2):
        found = search(99, **{fault: "shortcuts"})
        assert found.choice == ("attention", STREAMS)
        assert not found.cached
        assert found.outcomes["stem + attention + shortcuts"] == "failed"
        assert found.outcomes["shortcuts"] == "failed"


def test_a_finished_search_is_remembered_and_its_choice_is_checked_again(search):
    first = search(99)
    again = search(99)
    assert again.cached
    assert again.outcomes == first.outcomes
    assert again.built == [first.choice]
    now_wrong = search(99, wrong="attention")
    assert not now_wrong.cached
    assert now_wrong.choice == ("shortcuts", STREAMS)


def test_more_seconds_or_a_smaller_graph_give_more_tries():
    assert [tries_in(seconds, 500) for seconds in (0, 1, 200, math.inf)] == [0, 1, 2, 1000]
    assert tries_in(200, 50) == 8
