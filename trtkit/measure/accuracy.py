"""Scoring a classifier."""

from collections.abc import Callable
from typing import Any

import torch

from trtkit.prefetch import in_groups


def in_whole_batches(fn: Callable[[Any], torch.Tensor], items: Any, size: int) -> torch.Tensor:
    """Return `fn`'s scores for a tensor or list of items, always giving it `size` at once.

    An engine of fixed shape takes no short batch, so the last is filled with repeats.
    """
    scores = []
    for group in in_groups(range(len(items)), size):
        picks = [group[place % len(group)] for place in range(size)]
        batch = items[picks] if isinstance(items, torch.Tensor) else [items[i] for i in picks]
        scores.append(fn(batch)[: len(group)].float().cpu())
    return torch.cat(scores)


def hits(scores: torch.Tensor, labels: torch.Tensor, k: int = 1) -> int:
    """Count the rows whose label is among their `k` highest scores. A row with a NaN is a miss."""
    scores = scores.float().cpu()
    found = (scores.topk(k).indices == labels.cpu()[:, None]).any(1)
    return int((found & ~scores.isnan().any(1)).sum())


def top1(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the percentage of rows whose highest score is at their label."""
    return 100 * hits(scores, labels) / len(labels)
