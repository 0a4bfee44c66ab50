"""The exercises of notebook 14."""

import torch

from nbhelpers.exercises.bank import RIGHT, Answers, exercise
from trtkit.prefetch import in_groups


@exercise(
    ([70, 10, 32, 12, 40, 9, 100], 2, [16, 32, 64, 128]),
    ([5, 60, 7, 20, 30, 6, 16, 8], 3, [8, 20, 64]),
)
def computed_tokens(lengths: list[int], rows: int, widths: list[int]) -> Answers:
    def bucket(length: int) -> int:
        return min(width for width in widths if width >= length)

    batches = in_groups(sorted(lengths), rows)
    unsorted = in_groups(lengths, rows)
    longest_first = in_groups(sorted(lengths, reverse=True), rows)
    longest = [max(batch) for batch in batches]

    yield RIGHT, rows * sum(map(bucket, longest))
    yield "Sort the lengths first.", rows * sum(bucket(max(batch)) for batch in unsorted)
    yield (
        "Sort from shortest to longest.",
        rows * sum(bucket(max(batch)) for batch in longest_first),
    )
    yield (
        "A short last batch is filled up, so it costs as many rows as the others.",
        sum(len(batch) * bucket(max(batch)) for batch in batches),
    )
    yield "Round each batch's longest text up to one of the widths.", rows * sum(longest)
    yield (
        "A text that is exactly as long as a bucket fits in it.",
        rows * sum(bucket(length + 1) for length in longest),
    )
    yield "Every row of a batch has that width: multiply by `rows`.", sum(map(bucket, longest))
    yield "The texts of a batch share one width, its longest text's.", sum(map(bucket, lengths))


@exercise(
    (torch.tensor([1, 1, 1, 2, 2, 0, 0]),),
    (torch.tensor([1, 1, 2, 3, 3, 3, 3, 4]),),
    (torch.tensor([1, 1, 1, 0, 0, 0]),),
)
def positions_from_owners(owners: torch.Tensor) -> Answers:
    same_text = owners[:, None] == owners
    earlier = same_text.tril(-1).sum(1)
    is_token = owners > 0

    yield RIGHT, earlier * is_token
    yield "The texts are right. Now give all the padding position 0.", earlier
    yield "Count from 0: a token is not earlier than itself.", (earlier + 1) * is_token
    yield "Positions start again at each text.", torch.arange(len(owners)) * is_token
    yield (
        "That counts the later tokens of each text. Count the earlier ones.",
        same_text.triu(1).sum(1) * is_token,
    )
