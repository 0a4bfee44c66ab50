"""Running an ONNX Runtime session on torch tensors, with no copy through the host.

A saved folder's run.py gets a copy of this code, so it may use nothing else from this package.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Run = Callable[..., Any]


def bound(session: Any, tensors: Sequence[Tensor], graph: int = -1) -> Run:
    """Bind tensors to an ONNX Runtime session. With a `graph` number, calls replay a CUDA graph."""
    options = importlib.import_module("onnxruntime").RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    inputs = [x.clone() for x in tensors] if graph > 0 else tensors
    binding, place = session.io_binding(), (inputs[0].device.type, inputs[0].device.index or 0)
    kinds = "- float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 - - - - bfloat16"
    for spec, x in zip(session.get_inputs(), inputs, strict=True):
        kind = kinds.split().index(str(x.dtype).removeprefix("torch."))  # ONNX's number for it
        binding.bind_input(spec.name, *place, kind, tuple(x.shape), x.data_ptr())
    for output in session.get_outputs():
        binding.bind_output(output.name, *place)
    is_bool = [output.type == "tensor(bool)" for output in session.get_outputs()]  # sent as uint8

    def run(*given: Tensor) -> list[Tensor]:
        if graph > 0:
            for buffer, value in zip(inputs, given, strict=True):
                buffer.copy_(value)
        if inputs[0].is_cuda:  # the session has its own stream, and waits for it itself
            torch.cuda.current_stream().synchronize()
        session.run_with_iobinding(binding, options)
        outputs = zip(map(torch.from_dlpack, binding.get_outputs()), is_bool, strict=True)
        return [y.to(torch.bool if flag else y.dtype, copy=True) for y, flag in outputs]

    return run
