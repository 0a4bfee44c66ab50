"""Finding out what really runs when something is called."""

import operator
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isfunction, unwrap
from typing import Any

import torch

from .tensors import EIGHT_BITS, main_precision, tensors_in

EVIDENCE = ("backend", "precision", "ran", "engines", "cuda_graph")


@dataclass(frozen=True, repr=False)
class BackendInfo:
    """The back end that ran, with the evidence. Unknown device and precision are None."""

    backend: str
    detail: str
    device: str | None = None
    precision: str | None = None
    engines: int = 0
    torch_ops: tuple[str, ...] = ()
    cuda_graph: bool = False

    def __repr__(self) -> str:
        return self.detail + (", CUDA graph" if self.cuda_graph else "")


def what_ran(fn: Callable[..., Any], *inputs: Any) -> BackendInfo:
    """Say what runs `fn`. A function or a `torch.compile` result needs `inputs`, to be watched.

    The result has the `backend`, `device` and `precision`, the number of TensorRT `engines`, the
    `torch_ops` that Torch-TensorRT left in PyTorch, and whether a `cuda_graph` is replayed.
    """
    if hasattr(fn, "what_ran"):  # the runners speak for themselves
        return fn.what_ran(*inputs)
    if isinstance(fn, torch.fx.GraphModule):
        return _read_graph(fn)
    return _read_calls(fn, inputs, _watch(fn, inputs) if inputs else Counter())


def proof_fields(
    fn: Callable[..., Any],
    inputs: tuple[Any, ...],
    output: Any,
    via: tuple[Any, ...] | None,
    typed: dict[str, Any],
) -> dict[str, Any]:
    """Return a row's account of what ran. Whatever was typed and not seen is marked as supplied."""
    proof, unseen = what_ran(*(via or (fn, *inputs))), False
    if via:
        entry = via[0] if isfunction(via[0]) else getattr(via[0], "forward", type(via[0]).__call__)
        calls, code = _watch(fn, inputs), getattr(unwrap(entry), "__code__", None)
        seen = _read_calls(fn, inputs, calls)
        unseen = not seen.engines if proof.engines else not (code and calls[code.co_qualname])
    given, returned = tensors_in(inputs), tensors_in(output)
    device = proof.device or (returned[0].device.type if returned else "cpu")
    copies = any(tensor.device.type != device for tensor in given + returned)
    fields: dict[str, Any] = {
        "backend": proof.backend,
        "precision": proof.precision or main_precision(returned) or main_precision(given),
        "scope": "with host copies" if copies else "on device",
        "device": device,
        "ran": repr(proof),
        "engines": proof.engines,
        "cuda_graph": proof.cuda_graph,
    }
    claims = [key for key in EVIDENCE if typed.get(key, fields[key]) != fields[key]]
    if fields["precision"] is None and "precision" in claims:
        claims.remove("precision")
    fields |= {key: typed[key] for key in fields if key in typed}
    if claims or unseen:
        fields["ran"] += f" (SUPPLIED, not seen: {', '.join(claims) or 'via'})"
    return fields | {"proof": "supplied" if claims or unseen else "seen"}


def _read_calls(
    fn: Callable[..., Any], inputs: tuple[Any, ...], calls: Counter[str]
) -> BackendInfo:
    def count(ending: str) -> int:
        return sum(number for name, number in calls.items() if name.endswith(ending))

    weights = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    tensors = weights or tensors_in(inputs)
    device, precision = tensors[0].device.type if tensors else None, main_precision(tensors)
    types = {weight.dtype for weight in weights}
    precision = next((name for name, dtype in EIGHT_BITS.items() if dtype in types), precision)
    replayed = count("CUDAGraph.replay") > 0
    for backend, ending in [
        ("torch-tensorrt", "TorchTensorRTModule.forward"),
        ("torch-tensorrt", "tensorrt.execute_engine"),
        ("tensorrt", ".execute_async_v3"),
        ("tensorrt", "EngineRunner.__call__"),
    ]:
        if engines := count(ending):
            detail = f"{_count(engines, 'TensorRT engine')} called"
            return BackendInfo(backend, detail, "cuda", precision, engines, cuda_graph=replayed)
    if graphs := count("CompiledFxGraph.__call__"):
        detail = _count(graphs, "Inductor graph")
        return BackendInfo("torch.compile", detail, device, precision, cuda_graph=replayed)
    if isinstance(fn, torch.nn.Module):
        return BackendInfo("eager", "PyTorch eager", device, precision, cuda_graph=replayed)
    return BackendInfo("python", "a Python function", device, precision, cuda_graph=replayed)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _read_graph(module: torch.fx.GraphModule) -> BackendInfo:
    """Count the engines in a Torch-TensorRT result, and list what it left to PyTorch."""
    steps = _steps(module)
    engines = steps.count("engine")
    left = tuple(step for step in steps if step != "engine")
    detail = _count(engines, "TensorRT engine")
    if left:
        names = list(dict.fromkeys(left))
        listed = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
        detail += f"; {_count(len(left), 'operator')} in PyTorch: {listed}"
    if engines:
        return BackendInfo("torch-tensorrt", detail, "cuda", engines=engines, torch_ops=left)
    return BackendInfo("eager", detail, torch_ops=left)


def _steps(module: torch.fx.GraphModule) -> list[str]:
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


def _watch(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Counter[str]:
    """Count the functions that one call enters, by name.

    PyTorch's profiler would attach to the driver and slow later timings. From Python 3.12 on,
    cProfile does not see TensorRT's methods.
    """
    calls, before = Counter[str](), sys.getprofile()

    def note(frame: Any, event: str, builtin: Any) -> None:
        if event == "call":
            calls[frame.f_code.co_qualname] += 1
        elif event == "c_return":  # Python 3.12.3 reports no "c_call" for TensorRT's methods
            calls[f"{builtin.__module__}.{builtin.__name__}"] += 1

    with torch.no_grad():
        fn(*inputs)  # anything still to be compiled is compiled now, unwatched
        sys.setprofile(note)
        try:
            fn(*inputs)
        finally:
            sys.setprofile(before if callable(before) else None)
    return calls
