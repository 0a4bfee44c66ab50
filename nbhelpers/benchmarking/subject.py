"""The model under test, its inputs, and the forms of it that the back ends start from."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from nbhelpers.errors import BadInput, BuildFailed
from nbhelpers.measuring.cases import Call
from nbhelpers.measuring.tensors import DTYPES
from nbhelpers.runtimes import profiles
from nbhelpers.runtimes.baselines import cast
from nbhelpers.runtimes.exporting import calls, sizes, tracing
from nbhelpers.runtimes.exporting.export import export_onnx
from nbhelpers.runtimes.exporting.quantize import onnx_to_fp16
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.running.ort_runner import OrtRunner
from nbhelpers.runtimes.running.runtime import InputSpec, admit_all
from nbhelpers.tuning.rules import Graph, apply_rules

_FOLDERS = itertools.count()


@dataclass
class Subject:
    """A module or an ONNX file, with its arguments by name, on the device that it is to run on."""

    model: torch.nn.Module | Path
    arguments: dict[str, Any]
    by_keyword: bool
    shapes: profiles.Ranges
    device: str
    scratch: Path
    keep_fp32: Sequence[str] = ()
    file_name: str = "model.onnx"
    _made: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Any, inputs: Any, shapes: profiles.Shapes | None, device: str, scratch: Path
    ) -> "Subject":
        model, ranges = tracing.runnable(model), profiles.as_ranges(shapes)
        if isinstance(model, torch.nn.Module):
            named, tensors = calls.arguments(model, inputs), calls.name_inputs(model, inputs)
        elif isinstance(model, str | Path):
            file = OnnxFile(model)
            model, names = file.path, [value.name for value in file.inputs]
            named = tensors = calls.in_order(inputs, names, f"{model.name} takes")
            ranges = {name: [list(x.shape)] * 3 for name, x in named.items()} | ranges
        else:
            kind = type(model).__name__
            raise BadInput(f"The model must be an nn.Module or an ONNX file, not {kind}.")
        if unknown := [name for name in ranges if name not in tensors]:
            raise BadInput(f"shapes names {unknown[0]!r}, but the inputs are {list(tensors)}.")
        named |= {
            name: x.detach().to(device, copy=True).contiguous() for name, x in tensors.items()
        }
        return cls(model, named, isinstance(inputs, Mapping), ranges, device, scratch)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in self.arguments.items() if torch.is_tensor(x)}

    @property
    def dynamic(self) -> bool:
        return bool(sizes.dynamic_axes(self.shapes))

    def precisions(self, wanted: str | None) -> list[str]:
        """Return the model's own precision and, if it is another, the one that is wanted."""
        own = OnnxFile(self.model).precision if isinstance(self.model, Path) else "fp32"
        converts = wanted in (None, own) or (own, wanted) == ("fp32", "fp16")
        if isinstance(self.model, Path) and not converts:
            raise BadInput(f"This ONNX file is in {own}, and only fp32 converts, to fp16 alone.")
        return list(dict.fromkeys([own, wanted or own]))

    def inputs_for(self, precision: str) -> list[torch.Tensor]:
        dtype = DTYPES[precision] if isinstance(self.model, torch.nn.Module) else None
        return [  # copies, since a model may change its input
            x.to(dtype if x.is_floating_point() else None, copy=True) for x in self.inputs.values()
        ]

    def specs(self, precision: str) -> list[InputSpec]:
        specs = []
        for name, x in zip(self.inputs, self.inputs_for(precision), strict=True):
            low, _, high = self.shapes.get(name, [x.shape] * 3)
            specs.append(InputSpec(name, x.dtype, tuple(low), tuple(high)))
        return specs

    def another_call(self, given: Any, name: str) -> Call:
        """Return the tensors of a further call, in the order and the types of the first."""
        tensors = calls.in_order(given, list(self.inputs), f"{name} must have")
        try:
            return tuple(admit_all(self.specs("fp32"), (), tensors, torch.device(self.device)))
        except BadInput as error:
            raise BadInput(f"{name} does not fit the inputs and `shapes`. {error}") from None

    def multiples(self) -> dict[str, list[int]]:
        """Return what each axis must be a multiple of, for the inputs that have such a rule."""
        if "multiples" not in self._made:
            steps: sizes.Sizes = {}
            if self.dynamic:
                examples = dict(zip(self.inputs, self.inputs_for("fp32"), strict=True))
                with suppress(BuildFailed):  # a file that ONNX Runtime cannot load
                    if isinstance(self.model, Path):
                        model: Any = OrtRunner(self.model)
                    else:
                        model = calls.Flat(*self.module("fp32"))
                    steps = sizes.multiples(model, examples, self.shapes)
            self._made["multiples"] = {
                name: [steps.get((name, axis), 1) for axis in range(len(self.shapes[name][0]))]
                for name, _ in steps
            }
        return self._made["multiples"]

    def across_the_range(self) -> Iterator[tuple[str, Call]]:
        """Yield the inputs at min, opt, max, an odd size and unequal sides, in sizes that fit."""
        examples = dict(zip(self.inputs, self.inputs_for("fp32"), strict=True))
        seen = [[x.shape for x in examples.values()]]
        for label, picked in sizes.spread(self.shapes, self.multiples()).items():
            call = sizes.at_sizes(examples, picked)
            if (shapes := [x.shape for x in call]) not in seen:
                seen.append(shapes)
                yield f"{label} ({'x'.join(map(str, shapes[0]))})", call

    def halved(self) -> "Subject | None":
        """Return the same model on half the batch; None if its batch is not fixed and even."""
        batch, *others = {len(x) if x.ndim else 1 for x in self.inputs.values()}
        if others or batch % 2 or self.dynamic or isinstance(self.model, Path):
            return None
        half = self.arguments | {name: x[: batch // 2] for name, x in self.inputs.items()}
        return self._made.setdefault("half", replace(self, arguments=half, shapes={}, _made={}))

    def graph(self, precision: str) -> Graph:
        if ("graph", precision) not in self._made:
            self._made["graph", precision] = Graph(*self.module(precision), self.shapes)
        return self._made["graph", precision]

    def module(
        self, precision: str, rules: Sequence[str] = (), channels_last: bool = False
    ) -> tuple[Any, Any]:
        """Return a copy of the module in this precision, with these rules, and its arguments."""
        if isinstance(self.model, Path):
            raise BadInput("This back end needs a PyTorch module, and the model is an ONNX file.")
        inputs, dtype = self.inputs_for(precision), DTYPES[precision]
        if rules:
            model, _ = apply_rules(self.graph(precision), rules)
            return cast(model, None, channels_last), inputs
        given = self.arguments | dict(zip(self.inputs, inputs, strict=True))
        model = cast(self.model, dtype, channels_last, self.device)
        return model, given if self.by_keyword else list(given.values())

    def onnx(self, precision: str, rules: Sequence[str] = ()) -> Path:
        if (key := ("onnx", precision, *rules)) not in self._made:
            path = self.scratch / str(next(_FOLDERS)) / self.file_name
            if not isinstance(self.model, Path):
                # A trial checks the result, but only the export knows which sizes are in doubt.
                export_onnx(*self.module(precision, rules), path, self.shapes, check=self.dynamic)
            elif OnnxFile(self.model).precision == precision:
                path = self.model
            else:
                onnx_to_fp16(self.model, path, self.keep_fp32)
            self._made[key] = path
        return self._made[key]
