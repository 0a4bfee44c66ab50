"""The exercises of the Whisper notebook, which are about decoding a batch."""

import torch

from nbhelpers.exercises.bank import RIGHT, Answers, exercise
from trtkit.prefetch import in_groups

END = 9


def _steps(lengths: list[int], batch: int) -> int:
    return sum(max(group) for group in in_groups(lengths, batch))


@exercise(([30, 5, 12, 80, 7, 41, 9], 3), ([20, 3, 55, 8, 21, 4], 2), ([6, 14], 4))
def sorted_steps(lengths: list[int], batch: int) -> Answers:
    ordered = sorted(lengths)
    in_whole_batches = ordered[: len(ordered) // batch * batch]
    yield RIGHT, _steps(ordered, batch)
    yield "That is the job in the order given. Sort it first.", _steps(lengths, batch)
    yield "That is longest first. Start with the shortest.", _steps(ordered[::-1], batch)
    yield "A short last batch takes steps too.", _steps(in_whole_batches, batch)
    yield "One step writes a token for every clip of its batch.", sum(lengths)


def _logits_for(best: list[int]) -> torch.Tensor:
    """Return logits in which each clip's highest is that of its token in `best`."""
    return torch.eye(END + 1)[best] - 3


@exercise(
    (
        _logits_for([4, 2, 7, 5, 1, 3]),
        torch.tensor([[1, 2, 3], [6, 8, END], [7, 7, 7], [0, 5, 5], [6, 6, 6], [3, 0, 3]]),
        END,
    ),
    (_logits_for([0, END, 8]), torch.tensor([[END, END, END], [1, 4, 2], [8, 8, 8]]), END),
    exports=True,
)
def next_tokens(logits: torch.Tensor, recent: torch.Tensor, end: int) -> Answers:
    best = logits.argmax(-1)
    finished = recent[:, -1] == end
    repeats = recent == best[:, None]
    stuck = repeats.all(-1)
    three_alike = (recent == recent[:, :1]).all(-1)

    def ending(clips: torch.Tensor) -> torch.Tensor:
        return best.masked_fill(clips, end)

    yield RIGHT, ending(finished | stuck)
    yield "That is the best token alone. Some clips must get `end` in its place.", best
    yield "A clip that has finished must stay finished.", ending(stuck)
    yield "A clip that would repeat a token for the fourth time must end.", ending(finished)
    yield (
        "One repeat is no loop: all three must equal the best.",
        ending(finished | repeats.any(-1)),
    )
    yield "Three alike may go on, if the best token is another.", ending(finished | three_alike)
