"""A model as an ONNX file in one precision, and the checks on whatever runs that file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from trtkit.bench.saving import save_request, source_of
from trtkit.bench.trials import make_trial
from trtkit.bench.variant import Variant
from trtkit.deploy.manifest import Manifest
from trtkit.deploy.save import Candidate, save_model
from trtkit.measure.compare import limit_for
from trtkit.measure.metrics import Score
from trtkit.measure.results import Results
from trtkit.measure.rows import Row, failed_row
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call
from trtkit.measure.trial import Trial
from trtkit.models.model import Model
from trtkit.runtime.cuda_graph import Run


@dataclass(kw_only=True)
class Conversion:
    """What `export`, `build` and `find-fault` share. Nothing here is timed.

    Attributes:
        model: The model and its inputs.
        precision: The precision of the file.
        path: The file, which is temporary.
        tolerance: The error allowed, or None where each output's type is to set it.
        mismatch: The share of integer outputs that may differ.
        score: The metric that judges it, if any.
        outcome: What the last check that passed found.
        answer: The outputs for the example, in that check.
    """

    model: Model
    precision: str
    path: Path
    tolerance: float | None
    mismatch: float
    score: Score | None
    outcome: Row = field(default_factory=Row, init=False)
    answer: list[torch.Tensor] | None = field(default=None, init=False)

    @property
    def call(self) -> Call:
        """The example, in the types that the file takes."""
        return self.model.inputs_for(self.precision).call

    @cached_property
    def trial(self) -> Trial:
        """The checks. The reference runs when this is first used."""
        return make_trial(
            self.model,
            Results(),
            score=self.score,
            tolerance=self.tolerance,
            mismatch=self.mismatch,
        )

    def judge(self, runner: Run) -> Row:
        """Check a runner of the file, and return a `reason` if it fails, with the evidence."""
        return self.trial.judge(runner, *self.call)

    def accept(self, runner: Run, outcome: Row) -> None:
        """Keep what a runner that passed was seen to do, for `save`."""
        self.outcome = outcome
        self.answer = tensors_in(runner(*self.call))

    def save(
        self,
        folder: Path,
        write: Callable[[Path], Manifest],
        *,
        backend: str,
        command: str,
        caveats: Sequence[str] = (),
    ) -> None:
        """Save a folder with no timing.

        Args:
            folder: Where to save it.
            write: Stores the model in a folder, and returns how run.py is to load it.
            backend: "tensorrt" for a GPU, or "onnxruntime" for a CPU.
            command: The command line, for the folder's record.
            caveats: What the folder must say about checks that were not made.
        """
        request = save_request(self.model, self.trial, folder, source_of(self.model, command))
        request.caveats.extend(caveats)
        on_gpu = backend == "tensorrt"
        row = self.outcome | failed_row(
            Variant(backend, self.precision).label,
            backend,
            f"nbhelpers {'build' if on_gpu else 'export'} times nothing",
            precision=self.precision,
            device="cuda" if on_gpu else "cpu",
            cuda_graph=on_gpu,
            **self.trial.fields,
        )
        row["status"] = "not timed"
        inputs = self.model.inputs_for(self.precision)
        save_model(request, Candidate(row, write, inputs, self._stored_tolerance()), self.answer)

    def _stored_tolerance(self) -> float | None:
        if "gate" not in self.outcome or not self.outcome["excused"]:
            return self.tolerance
        # The stored answer is then this graph's own, and the target will round it another way.
        usual = self.tolerance or limit_for(self.call[0].dtype)
        return max(usual, 2 * (self.outcome["error"] or 0))
