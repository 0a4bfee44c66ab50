"""`+tuned`: the search of `tuning`, with a benchmark's back ends and trial to serve it."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbhelpers import machine
from nbhelpers.benchmarking.backends import Built, build
from nbhelpers.benchmarking.subjects import ModuleSubject
from nbhelpers.benchmarking.variant import Variant
from nbhelpers.measuring.memory import release_unused
from nbhelpers.measuring.timing import interleave
from nbhelpers.measuring.trial import Trial
from nbhelpers.paths import cache_folder
from nbhelpers.tuning import search
from nbhelpers.tuning.rules import INEXACT, RULES, apply_rules, matching
from nbhelpers.tuning.search import STREAMS, Choice

SECONDS = 240.0


@dataclass
class Search:
    """The search for one back end. `seconds` sets its number of tries, alike for every one."""

    subject: ModuleSubject
    trial: Trial
    variant: Variant
    seconds: float
    exact: bool

    def run(self, plain: Built | None) -> Built:
        """Return the best form found. `plain` is the untuned one, if that is built already."""
        started, backend = time.perf_counter(), self.variant.backend
        self.inputs = self.subject.inputs_for(self.variant.precision).call
        self.graph = self.subject.graph(self.variant.precision)
        names = [name for name in matching(self.graph) if not (self.exact and name in INEXACT)]
        has_streams = backend in ("tensorrt", "torch.compile") and self.subject.device == "cuda"
        if has_streams and self.subject.halved():
            names.append(STREAMS)
        usual = search.WINS_ON_TENSORRT if "tensorrt" in backend else search.WINS_ANYWHERE
        found = search.Search(
            plain or self._build(()),
            names,
            usual,
            build=self._build,
            problem=lambda built: self.trial.judge(built.fn, *self.inputs)["reason"],
            race=self._race,
            effective=self._effective,
        )
        tries = search.tries_in(self.seconds, sum(n.op != "get_attr" for n in self.graph.nodes))
        cached = found.run(tries, self._decision_file(names, tries), self.variant.label)
        fields = {
            "steps": found.steps,
            "rules": [name for name in found.choice if name != STREAMS],
            "search_cached": cached,
            "search_s": time.perf_counter() - started,
            "note": ". ".join(filter(None, [found.summary(), found.best.fields.get("note")])),
        }
        return replace(found.best, fields=found.best.fields | fields)

    def _build(self, choice: Choice) -> Built:
        release_unused()
        rules, lanes = tuple(name for name in choice if name != STREAMS), 1 + choice.count(STREAMS)
        return build(self.subject, replace(self.variant, rules=rules, lanes=lanes))

    def _race(self, *forms: Built) -> list[float]:
        calls = [(form.fn, *self.inputs) for form in forms]
        return [timing.median_ms for timing in interleave(calls, seconds=0.1)]

    def _effective(self, names: Sequence[str]) -> Choice:
        _, applied = apply_rules(self.graph, names)
        return tuple(name for name in names if name in applied or name == STREAMS)

    def _decision_file(self, names: list[str], tries: int) -> Path:
        module = self.graph.module
        sizes = [tuple(x.shape) for x in (*self.inputs, *module.parameters())]
        model = [module.code, str(module), sizes, self.subject.inputs.shapes, self.subject.device]
        recipe = repr([model, self.variant, names, list(RULES), tries, machine.describe()])
        return cache_folder("tuning", f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.json")
