"""Turning one model into something callable on each back end."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from nbhelpers.errors import BadInput, BuildFailed, Unavailable
from nbhelpers.measuring.proof import what_ran
from nbhelpers.measuring.tensors import DTYPES
from nbhelpers.progress import quietly
from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.baselines import best_torch_compile, cast
from nbhelpers.runtimes.build import build_engine
from nbhelpers.runtimes.export import Flat, export_onnx, export_program
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.ort_runner import OrtRunner, has_provider
from nbhelpers.runtimes.profiles import Ranges
from nbhelpers.runtimes.self_test import why_missing
from nbhelpers.runtimes.trt_runner import TrtRunner
from nbhelpers.vision.rewrites import find_stem, rewrite_for

# Each back end's name in a table, and the `backend` of its rows.
BACKENDS = {
    "eager": ("PyTorch eager", "eager"),
    "torch.compile": ("torch.compile", "torch.compile"),
    "onnxruntime": ("ONNX Runtime", "onnxruntime"),
    "onnxruntime-tensorrt": ("ONNX Runtime's TensorRT provider", "onnxruntime"),
    "torch-tensorrt": ("Torch-TensorRT", "torch-tensorrt"),
    "tensorrt": ("ONNX to TensorRT", "tensorrt"),
}


@dataclass(frozen=True)
class Variant:
    """A back end, a precision, and whether the model is rewritten first."""

    backend: str
    precision: str
    tuned: bool = False

    @classmethod
    def parse(cls, text: str, precision: str | None, device: str) -> "Variant":
        """Read BACKEND[+tuned][:PRECISION]. TensorRT and torch.compile default to FP16 on a GPU."""
        name, _, stated = text.partition(":")
        backend = name.removesuffix("+tuned")
        half = device == "cuda" and backend not in ("eager", "onnxruntime")
        precision = stated or precision or ("fp16" if half else "fp32")
        if backend not in BACKENDS or precision not in DTYPES:
            raise BadInput(
                f"There is no back end {text!r} in {precision}. Back ends: {', '.join(BACKENDS)}. "
                f"Precisions: {', '.join(DTYPES)}."
            )
        return cls(backend, precision, name != backend)

    @property
    def label(self) -> str:
        tuned = ", rewritten" if self.tuned else ""
        return f"{BACKENDS[self.backend][0]} {self.precision.upper()}{tuned}"


@dataclass
class Built:
    """A variant, ready to call. `write(folder)` stores it, and names the script that loads it."""

    fn: Callable[..., Any]
    write: Callable[[Path], str]
    script_values: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # for its row


@dataclass
class Subject:
    """A module or an ONNX file, with named inputs on the device that it is to run on."""

    model: torch.nn.Module | Path
    inputs: dict[str, torch.Tensor]
    by_keyword: bool
    shapes: Ranges
    device: str
    scratch: Path

    def inputs_for(self, variant: Variant) -> list[torch.Tensor]:
        dtype = DTYPES[variant.precision] if isinstance(self.model, torch.nn.Module) else None
        return [t.to(dtype) if t.is_floating_point() else t for t in self.inputs.values()]

    def module(self, variant: Variant, channels_last: bool = False) -> tuple[Any, Any]:
        """Return a copy of the module for this variant, and its example inputs."""
        if isinstance(self.model, Path):
            raise BadInput(f"{variant.label} needs a PyTorch module, and this is an ONNX file.")
        model = self._rewrite(self.model) if variant.tuned else self.model
        model = cast(model, DTYPES[variant.precision], channels_last).to(self.device)
        inputs = self.inputs_for(variant)
        return model, dict(zip(self.inputs, inputs, strict=True)) if self.by_keyword else inputs

    def _rewrite(self, model: torch.nn.Module) -> torch.nn.Module:
        name, image = next(iter(self.inputs.items()))
        return rewrite_for(model, *self.shapes.get(name, [image.shape]))

    def onnx(self, variant: Variant) -> Path:
        if isinstance(self.model, Path):
            return self.model
        path = self.scratch / f"{variant.precision}{variant.tuned}" / "model.onnx"
        return path if path.exists() else export_onnx(*self.module(variant), path, self.shapes)


def everything(model: torch.nn.Module | Path, device: str, precision: str | None) -> list[str]:
    """List every back end that this machine can run `model` on."""
    on_gpu = device == "cuda"
    names = ["eager", "torch.compile"]
    names += ["onnxruntime"] * has_provider(device)
    if on_gpu and why_missing("gpu") is None:
        names += ["onnxruntime-tensorrt"] * (has_provider("tensorrt") and not libraries.is_rtx())
        names += ["torch-tensorrt", "tensorrt"]
        if isinstance(model, torch.nn.Module) and find_stem(model):
            names += ["torch.compile+tuned", "tensorrt+tuned"]
    if isinstance(model, Path):
        return [name for name in names if name.startswith(("onnxruntime", "tensorrt"))]
    return [f"{name}:{precision or ('fp16' if on_gpu else 'fp32')}" for name in names]


def build(subject: Subject, variant: Variant) -> Built:
    if "tensorrt" in variant.backend:
        libraries.require_gpu(variant.label)
        if subject.device != "cuda":
            raise Unavailable(f"{variant.label} runs only with device='cuda'.")
    if variant.backend in ("eager", "torch.compile"):
        return _pytorch(subject, variant)
    if variant.backend == "torch-tensorrt":
        return _torch_tensorrt(subject, variant)
    path = subject.onnx(variant)
    if variant.backend == "onnxruntime":
        return _onnxruntime(path, subject.device)
    if variant.backend == "onnxruntime-tensorrt":
        try:
            return _onnxruntime(path, "tensorrt")
        except Unavailable:
            label = Variant("tensorrt", variant.precision, variant.tuned).label
            note = (
                "ONNX Runtime's TensorRT provider did not load, so TensorRT ran the model directly"
            )
            return _tensorrt(subject, variant, {"label": label, "note": note})
    return _tensorrt(subject, variant, {})


def _pytorch(subject: Subject, variant: Variant) -> Built:
    # Eager FP32 is PyTorch as it comes. Every other row gets the layout that tensor cores like.
    plain = variant == Variant("eager", "fp32") or subject.device == "cpu"
    model, inputs = subject.module(variant, channels_last=not plain)
    fn: Callable[..., Any] = Flat(model, inputs)
    if variant.backend == "torch.compile":
        fn = best_torch_compile(Flat(model, inputs), *subject.inputs_for(variant))

    def write(folder: Path) -> str:
        torch.export.save(export_program(model, inputs, subject.shapes), folder / "model.pt2")
        return "torch_compile" if variant.backend == "torch.compile" else "eager"

    return Built(fn, write)


def _torch_tensorrt(subject: Subject, variant: Variant) -> Built:
    torch_tensorrt = libraries.import_torch_tensorrt()
    program = export_program(*subject.module(variant), subject.shapes)
    inputs = subject.inputs_for(variant)
    # torch.fx's graph splitter parses the command line, and exits on a flag such as --all.
    with quietly(), mock.patch.object(sys, "argv", sys.argv[:1]):
        module = torch_tensorrt.dynamo.compile(program, inputs, min_block_size=1)
    proof = what_ran(module)
    if not proof.engines:
        raise BuildFailed(f"Torch-TensorRT left the whole model in PyTorch ({proof}).")

    def write(folder: Path) -> str:
        with quietly():
            torch_tensorrt.save(module, str(folder / "model.pt2"), retrace=False)
        return "torch_tensorrt"

    return Built(module, write)


def _onnxruntime(path: Path, provider: str) -> Built:
    def write(folder: Path) -> str:
        for file in (path, *OnnxFile(path).weight_files):
            target = folder / ("model.onnx" if file == path else file.relative_to(path.parent))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read_bytes())
        return "onnxruntime"

    runner = OrtRunner(path, provider)
    return Built(runner, write, {"provider": runner.what_ran().detail})


def _tensorrt(subject: Subject, variant: Variant, fields: dict[str, Any]) -> Built:
    plan = build_engine(subject.onnx(variant), subject.shapes)
    runner = TrtRunner(plan, cuda_graph=True)
    runner(*subject.inputs_for(variant))  # compiling its kernels is a part of the build

    def write(folder: Path) -> str:
        plan.save(folder / "model.plan")
        return "tensorrt"

    values = {
        "library": libraries.import_tensorrt().__name__,
        "inputs": {spec.name: spec.dtype for spec in runner.inputs},
        "outputs": runner.outputs,
    }
    return Built(runner, write, values, {**fields, "plan_cached": plan.cached})
