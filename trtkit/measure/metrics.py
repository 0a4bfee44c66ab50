"""Task metrics: how much worse than the reference a variant may score."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trtkit.errors import BadInput
from trtkit.measure.rows import Row

Score = Callable[..., object]
Scores = dict[str, Any]  # numbers by name, and any other fields for a row

HIGHER_IS_BETTER = {
    "top1",
    "top5",
    "accuracy",
    "acc",
    "f1",
    "map",
    "miou",
    "iou",
    "dice",
    "auc",
    "bleu",
}
LOWER_IS_BETTER = {"wer", "cer"}
ROW_FIELDS = Row.__annotations__.keys() - {"images"}  # which a score may not overwrite


@dataclass(frozen=True)
class Metric:
    """Your task's own measure, for `score=`. A variant that keeps it up passes.

    Attributes:
        name: The metric's name, which is also its column.
        score: `score(fn, *inputs)` returns a number, or a dict that has one under `name`.
        limit: How much worse than the baseline a variant may score, in the metric's own units.
        higher_is_better: Familiar names, such as top1, wer, f1 and map, do not need it.
        baseline: The score to keep up. By default it is the reference's.

    Raises:
        BadInput: If the limit is negative, or the metric's direction is not known.

    Example:
        ```python
        accuracy = Metric("top1", lambda fn, x: top1(fn(x), labels), limit=0.5)
        benchmark(model, images, score=accuracy)
        ```
    """

    name: str
    score: Score
    limit: float
    higher_is_better: bool | None = None
    baseline: float | None = None

    def __post_init__(self) -> None:
        if self.higher_is_better is None and not _familiar_direction(self.name):
            raise BadInput(f"Say which way is better for {self.name!r}: give higher_is_better=.")
        if self.limit is None or not 0 <= self.limit < math.inf:
            raise BadInput(f"A metric's limit must be a number from 0 up, not {self.limit}.")

    def __call__(self, fn: Callable[..., object], *inputs: object) -> Scores:
        value = self.score(fn, *inputs)
        scores = dict(value) if isinstance(value, Mapping) else {self.name: value}
        if self.name not in scores:
            raise BadInput(f"The score gave {list(scores)}, and no {self.name!r}.")
        return scores


@dataclass
class Judgment:
    """What a variant's scores mean for its row.

    Attributes:
        fields: The scores and their limit, for the row.
        failure: Why the variant fails, if it does.
        decides: Whether the metric could have failed, and so may excuse a tensor's error.
    """

    fields: Scores = field(default_factory=lambda: {"metrics": []})
    failure: str | None = None
    decides: bool = False


class _Gate(NamedTuple):
    """The one score that judges a row."""

    name: str
    direction: int  # +1 where higher is better, and -1 where lower is
    limit: float


@torch.no_grad()
def run_score(score: Score, fn: Callable[..., object], inputs: Sequence[object]) -> Scores:
    """Call `score(fn, *inputs)`.

    Args:
        score: A `Metric`, or a function that returns metrics by name.
        fn: The variant to score.
        inputs: Its timed call.

    Returns:
        The scores, as plain numbers.

    Raises:
        BadInput: If the scores have no names.
    """
    scores = score(fn, *inputs)
    if not isinstance(scores, Mapping):
        raise BadInput("score must be a Metric, such as Metric('f1', score, limit=0.5).")
    return {name: x.item() if hasattr(x, "item") else x for name, x in scores.items()}


def judge_scores(score: Score, scores: Scores, baseline: Scores) -> Judgment:
    """Hold a variant's scores to a baseline.

    Args:
        score: What gave the scores, and states their limit.
        scores: The variant's.
        baseline: Those to keep up. It is empty if there are none yet.

    Returns:
        What the scores mean for the variant's row.

    Raises:
        BadInput: If a familiar metric comes with no limit.
    """
    judgment = Judgment()
    gate = _gate(score, scores)
    for name, value in scores.items():
        column = f"{name} score" if name in ROW_FIELDS else name
        judgment.fields[column] = value
        if name == "images" or not isinstance(value, int | float):
            continue
        judgment.fields["metrics"].append(column)
        if not math.isfinite(value):
            judgment.fields[column] = None  # JSON has no such number
            is_perfect = gate and name == gate.name and gate.direction * value == math.inf
            if not is_perfect:  # as a PSNR is, for equal images
                judgment.failure = judgment.failure or f"{name} is {value}"

    if gate is None:
        return judgment
    value = scores[gate.name]
    base = baseline.get(gate.name, math.nan)
    if not (math.isfinite(value) and math.isfinite(base)):
        return judgment
    lost = gate.direction * (base - value)
    if gate.name == "top1":
        judgment.fields["drop"] = lost
    judgment.fields["limit"] = gate.limit
    judgment.fields["gate"] = f"{gate.name} within {gate.limit:.3g} of {base:.4g}"
    if lost > gate.limit + 1e-9:
        reason = f"{gate.name} is {value:.4g}, and the reference's is {base:.4g}"
        judgment.failure = judgment.failure or reason
    # An untrained model's top-1 is under its limit, so keeping it up shows nothing.
    judgment.decides = isinstance(score, Metric) or gate.limit < base
    return judgment


def _gate(score: Score, scores: Scores) -> _Gate | None:
    """Find the score that judges a row. A limit is never guessed from the size of a score."""
    if isinstance(score, Metric):
        if score.higher_is_better is None:
            return _Gate(score.name, _familiar_direction(score.name), score.limit)
        return _Gate(score.name, 1 if score.higher_is_better else -1, score.limit)
    if _is_top1_in_percent(scores):
        one_point_or_one_image = max(1, 100 / scores["images"])
        return _Gate("top1", 1, one_point_or_one_image)
    for name in scores:
        if _familiar_direction(name):
            raise BadInput(
                f"The score gave {name!r}, but not how much of it a variant may lose. "
                f"Give score=Metric({name!r}, score, limit=...)."
            )
    return None


def _is_top1_in_percent(scores: Scores) -> bool:
    """Say whether these are the fields of `ImageNetFolder.score`: a percentage of whole images."""
    if "top1" not in scores or not scores.get("images"):
        return False
    correct = scores["top1"] * scores["images"] / 100
    return not math.isfinite(correct) or math.isclose(correct, round(correct), abs_tol=0.01)


def _familiar_direction(name: str) -> int:
    """Return +1 where higher is better, -1 where lower is, and 0 for a name that is not known."""
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    return (plain in HIGHER_IS_BETTER) - (plain in LOWER_IS_BETTER)
