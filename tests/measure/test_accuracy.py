import pytest
import torch

from trtkit.measure.accuracy import hits, in_whole_batches, top1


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
    assert top1(scores, labels) == 25
    assert hits(scores, labels, 2) == 2
    assert hits(scores, labels, 3) == 3
