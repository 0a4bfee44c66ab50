"""Finding out what really runs when something is called.

Saved folders carry a copy.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from inspect import isfunction, unwrap
from types import BuiltinFunctionType, FrameType

import torch

from .tensors import EIGHT_BITS, main_precision, tensors_in

MAX_LISTED_OPERATORS = 6

# The backend, by the end of the name of the function that runs an engine. Wrappers come first.
ENGINE_CALLS = {
    "TorchTensorRTModule.forward": "torch-tensorrt",
    "tensorrt.execute_engine": "torch-tensorrt",
    ".execute_async_v3": "tensorrt",
    "EngineRunner.__call__": "tensorrt",
}


@dataclass(frozen=True, repr=False)
class BackendInfo:
    """The backend that ran, with the evidence.

    Attributes:
        backend: Such as "tensorrt", "torch.compile" or "eager".
        detail: What was seen, in words.
        device: "cuda" or "cpu", or None if it is not known.
        precision: Such as "fp16", or None if it is not known.
        engines: How many TensorRT engines ran.
        torch_ops: The operators that Torch-TensorRT left in PyTorch.
        cuda_graph: Whether a CUDA graph is replayed.
    """

    backend: str
    detail: str
    device: str | None = None
    precision: str | None = None
    engines: int = 0
    torch_ops: tuple[str, ...] = ()
    cuda_graph: bool = False

    def __repr__(self) -> str:
        return f"{self.detail}, CUDA graph" if self.cuda_graph else self.detail


def what_ran(fn: Callable[..., object], *inputs: object) -> BackendInfo:
    """Say which backend runs a callable.

    Args:
        fn: A runner, a module or a function.
        *inputs: A call to watch. A function or a result of `torch.compile` needs one.

    Returns:
        The `backend`, `device` and `precision`, the number of TensorRT `engines`, the `torch_ops`
        that Torch-TensorRT left in PyTorch, and whether a `cuda_graph` is replayed.

    Example:
        ```python
        compiled = torch_tensorrt.compile(model, inputs=[x])
        assert what_ran(compiled, x).engines == 1
        ```
    """
    if hasattr(fn, "what_ran"):  # the runners speak for themselves
        return fn.what_ran(*inputs)
    if isinstance(fn, torch.fx.GraphModule):
        return _read_graph(fn)
    calls = _watch(fn, inputs) if inputs else Counter()
    return _read_calls(fn, inputs, calls)


def is_called_by(
    pipeline: Callable[..., object],
    inputs: Sequence[object],
    model: Callable[..., object],
    info: BackendInfo,
) -> bool:
    """Watch a pipeline, to see that it really uses a model.

    Args:
        pipeline: A function that is said to call `model`.
        inputs: The pipeline's arguments.
        model: The model.
        info: What `what_ran` says of the model.

    Returns:
        Whether the pipeline ran an engine or, for a model with no engine, the model's own code.
    """
    calls = _watch(pipeline, inputs)
    if info.engines:
        return _read_calls(pipeline, inputs, calls).engines > 0
    entry = model if isfunction(model) else getattr(model, "forward", type(model).__call__)
    code = getattr(unwrap(entry), "__code__", None)
    return code is not None and calls[code.co_qualname] > 0


def _read_calls(
    fn: Callable[..., object], inputs: Sequence[object], calls: Counter[str]
) -> BackendInfo:
    """Tell the backend from the functions that a call entered."""

    def count(ending: str) -> int:
        return sum(number for name, number in calls.items() if name.endswith(ending))

    weights: list[torch.Tensor] = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    tensors = weights or tensors_in(inputs)
    plain = BackendInfo(
        backend="python",
        detail="a Python function",
        device=tensors[0].device.type if tensors else None,
        precision=_quantized_precision(weights) or main_precision(tensors),
        cuda_graph=count("CUDAGraph.replay") > 0,
    )
    for ending, backend in ENGINE_CALLS.items():
        engines = count(ending)
        if engines:
            detail = f"{_counted(engines, 'TensorRT engine')} called"
            return replace(plain, backend=backend, detail=detail, device="cuda", engines=engines)
    graphs = count("CompiledFxGraph.__call__")
    if graphs:
        return replace(plain, backend="torch.compile", detail=_counted(graphs, "Inductor graph"))
    if isinstance(fn, torch.nn.Module):
        return replace(plain, backend="eager", detail="PyTorch eager")
    return plain


def _quantized_precision(weights: list[torch.Tensor]) -> str | None:
    types = {weight.dtype for weight in weights}
    return next((name for name, dtype in EIGHT_BITS.items() if dtype in types), None)


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _read_graph(module: torch.fx.GraphModule) -> BackendInfo:
    """Count the engines in a Torch-TensorRT result, and list what it left to PyTorch."""
    steps = _steps(module)
    engines = steps.count("engine")
    left = tuple(step for step in steps if step != "engine")
    detail = _counted(engines, "TensorRT engine")
    if left:
        names = list(dict.fromkeys(left))
        if len(names) > MAX_LISTED_OPERATORS:
            names[MAX_LISTED_OPERATORS:] = ["..."]
        detail += f"; {_counted(len(left), 'operator')} in PyTorch: {', '.join(names)}"
    if engines:
        return BackendInfo("torch-tensorrt", detail, "cuda", engines=engines, torch_ops=left)
    return BackendInfo("eager", detail, torch_ops=left)


def _steps(module: torch.fx.GraphModule) -> list[str]:
    """List what a graph runs: the name of each operator or layer, or "engine"."""
    steps = []
    for node in module.graph.nodes:
        if node.op == "call_module":
            child = module.get_submodule(str(node.target))
            if type(child).__name__.endswith("TorchTensorRTModule"):
                steps.append("engine")
            elif isinstance(child, torch.fx.GraphModule):
                steps += _steps(child)
            elif node.target != "_guards_fn":  # torch.export's check of the input shapes
                steps.append(type(child).__name__)
        elif node.op in ("call_function", "call_method") and node.target is not operator.getitem:
            name = str(node.target).removesuffix(".default")
            steps.append("engine" if name == "tensorrt.execute_engine" else name)
    return steps


def _watch(fn: Callable[..., object], inputs: Sequence[object]) -> Counter[str]:
    """Count the functions that one call enters, by name.

    PyTorch's profiler would attach to the driver and slow later timings. From Python 3.12 on,
    cProfile does not see TensorRT's methods.
    """
    calls: Counter[str] = Counter()

    def note(frame: FrameType, event: str, builtin: BuiltinFunctionType) -> None:
        if event == "call":
            calls[frame.f_code.co_qualname] += 1
        elif event == "c_return":  # Python 3.12.3 reports no "c_call" for TensorRT's methods
            calls[f"{builtin.__module__}.{builtin.__name__}"] += 1

    earlier_profiler = sys.getprofile()
    with torch.no_grad():
        fn(*inputs)  # anything still to be compiled is compiled now, unwatched
        sys.setprofile(note)
        try:
            fn(*inputs)
        finally:
            sys.setprofile(earlier_profiler if callable(earlier_profiler) else None)
    return calls
