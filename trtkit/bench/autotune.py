"""`+tuned`: finding the rules that make a model faster on one back end, in a set number of tries.

The rules that usually win there are tried first, together. Each further try adds or drops one.
The clock plays no part, so a busy machine reaches the same result as an idle one.
"""

import hashlib
import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trtkit import machine
from trtkit.bench.backends import Built, build
from trtkit.bench.subjects import ModuleSubject
from trtkit.bench.variant import Variant
from trtkit.error_hints import explain
from trtkit.measure.memory import release_unused
from trtkit.measure.timing import interleave
from trtkit.measure.trial import Trial
from trtkit.paths import atomic_write, cache_folder
from trtkit.progress import progress
from trtkit.rewrites.rules import INEXACT, RULES, apply_rules, matching

SECONDS = 240.0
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
    """The search for one back end. `seconds` sets its number of tries, alike for every one.

    `best` starts as the plain form, and ends as the fastest right one, which `choice` made.
    """

    subject: ModuleSubject
    trial: Trial
    variant: Variant
    seconds: float
    exact: bool
    choice: Choice = ()
    steps: list[dict[str, Any]] = field(default_factory=list)

    def run(self, plain: Built | None) -> Built:
        """Return the best form found. `plain` is the untuned one, if that is built already."""
        started, backend = time.perf_counter(), self.variant.backend
        self.inputs = self.subject.inputs_for(self.variant.precision).call
        self.graph = self.subject.graph(self.variant.precision)
        names = [name for name in matching(self.graph) if not (self.exact and name in INEXACT)]
        has_streams = backend in ("tensorrt", "torch.compile") and self.subject.device == "cuda"
        if has_streams and self.subject.halved():
            names.append(STREAMS)
        tries = tries_in(self.seconds, sum(node.op != "get_attr" for node in self.graph.nodes))
        self.best = plain or self._build(())
        cached = self.choose(names, tries, self._decision_file(names, tries))
        fields = {
            "steps": self.steps,
            "rules": [name for name in self.choice if name != STREAMS],
            "search_cached": cached,
            "search_s": time.perf_counter() - started,
            "note": ". ".join(filter(None, [self.summary(), self.best.fields.get("note")])),
        }
        return replace(self.best, fields=self.best.fields | fields)

    def choose(self, names: Sequence[str], tries: int, decision: Path) -> bool:
        """Search among `names`, or take the choice stored in `decision`. Say if it was taken."""
        self.right = self._problem(self.best) is None
        # An earlier choice is still checked, and still has to beat the plain form.
        with suppress(OSError, ValueError, KeyError, TypeError):
            earlier = json.loads(decision.read_bytes())
            choice, steps = tuple(earlier["choice"]), list(earlier["steps"])
            if not choice or self._try("", choice)["outcome"] == "kept":
                self.steps = steps
                return True

        usual = WINS_ON_TENSORRT if "tensorrt" in self.variant.backend else WINS_ANYWHERE
        tried = {self.choice}
        together = self._effective([name for name in names if name in usual])
        if together and tries:
            tried.add(together)
            self.steps.append(self._try(" + ".join(together), together))
        # First comes what wins on some models and loses on others, then additions, then drops.
        first = [name for name in (STREAMS, "stem") if name in names]
        rest = [name for name in names if name not in first]
        rest.sort(key=lambda name: (name in self.choice, name not in usual))
        for name in progress(first + rest, f"Tuning {self.variant.label}", unit=" steps"):
            step = f"without {name}" if name in self.choice else name
            wanted = set(self.choice).symmetric_difference([name])
            choice = self._effective([each for each in names if each in wanted])
            if choice in tried:
                continue
            if len(self.steps) < tries:
                tried.add(choice)
                self.steps.append(self._try(step, choice))
            else:
                self.steps.append({"step": step, "outcome": "no time left"})
        if self.right and all(step["outcome"] in ("kept", "no faster") for step in self.steps):
            text = json.dumps({"choice": self.choice, "steps": self.steps})
            with suppress(OSError):  # a cache may be read-only
                atomic_write(decision, text.encode())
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

    def _try(self, step: str, choice: Choice) -> dict[str, Any]:
        try:
            form = self._build(choice)
            problem = self._problem(form)
        except Exception as error:  # any back end may raise anything
            problem = explain(error)
        if problem:
            return {"step": step, "outcome": "failed", "reason": problem}
        before, after = self._race(self.best, form)
        if keep := not self.right or after < before * (1 - MIN_GAIN):
            self.best, self.choice, self.right = form, choice, True
        outcome = "kept" if keep else "no faster"
        return {"step": step, "outcome": outcome, "before_ms": before, "after_ms": after}

    def _build(self, choice: Choice) -> Built:
        release_unused()
        rules, lanes = tuple(name for name in choice if name != STREAMS), 1 + choice.count(STREAMS)
        return build(self.subject, replace(self.variant, rules=rules, lanes=lanes))

    def _problem(self, form: Built) -> str | None:
        return self.trial.judge(form.fn, *self.inputs)["reason"]

    def _race(self, *forms: Built) -> list[float]:
        calls = [(form.fn, *self.inputs) for form in forms]
        return [timing.median_ms for timing in interleave(calls, seconds=0.1)]

    def _effective(self, names: Sequence[str]) -> Choice:
        """Leave out a rule that the others make idle."""
        _, applied = apply_rules(self.graph, names)
        return tuple(name for name in names if name in applied or name == STREAMS)

    def _decision_file(self, names: list[str], tries: int) -> Path:
        module = self.graph.module
        sizes = [tuple(x.shape) for x in (*self.inputs, *module.parameters())]
        model = [module.code, str(module), sizes, self.subject.inputs.shapes, self.subject.device]
        recipe = repr([model, self.variant, names, list(RULES), tries, machine.describe()])
        return cache_folder("tuning", f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.json")
