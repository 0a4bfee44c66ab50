"""Running ONNX Runtime on PyTorch's tensors. Saved folders carry a whole copy of this file."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxruntime
import torch

ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


def open_session(path: Path, providers: dict[str, dict[str, str]], level: str) -> Any:
    """Open a file with these providers and their settings, at this level of optimisation."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    # It ignores OMP_NUM_THREADS, and would race PyTorch with more cores than PyTorch has.
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle workers that spin would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without this, 8-bit products saturate on an x86 CPU that lacks VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if "TensorrtExecutionProvider" in providers and find_spec("tensorrt_libs"):
        import_module("tensorrt_libs")  # the provider cannot find pip's copy by itself
    session = onnxruntime.InferenceSession(path, options, providers=list(providers.items()))
    session.disable_fallback()
    return session


def bound(session: Any, tensors: Sequence[torch.Tensor], graph: int = -1) -> Callable[..., Any]:
    """Bind tensors to a session, with no copy. With a `graph` number, calls replay a CUDA graph."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    inputs = [x.clone() for x in tensors] if graph > 0 else tensors
    binding, place = session.io_binding(), (inputs[0].device.type, inputs[0].device.index or 0)
    for spec, x in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_input(spec.name, *place, ONNX_TYPES[x.dtype], tuple(x.shape), x.data_ptr())
    for output in session.get_outputs():
        binding.bind_output(output.name, *place)
    is_bool = [output.type == "tensor(bool)" for output in session.get_outputs()]  # sent as uint8

    def run(*given: torch.Tensor) -> list[torch.Tensor]:
        if graph > 0:
            for buffer, value in zip(inputs, given, strict=True):
                buffer.copy_(value)
        if inputs[0].is_cuda:  # the session has its own stream, and waits for it itself
            torch.cuda.current_stream().synchronize()
        session.run_with_iobinding(binding, options)
        outputs = zip(map(torch.from_dlpack, binding.get_outputs()), is_bool, strict=True)
        return [y.to(torch.bool if flag else y.dtype, copy=True) for y, flag in outputs]

    return run
