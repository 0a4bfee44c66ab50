"""A PyTorch module with its inputs, and its copies in other precisions and with rewrites."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from trtkit.export import calls, tracing
from trtkit.export.calls import Inputs
from trtkit.export.exporters import export_onnx
from trtkit.export.inputs import ModelInputs
from trtkit.export.quantization import quantize
from trtkit.measure.complexity import count
from trtkit.measure.tensors import EIGHT_BITS, float_type
from trtkit.models.model import Model, Reference
from trtkit.rewrites.graph import Graph
from trtkit.rewrites.quantized_matmul import use_eight_bit_kernels
from trtkit.rewrites.rules import apply_rules
from trtkit.runtime.casting import cast


@dataclass(kw_only=True, eq=False)
class TorchModel(Model):
    """A module with its inputs. Its reference is itself, in FP32.

    Attributes:
        module: The caller's module, which is copied and never changed.
    """

    module: torch.nn.Module
    _quantized: dict[str, torch.nn.Module] = field(default_factory=dict, init=False)
    _graphs: dict[str, Graph] = field(default_factory=dict, init=False)
    _half: TorchModel | None = field(default=None, init=False)

    @property
    def precision(self) -> str:
        return "fp32"

    @property
    def exporter_checks(self) -> bool:
        """Whether each ONNX file of this model has passed the exporter's own check."""
        return bool(self.inputs.axes) if self.check_exports is None else self.check_exports

    def name_inputs(self, call: Inputs) -> dict[str, torch.Tensor]:
        return calls.name_inputs(self.module, call)

    def precision_for(self, wanted: str | None) -> str:
        return wanted or self.precision

    def inputs_for(self, precision: str) -> ModelInputs:
        return self.inputs.in_type(float_type(precision))

    def tolerance_for(self, precision: str, given: float | None) -> float | None:
        return given

    def as_torch(self) -> TorchModel:
        return self

    def halved(self) -> TorchModel | None:
        """Return the same model on half the batch, or None if its batch is not fixed and even."""
        examples = self.inputs.examples
        batch, *other_batches = {len(x) if x.ndim else 1 for x in examples.values()}
        if other_batches or batch % 2 or self.inputs.axes:
            return None
        if self._half is None:
            self._half = replace(self)
            self._half.example = self.example
            self._half.inputs = ModelInputs({name: x[: batch // 2] for name, x in examples.items()})
            self._half._quantized = self._quantized
        return self._half

    def graph(self, precision: str) -> Graph:
        """Return the traced graph that the rewrite rules work on. It is traced once."""
        if precision not in self._graphs:
            module, call = self.converted(precision)
            self._graphs[precision] = Graph(module, call, self.inputs.shapes)
        return self._graphs[precision]

    def converted(
        self, precision: str, rules: Sequence[str] = ()
    ) -> tuple[torch.nn.Module, Inputs]:
        """Copy the module to the device, in another precision.

        Args:
            precision: The precision to cast or quantize it to.
            rules: The rewrite rules to apply.

        Returns:
            The copy, and the example call as the copy takes it.
        """
        inputs = self.inputs_for(precision)
        if rules:
            rewritten, _ = apply_rules(self.graph(precision), rules)
            return rewritten, inputs.call
        source = self._quantize(precision) if precision in EIGHT_BITS else self.module
        module = cast(source, float_type(precision), device=self.device)
        return module, self._call_with(inputs.examples)

    def for_pytorch(
        self, precision: str, rules: Sequence[str], *, channels_last: bool
    ) -> tuple[torch.nn.Module, Inputs]:
        """Return what `converted` does, in the form that PyTorch itself runs best."""
        module: torch.nn.Module
        call: Inputs
        if precision in EIGHT_BITS:
            rewritten, _ = apply_rules(self.graph(precision), rules)
            module = use_eight_bit_kernels(rewritten)
            call = self.inputs_for(precision).call
        else:
            module, call = self.converted(precision, rules)
        return cast(module, None, channels_last=channels_last), call

    def close(self) -> None:
        if self._half:
            self._half.close()
        super().close()

    def _quantize(self, precision: str) -> torch.nn.Module:
        if precision not in self._quantized:
            in_fp32 = cast(self.module, torch.float32, device=self.device)
            typical = [
                self._call_with(self.bind(call, "A call to calibrate on"))
                for call in self.calibration_calls
            ]
            self._quantized[precision] = quantize(in_fp32, typical, precision)
        return self._quantized[precision]

    def _call_with(self, tensors: Mapping[str, torch.Tensor]) -> Inputs:
        """Return the example call with other tensors. Its constants, such as None, stay."""
        arguments = {**calls.arguments(self.module, self.example), **tensors}
        return arguments if isinstance(self.example, Mapping) else list(arguments.values())

    def _make_reference(self) -> Reference:
        module, call = self.converted("fp32")
        inputs = self.inputs_for("fp32")
        watched = tracing.Watched(module, call)
        with torch.no_grad():
            watched(*inputs.call)
        watched.refuse_state(inputs.call)
        flat = calls.Flat(module, call)
        macs = None
        with suppress(Exception):  # the counter cannot follow every model
            macs = count(flat, *inputs.call).macs
        params = sum(weight.numel() for weight in flat.parameters())
        fn = self._on_reference_device(flat)
        return Reference(fn=fn, output_names=watched.seen.outputs, params=params, macs=macs)

    def _write_onnx(self, path: Path, precision: str, rules: Sequence[str]) -> Path:
        module, call = self.converted(precision, rules)
        return export_onnx(module, call, path, self.inputs.shapes, check=self.exporter_checks)
