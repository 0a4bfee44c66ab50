"""Stacking requests into one padded batch. Saved folders carry a copy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Padding:
    """How a text model's tokens are padded.

    Attributes:
        token_id: What fills `input_ids`.
        type_id: What fills `token_type_ids`.
        on_the_left: Whether the padding comes before the text.
        is_declared: Whether the folder's tokenizer states all this. If not, it must be tested.
    """

    token_id: int = 0
    type_id: int = 0
    on_the_left: bool = False
    is_declared: bool = False

    def value_for(self, name: str) -> int:
        """Return what fills the input `name`. The mask gets 0, which hides the padding."""
        if name == "input_ids":
            return self.token_id
        if name == "token_type_ids":
            return self.type_id
        return 0

    def real_tokens(self, length: int, padded_length: int) -> slice:
        """Return where a text of `length` tokens lies in a padded row."""
        start = padded_length - length if self.on_the_left else 0
        return slice(start, start + length)

    def stack(self, name: str, parts: Sequence[np.ndarray], bucket: Sequence[int]) -> np.ndarray:
        """Stack the input `name` of several requests, padded to [rows] or to [rows, tokens]."""
        shape = (*bucket, *parts[0].shape[len(bucket) :])
        batch = np.full(shape, self.value_for(name), parts[0].dtype)
        row = 0
        for part in parts:
            rows = slice(row, row + len(part))
            if len(bucket) == 2:
                batch[rows, self.real_tokens(part.shape[1], bucket[1])] = part
            else:
                batch[rows] = part
            row += len(part)
        batch[row:] = batch[0]  # a row of nothing but padding may not be a valid input
        return batch


def smallest_bucket(size: int, buckets: Sequence[int]) -> int:
    """Return the first of the sorted `buckets` that holds `size`, or `size` if none does."""
    for bucket in buckets:
        if bucket >= size:
            return bucket
    return size
