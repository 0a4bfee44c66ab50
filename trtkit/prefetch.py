"""Reading files in the background, a batch ahead of the model."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trtkit.errors import BadInput


def in_groups(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    """Cut `items` into a list of slices of `size`, in order. The last may be shorter."""
    if size < 1:
        raise BadInput(f"The batch size must be at least 1, not {size}.")
    return [items[start : start + size] for start in range(0, len(items), size)]


def read_ahead(load: Callable[[Any], Any], groups: Sequence[Sequence[Any]]) -> Iterator[list[Any]]:
    """Yield `[load(item) for item in group]` for each of `groups`, while threads load the next.

    It works only one group ahead, so memory stays bounded. An error in `load` is raised here.

    Example:
        for pictures in read_ahead(load_image, in_groups(paths, 32)):
            print(len(pictures))
    """
    with ThreadPoolExecutor() as pool:
        pending = None
        for group in [*groups, []]:
            started = [pool.submit(load, item) for item in group]
            if pending is not None:
                yield [future.result() for future in pending]
            pending = started
