"""Task metrics as gates: how much worse than the reference a variant may score."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from nbhelpers.errors import BadInput

Score = Callable[..., Any]
HIGHER = ("top1", "accuracy", "acc", "f1", "map", "miou", "iou", "dice", "auc", "bleu", "top5")
LOWER = ("wer", "cer")


@dataclass(frozen=True)
class Metric:
    """A gate. `score(fn, *inputs)` returns a number, or a dict that has one under `name`.

    A row fails if it is more than `limit` worse than `baseline`, which defaults to the first
    row's score. Familiar names, such as top1, wer, f1 and map, need no direction.
    """

    name: str
    score: Score
    limit: float = 1.0
    higher_is_better: bool | None = None
    baseline: float | None = None

    def __post_init__(self) -> None:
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


class Gate:
    """Scores each variant of one model, and remembers the first score as the baseline."""

    def __init__(self, score: Score) -> None:
        self.score, self.baseline = score, dict[str, float]()
        if isinstance(score, Metric) and score.baseline is not None:
            self.baseline[score.name] = score.baseline

    def __call__(self, fn: Callable[..., Any], *inputs: Any) -> tuple[dict[str, Any], bool | str]:
        """Return a row's fields, and True for a pass, the reason for a failure, or False where
        no metric can decide."""
        scored = self.score(fn, *inputs)
        if not isinstance(scored, Mapping):
            raise BadInput("score must return a dict, such as {'f1': 91.5}, or be a Metric.")
        fields = {key: v.item() if hasattr(v, "item") else v for key, v in scored.items()}
        numbers = [key for key, v in fields.items() if isinstance(v, Real) and key != "images"]
        verdict: bool | str = False
        for name in numbers:
            value, first = fields[name], name not in self.baseline
            base = self.baseline.setdefault(name, value)
            sign, limit = self._rule(name, base, value, fields.get("images"))
            if not math.isfinite(value):
                fields[name], verdict = None, f"{name} is {value}"
            elif sign and not isinstance(verdict, str):
                lost = sign * (base - value)
                fields |= {"drop": lost} if name == "top1" else {}
                fields.setdefault("gate", f"{name} within {limit:.3g} of {base:.4g}")
                if lost > limit + 1e-9:
                    verdict = _reason(name, lost, value, base)
                elif not first and not (sign > 0 and 0 <= base <= limit):  # or it could not fail
                    verdict = True
        return fields | {"metrics": numbers}, verdict

    def _rule(self, name: str, base: float, value: float, images: int | None) -> tuple[int, float]:
        """Return +1 or -1 for the better direction (0 for no gate), and the loss allowed."""
        if isinstance(metric := self.score, Metric):
            stated = {True: 1, False: -1, None: _direction(name)}[metric.higher_is_better]
            return stated * (name == metric.name), metric.limit
        # One point, whether scores are percentages or shares. Near chance, percentages are small.
        near_chance = images and base < 0.5 and abs((base * images / 100 + 0.5) % 1 - 0.5) < 1e-6
        point = (
            0.01 if max(base, value if _direction(name) > 0 else 0) <= 1 and not near_chance else 1
        )
        # One image is always allowed: among a few it is worth more than a point.
        return _direction(name) * (name != "top5"), point * max(1, 100 / (images or 100))


def _direction(name: str) -> int:
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    return (plain in HIGHER) - (plain in LOWER)


def _reason(name: str, lost: float, value: float, base: float) -> str:
    if name == "top1" and base > 1:
        return f"top-1 is {lost:.1f} points below the reference"
    return f"{name} is {value:.4g}, and the reference's is {base:.4g}"
