"""A model with its inputs: what every command and `benchmark` work on."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch

from trtkit.errors import BadInput
from trtkit.export import calls
from trtkit.export.calls import Inputs
from trtkit.export.inputs import ModelInputs, Shapes, as_ranges
from trtkit.measure.tensors import EIGHT_BITS, tensors_in
from trtkit.models.calibration_data import read_calibration
from trtkit.models.example_inputs import at_batch, batch_size_of, require_room
from trtkit.runtime.reference import Fp32Reference

if TYPE_CHECKING:
    from trtkit.models.images import Transform
    from trtkit.models.tasks import Task
    from trtkit.models.torch_model import TorchModel


@dataclass(frozen=True, kw_only=True)
class Reference:
    """What gives a model's right answers, and what was learnt by running it.

    Attributes:
        fn: Takes the inputs by position, in FP32.
        output_names: A name for each output, or "" where it has none.
        params: The number of weights.
        macs: Multiply-accumulates for the example inputs, if they could be counted.
        expected: Stored outputs for the example inputs, which replace those of `fn`.
        caveat: What a row adds to its list of what was checked.
    """

    fn: Callable[..., object]
    output_names: list[str]
    params: int
    macs: int | None
    expected: list[torch.Tensor] | None = None
    caveat: str = ""


@dataclass(kw_only=True, eq=False)
class Model(ABC):
    """A model and its inputs. `load_model` makes one from a name, and `wrap_model` from an object.

    What is derived from the fields is computed once, so change them through `dataclasses.replace`.

    Attributes:
        name: What the rows of a results table call it.
        make_inputs: Returns an example call for a batch size, or for its own given None.
        description: One line that says what was loaded.
        file: The ONNX or .pt2 file that it came from, or else its checkpoint.
        device: Where its inputs are put, and where it runs.
        reference_device: Where a module's FP32 reference runs, if not on `device`.
        batch: The example's batch size. None is the inputs' own.
        ranges: The (min, opt, max) shapes of inputs, by name.
        further_calls: Other real calls, on which every variant is checked too.
        calibration: Typical calls, for quantization.
        calibration_paths: Files and image folders that hold more of them.
        transform: Turns an image into one sample, if the preprocessing is known.
        tokenizer: Its tokenizer.json, if it has one.
        task: What a saved folder does from raw input to an answer, if anything.
        check_exports: Whether the exporter checks its own graph. None is only with dynamic axes:
            a trial checks the result, but only the exporter knows which sizes are in doubt.
        caveats: What a saved folder must say about the checks.
    """

    name: str
    make_inputs: Callable[[int | None], Inputs]
    description: str = ""
    file: Path | None = None
    device: str = "cpu"
    reference_device: str | None = None
    batch: int | None = None
    ranges: Shapes = field(default_factory=dict)
    further_calls: Sequence[Inputs] = ()
    calibration: Sequence[Inputs] = ()
    calibration_paths: Sequence[Path] = ()
    transform: Transform | None = None
    tokenizer: Path | None = None
    task: Task | None = None
    check_exports: bool | None = None
    caveats: list[str] = field(default_factory=list, init=False)
    _onnx_files: dict[tuple[str, ...], Path] = field(default_factory=dict, init=False)

    @property
    @abstractmethod
    def precision(self) -> str:
        """The precision that the model has before any conversion."""

    @abstractmethod
    def name_inputs(self, call: Inputs) -> dict[str, torch.Tensor]:
        """Return a call's tensors by name, in the model's order."""

    @abstractmethod
    def precision_for(self, wanted: str | None) -> str:
        """Return the wanted precision, or the model's own. Raise BadInput if it cannot convert."""

    @abstractmethod
    def inputs_for(self, precision: str) -> ModelInputs:
        """Return the inputs in the types that the model takes in this precision."""

    @abstractmethod
    def tolerance_for(self, precision: str, given: float | None) -> float | None:
        """Return the error that is allowed, or None where each output's type is to set it."""

    @abstractmethod
    def as_torch(self) -> TorchModel:
        """Return this model for what only PyTorch can do. An ONNX file raises BadInput."""

    @abstractmethod
    def _make_reference(self) -> Reference: ...

    @abstractmethod
    def _write_onnx(self, path: Path, precision: str, rules: Sequence[str]) -> Path: ...

    @property
    def unchecked(self) -> str:
        """Why agreeing with the reference proves nothing, or "" if it does prove something."""
        return ""

    def at_batch(self, batch: int | None) -> Self:
        """Return the same model with inputs of another batch size. The weights are shared."""
        return replace(self, batch=batch)

    def resize(self, call: Inputs, batch: int | None) -> Inputs:
        """Cut or repeat a call's samples to a batch size. None leaves it as it is."""
        return at_batch(call, batch)

    @cached_property
    def example(self) -> Inputs:
        """The call that is traced and timed, as the model itself takes it."""
        return self.make_inputs(self.batch)

    @cached_property
    def inputs(self) -> ModelInputs:
        """Copies of the example's tensors on the device, with their ranges."""
        tensors = self.name_inputs(self.example)
        shapes = self._shapes(tensors)
        for name, (_, _, largest) in shapes.items():
            require_room(largest)
            if name not in tensors:
                raise BadInput(f"shapes names {name!r}, but the inputs are {list(tensors)}.")
        on_device = {
            name: tensor.detach().to(self.device, copy=True).contiguous()
            for name, tensor in tensors.items()
        }
        return ModelInputs(on_device, shapes)

    @cached_property
    def reference(self) -> Reference:
        """What every variant of the model must agree with."""
        return self._make_reference()

    @cached_property
    def calibration_calls(self) -> Sequence[Inputs]:
        """The calls that were given for calibration, or those read from `calibration_paths`."""
        if not self.calibration_paths:
            return self.calibration
        batch = batch_size_of(self.example)
        return [*self.calibration, *read_calibration(self.calibration_paths, batch, self.transform)]

    def check_calls(self) -> list[Inputs]:
        """Return the further calls. With no ranges they must take the example's batch size."""
        if self.ranges or not self.further_calls:
            return list(self.further_calls)
        first = tensors_in(self.example)[0]
        batch = len(first) if first.ndim else None
        return [self.resize(call, batch) for call in self.further_calls]

    def bind(self, call: Inputs, what: str) -> dict[str, torch.Tensor]:
        """Name another call's tensors as the example's are named. `what` names it in an error."""
        return calls.bind_inputs(call, list(self.inputs.examples), f"{what} must have")

    def require_quantization_inputs(self, precision: str, *, can_judge: bool) -> None:
        """Refuse at once to quantize with no data to calibrate on, or no way to judge the result.

        Args:
            precision: The precision that is wanted. Any but INT8 and FP8 passes.
            can_judge: Whether there is a metric or a stated tolerance.

        Raises:
            BadInput: If one of the two is missing.
        """
        if precision not in EIGHT_BITS or precision == self.precision:
            return
        typical = self.calibration_calls
        if not (isinstance(typical, list | tuple) and typical):
            raise BadInput(
                "Quantization needs a list of typical calls: calibration=, or --calibrate."
            )
        if not can_judge:
            raise BadInput(
                "Quantization moves every output. Say how to judge it: by your task's metric "
                "(score=, or --compute-accuracy), or by the error that you accept (tolerance=, "
                "--tolerance)."
            )

    def onnx(self, precision: str, rules: Sequence[str] = (), file_name: str = "") -> Path:
        """Write the model as ONNX, once for each precision and set of rules.

        Args:
            precision: The precision to convert it to.
            rules: The rewrite rules to apply first.
            file_name: The file's name, after which external weights are named too.

        Returns:
            A temporary file, which lasts until `close`.
        """
        key = (precision, *rules)
        if key not in self._onnx_files:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            path = folder / (file_name or self._onnx_name())
            self._onnx_files[key] = self._write_onnx(path, precision, rules)
        return self._onnx_files[key]

    def close(self) -> None:
        """Delete the temporary files now, rather than when the model is collected."""
        self._onnx_files.clear()
        scratch = vars(self).pop("_scratch", None)
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)

    @cached_property
    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _onnx_name(self) -> str:
        return "model.onnx"

    def _shapes(self, tensors: dict[str, torch.Tensor]) -> Shapes:
        return as_ranges(self.ranges)

    def _on_reference_device(self, module: torch.nn.Module) -> torch.nn.Module:
        """Move a reference from the CPU to `reference_device`, where it runs with TF32 off."""
        if self.reference_device in (None, self.device):
            return module
        try:
            reference = Fp32Reference(module, self.reference_device)
            reference(*self.inputs_for("fp32").call)
        except Exception:  # the user's code may make tensors on the CPU, or fill the GPU
            return module
        return reference
