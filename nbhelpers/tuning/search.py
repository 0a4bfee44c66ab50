"""Finding the rules that make a model faster on one back end, in a set number of tries.

The rules that usually win there are tried first, together. Each further try adds or drops one.
The clock plays no part, so a busy machine reaches the same result as an idle one.
"""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbhelpers.paths import write_whole
from nbhelpers.progress import progress
from nbhelpers.runtimes.advice import explain
from nbhelpers.tuning.rules import INEXACT

STREAMS = "two streams"
MIN_GAIN = 0.01  # less than this is noise
# What won on most models that it matched, in the recorded races.
WINS_ANYWHERE = ("patches", "unread", "attention", "shortcuts", "whole input", "pools")
WINS_ON_TENSORRT = (*WINS_ANYWHERE, "stem", "means", "groups", *INEXACT)
Choice = tuple[str, ...]  # the names of rules, and perhaps STREAMS


def tries_in(seconds: float, nodes: int) -> int:
    """Turn a time into tries, by about what one took on a graph of this size in the races."""
    return math.ceil(min(seconds / (15 + 0.2 * nodes), 1000))


@dataclass
class Search:
    """`best` starts as the plain form, and ends as the fastest right one, which `choice` made."""

    best: Any
    names: Sequence[str]  # all that can be chosen
    usual: Sequence[str]  # those that usually win
    build: Callable[[Choice], Any]
    problem: Callable[[Any], str | None]  # what is wrong with a form's answers
    race: Callable[[Any, Any], Sequence[float]]  # two forms' milliseconds
    effective: Callable[[Sequence[str]], Choice]  # leaves out a rule that the others make idle
    choice: Choice = ()
    steps: list[dict[str, Any]] = field(default_factory=list)

    def run(self, tries: int, decision: Path, label: str) -> bool:
        """Search, or take the choice that is stored in `decision`. Say whether it was taken."""
        self.right, self.tried = self.problem(self.best) is None, {self.choice}
        # An earlier choice is still checked, and still has to beat the plain form.
        with suppress(OSError, ValueError, KeyError, TypeError):
            earlier = json.loads(decision.read_bytes())
            choice, steps = tuple(earlier["choice"]), list(earlier["steps"])
            if not choice or self._try("", choice)["outcome"] == "kept":
                self.steps = steps
                return True

        self.tried = {self.choice}
        together = self.effective([name for name in self.names if name in self.usual])
        if together and tries:
            self.steps.append(self._try(" + ".join(together), together))
        for name in progress(self._order(), f"Tuning {label}", unit=" steps"):
            step = f"without {name}" if name in self.choice else name
            choice = self.effective([n for n in self.names if (n in self.choice) != (n == name)])
            if choice in self.tried:
                continue
            if len(self.steps) < tries:
                self.steps.append(self._try(step, choice))
            else:
                self.steps.append({"step": step, "outcome": "no time left"})
        if self.right and all(step["outcome"] in ("kept", "no faster") for step in self.steps):
            with suppress(OSError):  # a cache may be read-only
                write_whole(
                    decision, json.dumps({"choice": self.choice, "steps": self.steps}).encode()
                )
        return False

    def summary(self) -> str:
        gains = [
            f"{step['step']} ({step['after_ms'] / step['before_ms'] - 1:+.0%})"
            for step in self.steps
            if step["outcome"] == "kept"
        ]
        parts = {
            "Kept": gains or ["nothing"],
            "not exact": [name for name in self.choice if name in INEXACT],
            "no time left for": [s["step"] for s in self.steps if s["outcome"] == "no time left"],
        }
        return "; ".join(f"{key}: {', '.join(items)}" for key, items in parts.items() if items)

    def _order(self) -> list[str]:
        """Put first what wins on some models and loses on others, then additions, then drops."""
        first = [name for name in (STREAMS, "stem") if name in self.names]
        rest = [name for name in self.names if name not in first]
        return first + sorted(rest, key=lambda name: (name in self.choice, name not in self.usual))

    def _try(self, step: str, choice: Choice) -> dict[str, Any]:
        self.tried.add(choice)
        try:
            form = self.build(choice)
            problem = self.problem(form)
        except Exception as error:  # any back end may raise anything
            problem = explain(error)
        if problem:
            return {"step": step, "outcome": "failed", "reason": problem}
        before, after = self.race(self.best, form)
        if keep := not self.right or after < before * (1 - MIN_GAIN):
            self.best, self.choice, self.right = form, choice, True
        outcome = "kept" if keep else "no faster"
        return {"step": step, "outcome": outcome, "before_ms": before, "after_ms": after}
