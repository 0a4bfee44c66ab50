"""Scoring a classifier."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trtkit.prefetch import in_groups


def in_whole_batches(
    fn: Callable[..., Tensor], items: Tensor | Sequence[object], size: int
) -> Tensor:
    """Score any number of items with a function that takes only one batch size.

    An engine of fixed shape takes no short batch, so the last is filled with repeats.

    Args:
        fn: Takes a batch, and returns a row of scores for each item.
        items: A tensor, or a list such as one of files.
        size: How many items `fn` takes at once.

    Returns:
        One row for each item, in FP32 on the CPU.

    Example:
        ```python
        scores = in_whole_batches(runner, images, size=32)
        ```
    """
    scores = []
    for group in in_groups(range(len(items)), size):
        filled = [group[place % len(group)] for place in range(size)]
        batch = items[filled] if isinstance(items, Tensor) else [items[i] for i in filled]
        without_repeats = fn(batch)[: len(group)]
        scores.append(without_repeats.float().cpu())
    return torch.cat(scores)


def hits(scores: Tensor, labels: Tensor, k: int = 1) -> int:
    """Count the rows whose label is among their highest scores.

    Args:
        scores: Shape (rows, classes). A row with a NaN is a miss.
        labels: The right class of each row.
        k: How many of the highest scores count.

    Returns:
        The number of such rows.
    """
    scores = scores.float().cpu()
    is_found = (scores.topk(k).indices == labels.cpu()[:, None]).any(1)
    has_nan = scores.isnan().any(1)
    return int((is_found & ~has_nan).sum())


def top1(scores: Tensor, labels: Tensor) -> float:
    """Compute top-1 accuracy.

    Args:
        scores: Shape (rows, classes). A row with a NaN is a miss.
        labels: The right class of each row.

    Returns:
        The percentage of rows whose highest score is at their label.

    Example:
        ```python
        print(f"{top1(runner(images), labels):.1f}% right")
        ```
    """
    return 100 * hits(scores, labels) / len(labels)
