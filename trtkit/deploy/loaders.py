"""Loading a saved folder's model on the backend it was saved for. Saved folders carry a copy."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..errors import Unavailable
from ..runtime.cuda_graph import CudaGraph, Run
from ..runtime.engine import EngineRunner
from ..runtime.multi_stream import MultiStream
from ..runtime.ort_session import OrtSession

MAX_SHAPES = 32  # each holds a CUDA graph and its memory; further shapes run without one

RunSettings = Mapping[str, Any]  # "run" in saved.json


@dataclass(frozen=True)
class Backend:
    """A loaded model. Its functions take checked tensors by position, in the model's own order.

    They return a tensor, or tensors in some container: flatten that with `tensors_in`.

    Attributes:
        run: Runs inputs of any allowed shape.
        specialize: Takes example inputs, and returns the fastest function for their shapes.
    """

    run: Run
    specialize: Callable[..., Run]


def load_backend(folder: Path, how: RunSettings) -> Backend:
    """Load the model of a saved folder.

    Args:
        folder: The saved folder.
        how: The "run" entry of its saved.json.

    Returns:
        The model, on the backend that `how` names.

    Raises:
        Unavailable: The plan is for another TensorRT or GPU, or the provider did not load.
        ImportError: The backend's library is not installed.
    """
    load = _LOADERS[how["kind"]]
    return load(folder, how)


def _same_for_every_shape(run: Run) -> Backend:
    return Backend(run=run, specialize=lambda *examples: run)


def _load_eager(folder: Path, how: RunSettings) -> Backend:
    torch.backends.cudnn.benchmark = how["cudnn_benchmark"]
    module = torch.export.load(folder / "model.pt2").module(check_guards=False)
    module.validate_inputs = False  # type: ignore[assignment]
    return _same_for_every_shape(module)


def _load_torch_compile(folder: Path, how: RunSettings) -> Backend:
    """Compile for each shape that is specialized. Others run eagerly."""
    module = _load_eager(folder, how).run
    compiled = torch.compile(module, dynamic=False)
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MAX_SHAPES)
    num_streams = how["lanes"]

    def specialize(*examples: torch.Tensor) -> Run:
        # Not one of torch.compile's `options`: the tracer has to see it too, or nothing is frozen.
        with import_module("torch._inductor.config").patch(freezing=True):
            if not how["cuda_graph"]:
                compiled(*(example.clone() for example in examples))
                return compiled
            if num_streams == 1:
                return CudaGraph(compiled, *examples)
            return CudaGraph(MultiStream(compiled, [compiled] * num_streams), *examples)

    return Backend(run=module, specialize=specialize)


def _load_torch_tensorrt(folder: Path, how: RunSettings) -> Backend:
    if how["library"] == "tensorrt_rtx":  # which ships this package empty, and trips the import
        sys.modules["tensorrt.plugin"] = None  # type: ignore[assignment]
    torch_tensorrt = import_module("torch_tensorrt")
    path = folder / "model.pt2"
    module = torch_tensorrt.load(str(path)).module()
    written_at = path.stat().st_mtime_ns

    def specialize(*examples: torch.Tensor) -> Run:
        if not how["cuda_graph"]:
            return module
        if path.stat().st_mtime_ns != written_at:  # a newer save has replaced the file
            return module
        # A captured engine must never see another shape, so each shape loads its own.
        return CudaGraph(torch_tensorrt.load(str(path)).module(), *examples)

    return Backend(run=module, specialize=specialize)


def _load_onnxruntime(folder: Path, how: RunSettings) -> Backend:
    session = OrtSession(folder / "model.onnx", providers=how["providers"], level=how["level"])
    wanted = next(iter(how["providers"]))
    if session.provider != wanted:
        raise Unavailable(f"{wanted} did not load.")
    if how["cuda_graph"]:
        return Backend(run=session, specialize=session.capture)
    return _same_for_every_shape(session)


def _load_tensorrt(folder: Path, how: RunSettings) -> Backend:
    runner = EngineRunner(
        _import_tensorrt(preferred=how["library"]),
        (folder / "model.plan").read_bytes(),
        precision=how["precision"],
        kernel_folder=folder,
        hint=f"model.plan is for another TensorRT or GPU. In {folder}, run: {how['rebuild']}",
        cuda_graph=how["cuda_graph"],
    )
    runner.max_graphs = MAX_SHAPES
    num_streams = how["lanes"]
    if num_streams == 1:
        return _same_for_every_shape(runner)  # it captures its own graphs

    streams = MultiStream(runner, [runner.context() for _ in range(num_streams)])
    return Backend(run=streams, specialize=lambda *examples: CudaGraph(streams, *examples))


def _import_tensorrt(preferred: str) -> ModuleType:
    """Import the TensorRT that built the plan, or else the other: the plan may be a rebuilt one."""
    for name in (preferred, "tensorrt", "tensorrt_rtx"):
        if find_spec(name):
            return import_module(name)
    return import_module(preferred)  # raises the error that names it


_LOADERS = {
    "eager": _load_eager,
    "torch_compile": _load_torch_compile,
    "torch_tensorrt": _load_torch_tensorrt,
    "onnxruntime": _load_onnxruntime,
    "tensorrt": _load_tensorrt,
}
