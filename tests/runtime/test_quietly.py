"""Silencing libraries, from several threads at once."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from trtkit.progress import quietly


def is_quiet():
    return not logging.getLogger("a library").isEnabledFor(logging.ERROR)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_blocks_in_threads_may_end_in_any_order(order):
    filters_before = list(warnings.filters)
    threads = [ThreadPoolExecutor(1) for _ in order]
    blocks = [quietly() for _ in order]
    for thread, block in zip(threads, blocks, strict=True):
        thread.submit(block.__enter__).result()

    for index in order:
        assert is_quiet()
        threads[index].submit(blocks[index].__exit__, None, None, None).result()
        threads[index].shutdown()

    assert not is_quiet()
    assert warnings.filters == filters_before


def test_warnings_are_hidden_inside_and_shown_again_after_an_error():
    with warnings.catch_warnings(record=True, action="always") as shown:
        with pytest.raises(KeyError), quietly():
            warnings.warn("inside", stacklevel=1)
            raise KeyError
        warnings.warn("after", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["after"]
