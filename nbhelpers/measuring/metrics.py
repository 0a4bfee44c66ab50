"""Task metrics: how much worse than the reference a variant may score."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbhelpers.errors import BadInput
from nbhelpers.measuring.rows import Row

Score = Callable[..., Any]
HIGHER = ("top1", "accuracy", "acc", "f1", "map", "miou", "iou", "dice", "auc", "bleu", "top5")
LOWER = ("wer", "cer")
TAKEN = Row.__annotations__.keys() - {"images"}  # the fields that a score may not overwrite


@dataclass(frozen=True)
class Metric:
    """Your task's own measure, for `score=`. A variant that keeps it up passes.

    `score(fn, *inputs)` returns a number, or a dict that has one under `name`. A variant fails if
    it is more than `limit` (1.0) worse than `baseline`, which defaults to the reference's score.
    Familiar names, such as top1, wer, f1 and map, need no `higher_is_better`.

    Example:

        accuracy = Metric("top1", lambda fn, x: top1(fn(x), labels), limit=0.5)
        benchmark(model, images, score=accuracy)
    """

    name: str
    score: Score
    limit: Any = None
    higher_is_better: bool | None = None
    baseline: float | None = None
    _stated: bool = field(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.limit is None:
            vars(self).update(limit=1.0, _stated=False)
        if self.higher_is_better is None and not _direction(self.name):
            raise BadInput(f"Say which way is better for {self.name!r}: give higher_is_better=.")
        if not 0 <= self.limit < math.inf:
            raise BadInput(f"A metric's limit must be a number from 0 up, not {self.limit}.")

    def __call__(self, fn: Callable[..., Any], *inputs: Any) -> dict[str, Any]:
        value = self.score(fn, *inputs)
        fields = dict(value) if isinstance(value, Mapping) else {self.name: value}
        if self.name not in fields:
            raise BadInput(f"The score gave {list(fields)}, and no {self.name!r}.")
        return fields


@torch.no_grad()
def scores_of(score: Score, fn: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Any]:
    scored = score(fn, *inputs)
    if not isinstance(scored, Mapping):
        raise BadInput("score must return a dict, such as {'f1': 91.5}, or be a Metric.")
    return {key: v.item() if hasattr(v, "item") else v for key, v in scored.items()}


def weigh(
    score: Score | None, scores: dict[str, Any], baseline: dict[str, Any]
) -> tuple[Any, str | None, bool]:
    """Return a row's fields, why it fails, and whether a metric decides that it passes."""
    fields: dict[str, Any] = {"metrics": []}
    failures, decides = [], False
    for name, value in scores.items():
        column = f"{name} score" if name in TAKEN else name
        fields[column] = value
        if not isinstance(value, int | float) or name == "images":
            continue
        fields["metrics"].append(column)
        base, sign = baseline.get(name, math.nan), _judged_direction(score, name)
        if not math.isfinite(value):
            fields[column] = None  # JSON has no such number
            if sign * value != math.inf:  # a perfect score, such as a PSNR, is no fault
                failures.append(f"{name} is {value}")
        elif sign and math.isfinite(base):
            limit = score.limit if isinstance(score, Metric) else _one_point(base, scores)
            lost = sign * (base - value)
            if name == "top1":
                fields["drop"] = lost
            fields.setdefault("limit", limit)
            fields.setdefault("gate", f"{name} within {limit:.3g} of {base:.4g}")
            if lost > limit + 1e-9:
                failures.append(_reason(name, lost, value, base))
            decides |= limit < base or (isinstance(score, Metric) and score._stated)
    return fields, failures[0] if failures else None, decides


def _judged_direction(score: Score | None, name: str) -> int:
    """Return +1 where higher is better, -1 where lower is, and 0 for a number that only shows."""
    if not isinstance(score, Metric):
        return 0 if name == "top5" else _direction(name)
    if name != score.name:
        return 0
    return {True: 1, False: -1, None: _direction(name)}[score.higher_is_better]


def _one_point(base: float, scores: dict[str, Any]) -> float:
    """Return one point, whether scores are percentages or shares; or one image, if that is more."""
    images = scores.get("images")
    # Near chance a percentage is as small as a share, but it counts a whole number of images.
    right = base * (images or 0) / 100
    near_chance = images and base < 0.5 and math.isclose(right, round(right), abs_tol=1e-6)
    point = 0.01 if base <= 1 and not near_chance else 1
    return point * max(1, 100 / (images or 100))


def _direction(name: str) -> int:
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    return (plain in HIGHER) - (plain in LOWER)


def _reason(name: str, lost: float, value: float, base: float) -> str:
    if name == "top1" and base > 1:
        return f"top-1 is {lost:.1f} points below the reference"
    return f"{name} is {value:.4g}, and the reference's is {base:.4g}"
