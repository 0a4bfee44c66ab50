"""Reading files in the background, a batch ahead of the model."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from trtkit.errors import BadInput

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def in_groups(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Cut a sequence into batches, in order.

    Args:
        items: Anything that can be sliced.
        size: How many go in a batch. The last may have fewer.

    Returns:
        The slices.

    Raises:
        BadInput: `size` is less than 1.

    Example:
        in_groups([1, 2, 3, 4, 5], 2)  # [[1, 2], [3, 4], [5]]
    """
    if size < 1:
        raise BadInput(f"The batch size must be at least 1, not {size}.")
    return [items[start : start + size] for start in range(0, len(items), size)]


def read_ahead(
    load: Callable[[Item], Loaded], groups: Sequence[Sequence[Item]], threads: int | None = None
) -> Iterator[list[Loaded]]:
    """Load each batch in threads, while the caller works on the one before.

    It works only one batch ahead, so memory stays bounded. An error in `load` is raised here.

    Args:
        load: Reads one item, such as a path.
        groups: The batches of items.
        threads: How many items are loaded at once. By default, a few more than there are cores.

    Yields:
        `[load(item) for item in group]` for each group, in order.

    Example:
        for pictures in read_ahead(load_image, in_groups(paths, 32)):
            print(len(pictures))
    """
    with ThreadPoolExecutor(threads) as pool:
        pending = None
        for group in groups:
            started = [pool.submit(load, item) for item in group]
            if pending is not None:
                yield [future.result() for future in pending]
            pending = started
        if pending is not None:
            yield [future.result() for future in pending]
