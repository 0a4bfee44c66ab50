"""Turning one model into something callable on each backend."""

import copy
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trtkit.bench.variant import Variant
from trtkit.deploy.contents import write_archive, write_onnx, write_plan
from trtkit.deploy.manifest import Manifest
from trtkit.errors import BuildFailed, Unavailable
from trtkit.export.calls import Flat
from trtkit.export.exporters import export_program
from trtkit.measure.introspect import BackendInfo, what_ran
from trtkit.models.model import Model
from trtkit.progress import quietly
from trtkit.runtime import libraries
from trtkit.runtime.baselines import best_torch_compile, in_graph
from trtkit.runtime.builder import build_engine
from trtkit.runtime.cuda_graph import CudaGraph, Run
from trtkit.runtime.multi_stream import MultiStream
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.runtime.trt_runner import TrtRunner


@dataclass
class Built:
    """A variant, ready to call.

    Attributes:
        fn: Takes the inputs by position.
        write: Stores the variant in a folder, and returns how run.py is to load it.
        fields: What its row says besides the timing and the check.
    """

    fn: Run
    write: Callable[[Path], Manifest]
    fields: dict[str, Any] = field(default_factory=dict)


class _ForOneShape:
    """A function that was made for the timed shapes, and another for the rest of the range."""

    def __init__(self, fast: Run, general: Run, examples: tuple[torch.Tensor, ...]) -> None:
        self.fast = fast
        self.general = general
        self.shapes = [x.shape for x in examples]

    def __call__(self, *inputs: torch.Tensor) -> object:
        if [x.shape for x in inputs] == self.shapes:
            return self.fast(*inputs)
        return self.general(*inputs)

    def what_ran(self, *inputs: torch.Tensor) -> BackendInfo:
        return what_ran(self.fast, *inputs)


def build(model: Model, variant: Variant) -> Built:
    """Convert, export and compile a model as a variant needs.

    Args:
        model: The model and its inputs.
        variant: The form to make.

    Returns:
        The variant, not yet checked.

    Raises:
        Unavailable: If this machine cannot run it. A backend may raise anything else.
    """
    if model.device == "cuda":
        libraries.require_card_for(variant.precision)
    if "tensorrt" in variant.backend:
        libraries.require_gpu(variant.label)
        if model.device != "cuda":
            raise Unavailable(f"{variant.label} runs only with device='cuda'.")
    if variant.backend in ("eager", "torch.compile"):
        return _pytorch(model, variant)
    if variant.backend == "torch-tensorrt":
        return _torch_tensorrt(model, variant)
    if variant.backend == "onnxruntime":
        return _onnxruntime(model, variant, provider=model.device)
    if variant.backend == "onnxruntime-tensorrt":
        return _onnxruntime_or_tensorrt(model, variant)
    return _tensorrt(model, variant)


def _per_stream(model: Model, variant: Variant) -> Model:
    """Return what each stream runs: the model on half the batch, if there are two streams."""
    if variant.num_streams == 1:
        return model
    half = model.as_torch().halved()
    assert half is not None, "the search offers two streams only for a fixed, even batch"
    return half


def _pytorch(model: Model, variant: Variant) -> Built:
    # Eager FP32 is PyTorch as it comes. Every other row gets the layout that tensor cores like.
    channels_last = model.device == "cuda" and variant != Variant("eager", "fp32")
    part = _per_stream(model, variant).as_torch()
    make_copy = partial(
        part.for_pytorch, variant.precision, variant.rules, channels_last=channels_last
    )
    inputs = model.inputs_for(variant.precision).call
    eager = Flat(*make_copy())
    fn: Run = eager
    how = {"kind": "eager", "cudnn_benchmark": True, "lanes": variant.num_streams}
    fields = {}
    if variant.backend == "torch.compile":
        fn = best_torch_compile(eager, *inputs, lanes=variant.num_streams)
        how |= {"kind": "torch_compile", "cudnn_benchmark": getattr(fn, "cudnn_benchmark", True)}
        if model.inputs.axes:
            fn = _ForOneShape(fast=fn, general=eager, examples=inputs)
            fields["note"] = "Compiled for the timed shape alone; other shapes ran eagerly"

    def write(folder: Path) -> Manifest:
        module, call = make_copy()
        program = export_program(module, call, part.inputs.shapes)
        program.example_inputs = None  # example.pt has them
        with quietly():
            write_archive(torch.export.save, program, folder / "model.pt2")
        return dict(how)

    return Built(fn, write, fields)


def _torch_tensorrt(model: Model, variant: Variant) -> Built:
    if variant.precision == "int8" and libraries.is_rtx():
        raise Unavailable("Torch-TensorRT has no INT8 under TensorRT-RTX. Use tensorrt:int8.")
    torch_tensorrt = libraries.import_torch_tensorrt()
    inputs = model.inputs_for(variant.precision).call
    module, call = model.as_torch().converted(variant.precision, variant.rules)
    program = export_program(module, call, model.inputs.shapes)
    with _hidden_command_line(), quietly():
        compiled = torch_tensorrt.dynamo.compile(program, inputs, min_block_size=1)
    info = what_ran(compiled)
    if not info.engines:
        raise BuildFailed(f"Torch-TensorRT left the whole model in PyTorch ({info}).")

    def write(folder: Path) -> Manifest:
        save = partial(torch_tensorrt.save, retrace=False)
        with quietly():
            write_archive(save, compiled, folder / "model.pt2")
        return {"kind": "torch_tensorrt", "library": libraries.import_tensorrt().__name__}

    if not model.inputs.axes:
        return Built(in_graph(compiled, *inputs), write)
    # A captured engine must never see another shape, so the capture gets a copy of its own.
    captured = in_graph(copy.deepcopy(compiled), *inputs)
    return Built(_ForOneShape(fast=captured, general=compiled, examples=inputs), write)


@contextmanager
def _hidden_command_line() -> Iterator[None]:
    """torch.fx's graph splitter parses the command line, and exits on a flag such as --all."""
    command_line = sys.argv
    sys.argv = command_line[:1]
    try:
        yield
    finally:
        sys.argv = command_line


def _onnxruntime(model: Model, variant: Variant, provider: str) -> Built:
    path = model.onnx(variant.precision, variant.rules)
    is_cuda = provider == "cuda"
    runner = OrtRunner(path, provider, cuda_graph=is_cuda, channels_last=is_cuda)

    def write(folder: Path) -> Manifest:
        write_onnx(path, folder)
        return {"kind": "onnxruntime", **runner.settings}

    fields = {}
    if is_cuda and not runner.cuda_graph:
        fields["note"] = "ONNX Runtime could not capture this model in a CUDA graph"
    return Built(runner, write, fields)


def _onnxruntime_or_tensorrt(model: Model, variant: Variant) -> Built:
    try:
        return _onnxruntime(model, variant, provider="tensorrt")
    except Unavailable:
        built = _tensorrt(model, variant)
    built.fields["label"] = replace(variant, backend="tensorrt").label
    built.fields["note"] = (
        "ONNX Runtime's TensorRT provider did not load, so TensorRT ran the model directly"
    )
    return built


def _tensorrt(model: Model, variant: Variant) -> Built:
    part = _per_stream(model, variant)
    inputs = model.inputs_for(variant.precision).call
    path = part.onnx(variant.precision, variant.rules)
    plan = build_engine(path, part.inputs.shapes)
    runner = TrtRunner(plan, cuda_graph=True)
    fn: Run = runner
    if variant.num_streams > 1:
        contexts = [runner.context() for _ in range(variant.num_streams)]
        fn = CudaGraph(MultiStream(runner, contexts), *inputs)
    fn(*inputs)  # compiling its kernels is a part of the build
    kernels = runner.kernels.path

    def write(folder: Path) -> Manifest:
        if kernels.exists():
            shutil.copyfile(kernels, folder / kernels.name)
        return write_plan(plan, path, folder, variant.num_streams)

    return Built(fn, write, {"plan_cached": plan.cached, "warnings": runner.warnings})
