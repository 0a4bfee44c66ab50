"""The search's decisions, on forms whose times are given and not measured."""

import math

import pytest

from trtkit.bench.autotune import STREAMS, Search, tries_in
from trtkit.bench.variant import Variant

# What each choice multiplies the time by.
EFFECTS = {"stem": 1.2, "attention": 0.7, "shortcuts": 0.9, "pointwise": 1.5, STREAMS: 0.95}


@pytest.fixture
def search(tmp_path):
    def run(tries, wrong=(), broken=()):
        built = []

        def build(choice):
            built.append(choice)
            if set(broken) & set(choice):
                raise MemoryError("out of memory")
            return choice

        found = Search(None, None, Variant("tensorrt", "fp16"), seconds=0, exact=False)
        found.best, found._build = (), build
        found._problem = lambda form: "DIFFERS" if set(wrong) & set(form) else None
        found._race = lambda *forms: [math.prod(EFFECTS[name] for name in form) for form in forms]
        found._effective = lambda names: tuple(name for name in names if name != "added masks")
        cached = found.choose([*EFFECTS, "added masks"], tries, tmp_path / "decision.json")
        return found, {step["step"]: step["outcome"] for step in found.steps}, built, cached

    return run


def test_the_usual_winners_come_first_together_and_then_single_changes(search):
    found, outcomes, built, _ = search(99)
    assert list(outcomes.items()) == [
        ("stem + attention + shortcuts", "kept"),
        (STREAMS, "kept"),
        ("without stem", "kept"),
        ("pointwise", "no faster"),
        ("without attention", "no faster"),
        ("without shortcuts", "no faster"),
    ]
    assert found.best == found.choice == ("attention", "shortcuts", STREAMS)
    assert len(built) == len(set(built)) == 6
    assert "not exact" not in found.summary()


@pytest.mark.parametrize("tries", [0, 1, 2])
def test_a_search_makes_its_number_of_tries_and_is_not_remembered_if_cut_short(search, tries):
    for _ in range(2):
        found, _, built, cached = search(tries)
        assert (len(built), cached) == (tries, False)
        assert "no time left for: " in found.summary()


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_one_bad_rule_does_not_cost_the_others_and_the_search_is_not_remembered(search, fault):
    for _ in range(2):
        found, outcomes, _, cached = search(99, **{fault: ["shortcuts"]})
        assert (found.choice, cached) == (("attention", STREAMS), False)
        assert outcomes["stem + attention + shortcuts"] == outcomes["shortcuts"] == "failed"


def test_a_finished_search_is_remembered_and_its_choice_is_checked_again(search):
    first, outcomes, *_ = search(99)
    assert search(99)[1:] == (outcomes, [first.choice], True)
    found, *_, cached = search(99, wrong=["attention"])
    assert (found.choice, cached) == (("shortcuts", STREAMS), False)


def test_more_seconds_or_a_smaller_graph_give_more_tries():
    assert [tries_in(seconds, 500) for seconds in (0, 1, 200, math.inf)] == [0, 1, 2, 1000]
    assert tries_in(200, 50) == 8
