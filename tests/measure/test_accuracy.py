import pytest
import torch

from trtkit.measure.accuracy import gate, hits, in_whole_batches, top1
from trtkit.measure.results import passed


@pytest.mark.parametrize("count", [1, 4, 5, 11])
@pytest.mark.parametrize("kind", [torch.tensor, list])
def test_every_item_is_scored_once_and_every_batch_is_whole(count, kind):
    def double(batch):
        assert len(batch) == 4
        return 2 * torch.as_tensor(batch)

    scores = in_whole_batches(double, kind(list(range(count))), 4)
    assert scores.tolist() == [2 * n for n in range(count)]


def test_nan_is_never_a_hit():
    scores = torch.tensor([[3, 2, 1], [3, 2, 1], [torch.nan] * 3, [1, 2, 3]])
    labels = torch.tensor([0, 1, 0, 0])
    assert (top1(scores, labels), hits(scores, labels, 2), hits(scores, labels, 3)) == (25, 2, 3)


@pytest.mark.parametrize(
    ("drop", "images", "ok"),
    [(-2, 600, True), (1, 600, True), (1.17, 600, False), (5, 20, True), (10, 20, False)],
)
def test_the_gate_allows_one_point_or_one_image(drop, images, ok):
    row = {"status": "ok", "median_ms": 1.0}
    gate(row, drop, images)
    assert (passed(row), row["drop"]) == (ok, drop)
