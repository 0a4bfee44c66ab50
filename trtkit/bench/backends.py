"""Turning one model into something callable on each back end."""

import copy
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trtkit.bench.subject import Subject
from trtkit.bench.variant import Variant
from trtkit.deploy.contents import write_archive, write_onnx, write_plan
from trtkit.errors import BuildFailed, Unavailable
from trtkit.export.exporters import Flat, export_program
from trtkit.measure.introspect import BackendInfo, what_ran
from trtkit.progress import quietly
from trtkit.runtime import libraries
from trtkit.runtime.baselines import best_torch_compile
from trtkit.runtime.builder import build_engine
from trtkit.runtime.cuda_graph import CudaGraph, Lanes, in_graph
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.runtime.trt_runner import TrtRunner


@dataclass
class Built:
    """A variant, ready to call. `write(folder)` stores it, and returns how run.py is to load it."""

    fn: Callable[..., Any]
    write: Callable[[Path], dict[str, Any]]
    fields: dict[str, Any] = field(default_factory=dict)  # for its row


class _ForOneShape:
    """A function that was made for the timed shapes, and another for the rest of the range."""

    def __init__(self, fast: Any, general: Any, examples: tuple[torch.Tensor, ...]) -> None:
        self.fast, self.general, self.shapes = fast, general, [x.shape for x in examples]

    def __call__(self, *inputs: torch.Tensor) -> Any:
        return (self.fast if [x.shape for x in inputs] == self.shapes else self.general)(*inputs)

    def what_ran(self, *inputs: Any) -> BackendInfo:
        return what_ran(self.fast, *inputs)


def build(subject: Subject, variant: Variant) -> Built:
    if subject.device == "cuda":
        libraries.require_card_for(variant.precision)
    if "tensorrt" in variant.backend:
        libraries.require_gpu(variant.label)
        if subject.device != "cuda":
            raise Unavailable(f"{variant.label} runs only with device='cuda'.")
    if variant.backend in ("eager", "torch.compile"):
        return _pytorch(subject, variant)
    if variant.backend == "torch-tensorrt":
        return _torch_tensorrt(subject, variant)
    if variant.backend == "onnxruntime":
        return _onnxruntime(subject, variant, subject.device)
    if variant.backend == "onnxruntime-tensorrt":
        try:
            return _onnxruntime(subject, variant, "tensorrt")
        except Unavailable:
            built, label = _tensorrt(subject, variant), replace(variant, backend="tensorrt").label
            note = (
                "ONNX Runtime's TensorRT provider did not load, so TensorRT ran the model directly"
            )
            return replace(built, fields=built.fields | {"label": label, "note": note})
    return _tensorrt(subject, variant)


def _one_lane(subject: Subject, variant: Variant) -> Subject:
    """Return what each stream runs: the model on half the batch, if there are two streams."""
    return subject.as_module().halved() if variant.lanes > 1 else subject


def _pytorch(subject: Subject, variant: Variant) -> Built:
    # Eager FP32 is PyTorch as it comes. Every other row gets the layout that tensor cores like.
    plain = variant == Variant("eager", "fp32") or subject.device == "cpu"
    lane = _one_lane(subject, variant).as_module()
    inputs = subject.inputs_for(variant.precision).call
    form = (variant.precision, variant.rules, not plain)
    fn: Any = Flat(*lane.runnable(*form))
    how, fields = {"kind": "eager", "cudnn_benchmark": True}, {}
    if variant.backend == "torch.compile":
        eager, fn = fn, best_torch_compile(fn, *inputs, lanes=variant.lanes)
        how = {"kind": "torch_compile", "cudnn_benchmark": getattr(fn, "cudnn_benchmark", True)}
        if subject.inputs.axes:
            fn = _ForOneShape(fn, eager, inputs)
            fields = {"note": "Compiled for the timed shape alone; other shapes ran eagerly"}

    def write(folder: Path) -> dict[str, Any]:
        model, given = lane.runnable(*form)
        program = export_program(model, given, lane.inputs.shapes)
        program.example_inputs = None  # example.pt has them
        with quietly():
            write_archive(torch.export.save, program, folder / "model.pt2")
        return how | {"lanes": variant.lanes}

    return Built(fn, write, fields)


def _torch_tensorrt(subject: Subject, variant: Variant) -> Built:
    if variant.precision == "int8" and libraries.is_rtx():
        raise Unavailable("Torch-TensorRT has no INT8 under TensorRT-RTX. Use tensorrt:int8.")
    torch_tensorrt = libraries.import_torch_tensorrt()
    inputs = subject.inputs_for(variant.precision).call
    model, given = subject.as_module().module(variant.precision, variant.rules)
    program = export_program(model, given, subject.inputs.shapes)
    # torch.fx's graph splitter parses the command line, and exits on a flag such as --all.
    command, sys.argv = sys.argv, sys.argv[:1]
    try:
        with quietly():
            module = torch_tensorrt.dynamo.compile(program, inputs, min_block_size=1)
    finally:
        sys.argv = command
    if not (proof := what_ran(module)).engines:
        raise BuildFailed(f"Torch-TensorRT left the whole model in PyTorch ({proof}).")

    def write(folder: Path) -> dict[str, Any]:
        with quietly():
            write_archive(partial(torch_tensorrt.save, retrace=False), module, folder / "model.pt2")
        return {"kind": "torch_tensorrt", "library": libraries.import_tensorrt().__name__}

    if subject.inputs.axes:  # a captured engine must never see another shape
        return Built(_ForOneShape(in_graph(copy.deepcopy(module), *inputs), module, inputs), write)
    return Built(in_graph(module, *inputs), write)


def _onnxruntime(subject: Subject, variant: Variant, provider: str) -> Built:
    path, fast = subject.onnx(variant.precision, variant.rules), provider == "cuda"
    runner = OrtRunner(path, provider, cuda_graph=fast, channels_last=fast)

    def write(folder: Path) -> dict[str, Any]:
        write_onnx(path, folder)
        return {"kind": "onnxruntime", **runner.settings}

    note = {"note": "ONNX Runtime could not capture this model in a CUDA graph"}
    return Built(runner, write, note if fast and not runner.cuda_graph else {})


def _tensorrt(subject: Subject, variant: Variant) -> Built:
    lane, inputs = _one_lane(subject, variant), subject.inputs_for(variant.precision).call
    path = lane.onnx(variant.precision, variant.rules)
    plan = build_engine(path, lane.inputs.shapes)
    fn: Any = (runner := TrtRunner(plan, cuda_graph=True))
    if variant.lanes > 1:
        fn = CudaGraph(Lanes(runner, [runner.context() for _ in range(variant.lanes)]), *inputs)
    fn(*inputs)  # compiling its kernels is a part of the build
    kernels = runner.kernels.path

    def write(folder: Path) -> dict[str, Any]:
        if kernels.exists():
            shutil.copyfile(kernels, folder / kernels.name)
        return write_plan(plan, path, folder, variant.lanes)

    return Built(fn, write, {"plan_cached": plan.cached, "warnings": runner.warnings})
