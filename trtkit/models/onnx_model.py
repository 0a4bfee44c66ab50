"""An ONNX file with its inputs, and what it must agree with."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from trtkit.deploy.verify import OWN_REFERENCE
from trtkit.errors import BadInput
from trtkit.export import calls, plain_onnx
from trtkit.export.calls import Inputs
from trtkit.export.fp16 import onnx_to_fp16
from trtkit.export.inputs import ModelInputs, Shapes
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.onnx_int8 import quantize_int8
from trtkit.export.shapes import batch_axes
from trtkit.measure.compare import limit_for
from trtkit.measure.tensors import DTYPES, tensors_in
from trtkit.measure.test_inputs import resized
from trtkit.models.example_inputs import at_batch, require_room
from trtkit.models.model import Model, Reference
from trtkit.runtime.casting import cast
from trtkit.runtime.ort_runner import OrtRunner

# A module or a function that gives the right answers, or the right outputs for the example.
Original = Callable[..., object] | Inputs
AGAINST_ITSELF = "against ONNX Runtime on the CPU"


@dataclass(kw_only=True, eq=False)
class OnnxModel(Model):
    """An ONNX file with its inputs.

    Attributes:
        onnx_file: The file, which is never changed.
        original: What the file must agree with. With None it is its own reference.
        keep_fp32: The nodes and operators that a conversion to FP16 leaves alone.
    """

    onnx_file: OnnxFile
    original: Original | None = None
    keep_fp32: Sequence[str] = ()

    @property
    def precision(self) -> str:
        return self.onnx_file.precision

    @property
    def unchecked(self) -> str:
        return OWN_REFERENCE if self.original is None else ""

    def name_inputs(self, call: Inputs) -> dict[str, torch.Tensor]:
        names = [value.name for value in self.onnx_file.inputs]
        return calls.bind_inputs(call, names, f"{self.onnx_file.path.name} takes")

    def resize(self, call: Inputs, batch: int | None) -> Inputs:
        if not batch:
            return call
        tensors = self.name_inputs(call)
        for name, axes in batch_axes(self.onnx_file.dims).items():
            sizes = enumerate(tensors[name].shape)
            shape = [batch if axis in axes else size for axis, size in sizes]
            require_room(shape)
            tensors[name] = resized(tensors[name], shape)
        return tensors if isinstance(call, Mapping) else list(tensors.values())

    def precision_for(self, wanted: str | None) -> str:
        own = self.precision
        if wanted is None or wanted == own:
            return own
        if own == "fp32" and wanted in ("fp16", "int8"):
            return wanted
        raise BadInput(f"This ONNX file is in {own}, and only fp32 converts, to fp16 or int8.")

    def inputs_for(self, precision: str) -> ModelInputs:
        return self.inputs

    def tolerance_for(self, precision: str, given: float | None) -> float | None:
        # A file that is converted to FP16 still returns FP32, which says nothing of its error.
        if given is None and precision in ("fp16", "bf16"):
            return limit_for(DTYPES[precision])
        return given

    def as_torch(self) -> NoReturn:
        raise BadInput("PyTorch cannot run or rewrite an ONNX file. Give the module instead.")

    def _onnx_name(self) -> str:
        return self.onnx_file.path.name

    def _shapes(self, tensors: dict[str, torch.Tensor]) -> Shapes:
        """Hold each dynamic input that has no range to its example's shape."""
        held = {
            spec.name: [list(tensors[spec.name].shape)] * 3
            for spec in self.onnx_file.specs
            if spec.low != spec.high
        }
        return {**held, **super()._shapes(tensors)}

    def _make_reference(self) -> Reference:
        names = [value.name for value in self.onnx_file.model.graph.output]
        params, macs = self.onnx_file.count([x.shape for x in self.inputs.call])
        fn: Callable[..., object]
        expected = None
        caveat = ""
        if isinstance(self.original, torch.nn.Module):
            fn = self._on_reference_device(self._like_the_file(self.original, names))
        elif callable(self.original):
            fn = self.original
        elif self.original is None:
            fn = OrtRunner(self.onnx_file.path)
            caveat = f", {AGAINST_ITSELF}"
        else:
            fn = OrtRunner(self.onnx_file.path)
            expected = self._stored_outputs(self.original, names)
            caveat = f"; all but the first {AGAINST_ITSELF}"
        return Reference(
            fn=fn, output_names=names, params=params, macs=macs, expected=expected, caveat=caveat
        )

    def _stored_outputs(self, outputs: Inputs, names: list[str]) -> list[torch.Tensor]:
        if self.batch:
            outputs = at_batch(outputs, self.batch)
        if isinstance(outputs, Mapping) and outputs.keys() == set(names):
            outputs = [outputs[name] for name in names]
        return tensors_in(outputs)

    def _like_the_file(self, module: torch.nn.Module, outputs: list[str]) -> torch.nn.Module:
        """Return an FP32 copy of a module that takes the file's inputs, and gives its outputs."""

        def widen_inputs(_: object, call: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            return tuple(x.float() if x.is_floating_point() else x for x in call)

        def select_outputs(_: object, call: object, result: object) -> object:
            named = dict(calls.named_outputs(result))
            if named.keys() >= set(outputs):
                return [named[name] for name in outputs]
            return result

        by_name = self._takes_the_files_names(module)
        module = cast(module, torch.float32, device=self.device)
        module.register_forward_hook(select_outputs)
        flat = calls.Flat(module, self.inputs.examples if by_name else self.inputs.call)
        flat.keywords = list(self.inputs.examples) if by_name else None  # in the file's order
        flat.register_forward_pre_hook(widen_inputs)
        return flat

    def _takes_the_files_names(self, module: torch.nn.Module) -> bool:
        parameters = inspect.signature(module.forward).parameters
        if self.inputs.examples.keys() <= parameters.keys():
            return True
        takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return takes_any_name and isinstance(self.example, Mapping)

    def _write_onnx(self, path: Path, precision: str, rules: Sequence[str]) -> Path:
        if precision == self.precision:
            return plain_onnx.write(plain_onnx.read_plain(self.onnx_file), path)
        if precision == "int8":
            return quantize_int8(self.onnx_file.path, self.calibration_calls, path)
        return onnx_to_fp16(self.onnx_file.path, path, self.keep_fp32)
