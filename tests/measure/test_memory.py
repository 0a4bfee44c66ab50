"""A frozen heap makes collections quick, and keeps nothing alive once it ends."""

import gc
import weakref

import pytest

from trtkit.measure.memory import PYTHONS_OWN_FROZEN, frozen_heap, release_unused


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def thawed():
    was_frozen = gc.get_freeze_count() > PYTHONS_OWN_FROZEN
    gc.unfreeze()
    yield
    gc.unfreeze()
    if was_frozen:
        gc.freeze()


def test_what_is_made_and_dropped_inside_is_released(thawed):
    with frozen_heap():
        assert gc.get_freeze_count() > PYTHONS_OWN_FROZEN
        dropped = weakref.ref(Cycle())
        release_unused()
        assert dropped() is None


def test_what_was_frozen_is_released_afterwards(thawed):
    held = [Cycle()]
    dropped = weakref.ref(held[0])
    with frozen_heap():
        held.clear()
    release_unused()
    assert dropped() is None


def test_the_programs_own_freeze_is_kept(thawed):
    gc.freeze()
    with frozen_heap():
        pass
    assert gc.get_freeze_count() > PYTHONS_OWN_FROZEN
