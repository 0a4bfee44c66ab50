"""`+tuned`: finding the rules that make a model faster on one backend, in a set number of tries.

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
from typing import Literal, NotRequired, TypedDict

from trtkit import machine
from trtkit.bench.backends import Built, build
from trtkit.bench.variant import Variant
from trtkit.error_hints import explain
from trtkit.measure.memory import release_unused
from trtkit.measure.timing import interleave
from trtkit.measure.trial import Trial
from trtkit.models.torch_model import TorchModel
from trtkit.paths import atomic_write, cache_folder
from trtkit.progress import progress
from trtkit.rewrites.rules import INEXACT, RULES, apply_rules, matching

SECONDS = 240.0
STREAMS = "two streams"
MIN_GAIN = 0.01  # less than this is noise
MAX_TRIES = 1000
# What won on most models that it matched, in the recorded benchmarks.
WINS_ANYWHERE = ("patches", "unread", "attention", "shortcuts", "whole input", "pools")
WINS_ON_TENSORRT = (*WINS_ANYWHERE, "stem", "means", "groups", *INEXACT)
DEPENDS_ON_THE_MODEL = (STREAMS, "stem")  # these win on some models and lose on others
Choice = tuple[str, ...]  # the names of rules, and perhaps STREAMS


class Step(TypedDict):
    """One try, as the `steps` of a row record it."""

    step: str
    outcome: Literal["kept", "no faster", "failed", "no time left"]
    reason: NotRequired[str]
    before_ms: NotRequired[float]
    after_ms: NotRequired[float]


def tries_in(seconds: float, nodes: int) -> int:
    """Turn a time into tries, by about what one took on a graph of this size when recorded."""
    seconds_per_try = 15 + 0.2 * nodes
    return math.ceil(min(seconds / seconds_per_try, MAX_TRIES))


@dataclass
class Search:
    """The search for one backend.

    Attributes:
        model: The model and its inputs.
        trial: The checks that every form must pass.
        variant: The backend and the precision.
        seconds: Sets the number of tries, alike for every backend.
        exact: Whether to leave out the rules that approximate.
        best: Starts as the plain form, and ends as the fastest right one.
        choice: What made `best`.
        steps: The tries so far.
    """

    model: TorchModel
    trial: Trial
    variant: Variant
    seconds: float
    exact: bool
    best: Built = field(init=False)
    choice: Choice = ()
    steps: list[Step] = field(default_factory=list)
    _best_is_right: bool = field(default=False, init=False)

    def run(self, plain: Built | None) -> Built:
        """Search.

        Args:
            plain: The untuned form, if that is built already.

        Returns:
            The best form found, with the search's account among its fields.
        """
        started = time.perf_counter()
        graph = self.model.graph(self.variant.precision)
        names = [name for name in matching(graph) if not (self.exact and name in INEXACT)]
        if self._can_use_streams():
            names.append(STREAMS)
        tries = tries_in(self.seconds, sum(node.op != "get_attr" for node in graph.nodes))
        self.best = plain or self._build(())
        cached = self.choose(names, tries, self._decision_file(names, tries))
        notes = [self.summary(), self.best.fields.get("note")]
        fields = {
            "steps": self.steps,
            "rules": [name for name in self.choice if name != STREAMS],
            "search_cached": cached,
            "search_s": time.perf_counter() - started,
            "note": ". ".join(note for note in notes if note),
        }
        return replace(self.best, fields=self.best.fields | fields)

    def choose(self, names: Sequence[str], tries: int, decision: Path) -> bool:
        """Set `best` and `choice`, by a search or from an earlier one.

        Args:
            names: The rules that match the model, and perhaps STREAMS.
            tries: The most forms to build.
            decision: The file in which a finished search is remembered.

        Returns:
            Whether the earlier choice was taken.
        """
        self._best_is_right = self._problem(self.best) is None
        if self._take_earlier_choice(decision):
            return True
        self._search(names, tries)
        is_complete = all(step["outcome"] in ("kept", "no faster") for step in self.steps)
        if self._best_is_right and is_complete:
            text = json.dumps({"choice": self.choice, "steps": self.steps})
            with suppress(OSError):  # a cache may be read-only
                atomic_write(decision, text.encode())
        return False

    def summary(self) -> str:
        """Say in a line what was kept. The row's `steps` have the rest."""
        gains = [
            f"{step['step']} ({step['after_ms'] / step['before_ms'] - 1:+.0%})"
            for step in self.steps
            if step["outcome"] == "kept"
        ]
        parts = [f"Kept: {', '.join(gains) or 'nothing'}"]
        inexact = [name for name in self.choice if name in INEXACT]
        if inexact:
            parts.append(f"not exact: {', '.join(inexact)}")
        untried = sum(step["outcome"] == "no time left" for step in self.steps)
        if untried:
            parts.append(f"no time left for {untried} more")
        return "; ".join(parts)

    def _can_use_streams(self) -> bool:
        if self.model.device != "cuda" or self.variant.backend not in ("tensorrt", "torch.compile"):
            return False
        return self.model.halved() is not None

    def _take_earlier_choice(self, decision: Path) -> bool:
        """An earlier choice is still checked, and still has to beat the plain form."""
        try:
            earlier = json.loads(decision.read_bytes())
            choice = tuple(earlier["choice"])
            steps = list(earlier["steps"])
        except (OSError, ValueError, KeyError, TypeError):
            return False
        if choice and self._try("", choice)["outcome"] != "kept":
            return False
        self.steps = steps
        return True

    def _search(self, names: Sequence[str], tries: int) -> None:
        usual = WINS_ON_TENSORRT if "tensorrt" in self.variant.backend else WINS_ANYWHERE
        tried = {self.choice}
        together = self._effective([name for name in names if name in usual])
        if together and tries:
            tried.add(together)
            self.steps.append(self._try(" + ".join(together), together))

        # First comes what depends on the model, then additions, then drops.
        first = [name for name in DEPENDS_ON_THE_MODEL if name in names]
        rest = [name for name in names if name not in first]
        rest.sort(key=lambda name: (name in self.choice, name not in usual))
        for name in progress(first + rest, f"Tuning {self.variant.label}", unit=" steps"):
            step = f"without {name}" if name in self.choice else name
            wanted = set(self.choice) ^ {name}
            choice = self._effective([each for each in names if each in wanted])
            if choice in tried:
                continue
            if len(self.steps) >= tries:
                self.steps.append({"step": step, "outcome": "no time left"})
                continue
            tried.add(choice)
            self.steps.append(self._try(step, choice))

    def _try(self, step: str, choice: Choice) -> Step:
        try:
            form = self._build(choice)
            problem = self._problem(form)
        except Exception as error:  # any backend may raise anything
            problem = explain(error)
        if problem:
            return {"step": step, "outcome": "failed", "reason": problem}
        before, after = self._time(self.best, form)
        is_faster = after < before * (1 - MIN_GAIN)
        if self._best_is_right and not is_faster:
            return {"step": step, "outcome": "no faster", "before_ms": before, "after_ms": after}
        self.best = form
        self.choice = choice
        self._best_is_right = True
        return {"step": step, "outcome": "kept", "before_ms": before, "after_ms": after}

    def _build(self, choice: Choice) -> Built:
        release_unused()
        rules = tuple(name for name in choice if name != STREAMS)
        num_streams = 2 if STREAMS in choice else 1
        return build(self.model, replace(self.variant, rules=rules, num_streams=num_streams))

    def _problem(self, form: Built) -> str | None:
        inputs = self.model.inputs_for(self.variant.precision).call
        return self.trial.judge(form.fn, *inputs)["reason"]

    def _time(self, *forms: Built) -> list[float]:
        inputs = self.model.inputs_for(self.variant.precision).call
        timings = interleave([(form.fn, *inputs) for form in forms], seconds=0.1)
        return [timing.median_ms for timing in timings]

    def _effective(self, names: Sequence[str]) -> Choice:
        """Leave out a rule that the others make idle."""
        _, applied = apply_rules(self.model.graph(self.variant.precision), names)
        return tuple(name for name in names if name in applied or name == STREAMS)

    def _decision_file(self, names: list[str], tries: int) -> Path:
        module = self.model.graph(self.variant.precision).module
        tensors = (*self.model.inputs.examples.values(), *module.parameters())
        recipe = [
            module.code,
            str(module),
            [tuple(tensor.shape) for tensor in tensors],
            self.model.inputs.shapes,
            self.model.device,
            self.variant,
            names,
            list(RULES),
            tries,
            machine.describe(),
        ]
        key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
        return cache_folder("tuning", f"{key}.json")
