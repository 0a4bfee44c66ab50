"""The two forms that a model comes in: a PyTorch module, and an ONNX file."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trtkit.bench.subject import Reference, Subject
from trtkit.bench.variant import Variant, runnable_here
from trtkit.deploy.verify import OWN_REFERENCE
from trtkit.errors import BadInput
from trtkit.export import calls, plain_onnx, tracing
from trtkit.export.exporters import export_onnx
from trtkit.export.fp16 import onnx_to_fp16
from trtkit.export.inputs import ModelInputs, Shapes, as_ranges
from trtkit.export.onnx_file import OnnxFile
from trtkit.export.onnx_int8 import quantize_int8
from trtkit.export.quantization import quantize
from trtkit.measure.compare import limit_for
from trtkit.measure.complexity import count
from trtkit.measure.tensors import DTYPES, EIGHT_BITS, float_type, tensors_in
from trtkit.rewrites.quantized_matmul import use_eight_bit_kernels
from trtkit.rewrites.rules import Graph, apply_rules
from trtkit.runtime.baselines import cast
from trtkit.runtime.ort_runner import OrtRunner


def subject_of(
    model: Any,
    given: Any,
    shapes: Shapes | None,
    device: str,
    scratch: Path,
    reference: Any = None,
    keep_fp32: Sequence[str] = (),
    calibration: Sequence[Any] = (),
) -> Subject:
    """Tell a module from a file. Nothing after this asks which it was."""
    module, ranges = tracing.runnable(model), as_ranges(shapes)

    def described(tensors: dict[str, torch.Tensor], ranges: Shapes) -> ModelInputs:
        if unknown := [name for name in ranges if name not in tensors]:
            raise BadInput(f"shapes names {unknown[0]!r}, but the inputs are {list(tensors)}.")
        moved = {n: x.detach().to(device, copy=True).contiguous() for n, x in tensors.items()}
        return ModelInputs(moved, ranges)

    if isinstance(module, torch.nn.Module):
        if reference is not None:
            raise BadInput("reference= is for an ONNX file. A module's is itself, in FP32.")
        place = described(calls.name_inputs(module, given), ranges), device, scratch
        arguments, by_keyword = calls.arguments(module, given), isinstance(given, Mapping)
        facts = module, arguments, by_keyword
        return ModuleSubject(type(model).__name__, *place, calibration, *facts)
    if not isinstance(model, str | Path):
        raise BadInput(f"The model must be an nn.Module or an ONNX file, not {type(model)}.")
    file = OnnxFile(model)
    tensors = calls.bind_inputs(given, [v.name for v in file.inputs], f"{file.path.name} takes")
    open_inputs = [spec.name for spec in file.specs if spec.low != spec.high]
    fixed = {name: [list(tensors[name].shape)] * 3 for name in open_inputs}
    common = file.path.name, described(tensors, fixed | ranges), device, scratch, calibration
    known: Any = {"file": file.path, "unchecked": OWN_REFERENCE if reference is None else ""}
    return FileSubject(*common, file, reference, isinstance(given, Mapping), keep_fp32, **known)


@dataclass
class ModuleSubject(Subject):
    """A module. `arguments` has its constants as well as its tensors."""

    model: torch.nn.Module
    arguments: dict[str, Any]
    by_keyword: bool
    quantized: dict[str, torch.nn.Module] = field(default_factory=dict)

    def variants(self, names: Sequence[str] | None, precision: str | None) -> list[Variant]:
        if names is None:
            names = runnable_here(self.device, precision)
            precision = precision or ("fp16" if self.device == "cuda" else "fp32")
        return [
            Variant("eager", "fp32"),
            *(Variant.parse(n, precision, self.device) for n in names),
        ]

    def precision_for(self, wanted: str | None) -> str:
        return wanted or "fp32"

    def inputs_for(self, precision: str) -> ModelInputs:
        return self.inputs.in_type(float_type(precision))

    def tolerance_for(self, precision: str, given: float | None) -> float | None:
        return given

    def as_module(self) -> "ModuleSubject":
        return self

    def halved(self) -> "ModuleSubject | None":
        """Return the same model on half the batch; None if its batch is not fixed and even."""
        batch, *others = {len(x) if x.ndim else 1 for x in self.inputs.examples.values()}
        if others or batch % 2 or self.inputs.axes:
            return None
        half = ModelInputs({name: x[: batch // 2] for name, x in self.inputs.examples.items()})
        return self._made.setdefault("half", replace(self, inputs=half))  # it shares `quantized`

    def graph(self, precision: str) -> Graph:
        if ("graph", precision) not in self._made:
            self._made["graph", precision] = Graph(*self.module(precision), self.inputs.shapes)
        return self._made["graph", precision]

    def module(self, precision: str, rules: Sequence[str] = ()) -> tuple[Any, Any]:
        """Return a copy of the module in this precision, with these rules, and its arguments."""
        inputs = self.inputs_for(precision)
        if rules:
            return apply_rules(self.graph(precision), rules)[0], inputs.call
        if precision in EIGHT_BITS and precision not in self.quantized:
            wide = cast(self.model, torch.float32, device=self.device)
            typical = [
                self._with(self.named(c, "A call to calibrate on")) for c in self.calibration
            ]
            self.quantized[precision] = quantize(wide, typical, precision)
        model, dtype = self.quantized.get(precision, self.model), float_type(precision)
        return cast(model, dtype, device=self.device), self._with(inputs.examples)

    def runnable(self, precision: str, rules: Sequence[str], channels_last: bool) -> Any:
        """As `module`, in the form that PyTorch itself runs best."""
        if precision in EIGHT_BITS:
            model = use_eight_bit_kernels(apply_rules(self.graph(precision), rules)[0])
            given = self.inputs_for(precision).call
        else:
            model, given = self.module(precision, rules)
        return cast(model, None, channels_last), given

    def _with(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        given = {**self.arguments, **tensors}
        return given if self.by_keyword else list(given.values())

    def _reference(self) -> Reference:
        form, inputs = self.module("fp32"), self.inputs_for("fp32")
        with torch.no_grad():
            (watched := tracing.Watched(*form))(*inputs.call)
        watched.refuse_state(inputs.call)
        model, macs = calls.Flat(*form), None
        with suppress(Exception):  # the counter cannot follow every model
            macs = count(model, *inputs.call).macs
        params = sum(weight.numel() for weight in model.parameters())
        return Reference(model, watched.seen.outputs, params, macs)

    def _write_onnx(self, path: Path, precision: str, rules: Sequence[str]) -> Path:
        # A trial checks the result, but only the export knows which sizes are in doubt.
        check = self.check_exports and bool(self.inputs.axes)
        return export_onnx(*self.module(precision, rules), path, self.inputs.shapes, check=check)


@dataclass
class FileSubject(Subject):
    """An ONNX file. `given` is its reference: a module, a function, its outputs, or None."""

    model: OnnxFile
    given: Any
    by_keyword: bool
    keep_fp32: Sequence[str]

    def variants(self, names: Sequence[str] | None, precision: str | None) -> list[Variant]:
        if names is None:
            names = [
                n for n in runnable_here(self.device, precision) if "onnx" in n or n == "tensorrt"
            ]
        variants = [Variant("onnxruntime", self.model.precision)]
        for name in names:
            asked = Variant.parse(name, None, self.device)
            wanted = name.partition(":")[2] or precision or ("fp16" if self.keep_fp32 else None)
            plain = Variant(asked.backend, self.precision_for(wanted))
            variants += [plain, replace(plain, tuned=asked.tuned)]
        return variants

    def precision_for(self, wanted: str | None) -> str:
        own = self.model.precision
        if wanted not in (None, own) and not (own == "fp32" and wanted in ("fp16", "int8")):
            raise BadInput(f"This ONNX file is in {own}, and only fp32 converts, to fp16 or int8.")
        return wanted or own

    def inputs_for(self, precision: str) -> ModelInputs:
        return self.inputs

    def tolerance_for(self, precision: str, given: float | None) -> float | None:
        # A file that is converted to FP16 still returns FP32, which says nothing of its error.
        narrow = given is None and precision in ("fp16", "bf16")
        return limit_for(DTYPES[precision]) if narrow else given

    def as_module(self) -> ModuleSubject:
        raise BadInput("PyTorch cannot run or rewrite an ONNX file. Give the module instead.")

    def _reference(self) -> Reference:
        given, names = self.given, [value.name for value in self.model.model.graph.output]
        facts = names, *self.model.count([x.shape for x in self.inputs.call])
        if callable(given):
            is_module = isinstance(given, torch.nn.Module)
            return Reference(self._like_the_file(given, names) if is_module else given, *facts)
        runner, against = OrtRunner(self.model.path), "against ONNX Runtime on the CPU"
        if given is None:
            return Reference(runner, *facts, caveat=f", {against}")
        if isinstance(given, Mapping) and given.keys() == set(names):
            given = [given[name] for name in names]
        return Reference(runner, *facts, tensors_in(given), f"; all but the first {against}")

    def _like_the_file(self, module: torch.nn.Module, outputs: list[str]) -> torch.nn.Module:
        """Return an FP32 copy of a module that takes the file's inputs, and gives its outputs."""
        examples, parameters = self.inputs.examples, inspect.signature(module.forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        by_name = examples.keys() <= parameters.keys() or (self.by_keyword and takes_any)
        module = cast(module, torch.float32, device=self.device)
        flat = calls.Flat(module, examples if by_name else self.inputs.call)
        flat.keywords = list(examples) if by_name else None
        flat.register_forward_pre_hook(
            lambda _, call: tuple(x.float() if x.is_floating_point() else x for x in call)
        )

        def only_the_files(_: Any, call: Any, result: Any) -> Any:
            named = dict(calls.named_outputs(result))
            return [named[name] for name in outputs] if named.keys() >= set(outputs) else result

        module.register_forward_hook(only_the_files)
        return flat

    def _write_onnx(self, path: Path, precision: str, rules: Sequence[str]) -> Path:
        if precision == self.model.precision:
            return plain_onnx.write(plain_onnx.read_plain(self.model), path)
        if precision == "int8":
            return quantize_int8(self.model.path, self.calibration, path)
        return onnx_to_fp16(self.model.path, path, self.keep_fp32)
