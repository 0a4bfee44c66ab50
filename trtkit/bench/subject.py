"""The model under test, whichever form it came in, and the trial that its variants must pass."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trtkit.bench.variant import Variant
from trtkit.deploy.save import Keeper
from trtkit.error_hints import explain
from trtkit.errors import BadInput
from trtkit.export import calls
from trtkit.export import dynamic_axes as sizes
from trtkit.export.inputs import ModelInputs
from trtkit.measure.agreement import compare
from trtkit.measure.results import Results
from trtkit.measure.tensors import EIGHT_BITS, tensors_in
from trtkit.measure.test_inputs import Call, copied
from trtkit.measure.trial import Trial
from trtkit.runtime.engine import admit_all


class Reference(NamedTuple):
    """What gives the right answers. `expected` replaces its first, and `caveat` says so."""

    fn: Callable[..., Any]
    outputs: list[str]
    params: int
    macs: int | None
    expected: Any = None
    caveat: str = ""


@dataclass
class Subject(ABC):
    """A model, and its inputs on the device that it is to run on."""

    name: str
    inputs: ModelInputs
    device: str
    scratch: Path
    calibration: Sequence[Any]  # calls like the inputs, for 8 bits
    file: Path | None = field(default=None, kw_only=True)  # the user's
    unchecked: str = field(default="", kw_only=True)  # why its first variant proves nothing
    check_exports: bool = field(default=True, init=False)
    caveats: list[str] = field(default_factory=list, init=False)  # for a saved folder
    _made: dict[Any, Any] = field(default_factory=dict, init=False)

    @abstractmethod
    def variants(self, names: Sequence[str] | None, precision: str | None) -> list[Variant]:
        """Return the reference's variant, and then those that are named or else all that run."""

    @abstractmethod
    def precision_for(self, wanted: str | None) -> str:
        """Return the precision that is wanted, or the model's own."""

    @abstractmethod
    def inputs_for(self, precision: str) -> ModelInputs:
        """Return the inputs in the types that this precision takes."""

    @abstractmethod
    def tolerance_for(self, precision: str, given: float | None) -> float | None:
        """Return a variant's limit, or None where the type of each output is to set it."""

    @abstractmethod
    def as_module(self) -> Any:
        """Return this as a `ModuleSubject`, for what only PyTorch can do."""

    @abstractmethod
    def _reference(self) -> Reference: ...

    @abstractmethod
    def _write_onnx(self, path: Path, precision: str, rules: Sequence[str]) -> Path: ...

    def require_judge(self, precision: str, judged: bool) -> None:
        """Refuse at once to make 8 bits with no data to calibrate on, or no way to judge them."""
        if precision not in EIGHT_BITS or precision == self.precision_for(None):
            return
        if not (isinstance(self.calibration, list | tuple) and self.calibration):
            raise BadInput("8 bits need a list of typical calls: calibration=, or --calibrate.")
        if not judged:
            raise BadInput(
                "8 bits move every output. Say how to judge them: by your task's metric (score=, "
                "or --compute-accuracy), or by the error that you accept (tolerance=, --tolerance)."
            )

    def named(self, call: Any, name: str) -> dict[str, torch.Tensor]:
        return calls.bind_inputs(call, list(self.inputs.examples), f"{name} must have")

    def onnx(self, precision: str, rules: Sequence[str] = (), name: str = "") -> Path:
        """Return the model as an ONNX file, in this precision and with these rules."""
        if (key := (precision, *rules)) not in self._made:
            name = name or (self.file.name if self.file else "model.onnx")
            path = Path(tempfile.mkdtemp(dir=self.scratch), name)
            self._made[key] = self._write_onnx(path, precision, rules)
        return self._made[key]

    @cached_property
    def reference(self) -> Reference:
        return self._reference()

    def trial(self, results: Results, check_inputs: Sequence[Any], **settings: Any) -> Trial:
        """Return a trial on the inputs, on `check_inputs`, and across the ranges."""
        in_fp32 = self.inputs_for("fp32")
        call = in_fp32.call
        batch = len(call[0]) if call[0].ndim else 1
        try:
            fn, _, params, macs, expected, caveat = self.reference
            settings |= {"batch": batch, "params": params, "macs": macs and macs // batch}
            trial = Trial(results, fn, *call, expected=expected, **settings)
            trial.input_names, trial.caveat = list(self.inputs.examples), caveat
            first = trial.cases()[0].expected
        except Exception as error:  # the user's own code, which may raise anything
            shapes = {name: tuple(x.shape) for name, x in self.inputs.examples.items()}
            cause = explain(error)
            raise BadInput(f"The model does not run on inputs {shapes}. {cause}") from error
        if expected is None and not trial.score:
            _refuse_if_random(trial, first)
        for number, given in enumerate(check_inputs, 1):
            call = self._admit(given, name := f"check input {number}")
            try:
                trial.also(name, call)
            except Exception as error:
                raise BadInput(f"The model does not run on {name}. {explain(error)}") from error
        self.inputs = replace(self.inputs, multiples=sizes.multiples(fn, in_fp32))
        across = dict(self.inputs_for("fp32").across_the_range())
        left_out = [name for name, call in across.items() if not _add(trial, name, call)]
        if failed := ", ".join(left_out):
            trial.caveat += f"; NOT at {failed}, where the reference fails"
            tried = f"The sizes that were tried: {', '.join(across)}."
            self.caveats.append(f"{tried} Checked NOT at {failed}, where the reference fails.")
        return trial

    def keeper(self, trial: Trial, folder: Path, source: dict[str, Any]) -> Keeper:
        names = self.reference.outputs
        numbered = ["output"] if len(names) == 1 else [f"output_{n}" for n in range(len(names))]
        outputs = [name or number for name, number in zip(names, numbered, strict=True)]
        outputs = [f"{name}_{n}" if name in outputs[:n] else name for n, name in enumerate(outputs)]
        samples = sum(len(torch.atleast_1d(tensors_in(call)[0])) for call in self.calibration)
        return Keeper(trial, outputs, folder, source, self.unchecked, self.caveats, samples)

    def _admit(self, given: Any, name: str) -> Call:
        """Return the tensors of a further call, in the order and the types of the first."""
        tensors, specs = self.named(given, name), self.inputs_for("fp32").specs
        try:
            return tuple(admit_all(specs, (), tensors, torch.device(self.device)))
        except BadInput as error:
            raise BadInput(f"{name} does not fit the inputs and `shapes`. {error}") from None


@torch.no_grad()
def _refuse_if_random(trial: Trial, first: Any) -> None:
    assert trial.reference
    again = compare(trial.reference(*copied(trial.inputs)), first, trial.tolerance)
    if not again and again.broken != "finite":
        raise BadInput(
            "The model is random: two calls on the same inputs differ, so no answer can be "
            "checked. Make its noise an input, set the noise's scale to 0, or judge by score=."
        )


def _add(trial: Trial, name: str, call: Call) -> bool:
    """Add a case that was cut or repeated from real inputs, unless the reference refuses it."""
    try:
        trial.also(name, call)
    except Exception:  # the user's own code
        return False
    answer = trial.further[-1].expected
    with suppress(BadInput):  # an empty answer
        if compare(answer, answer):  # NaN is unlike itself
            return True
    trial.further.pop()
    return False
