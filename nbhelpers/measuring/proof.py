"""Finding out what really runs when something is called."""

import cProfile
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nbhelpers.measuring.tensors import main_precision, tensors_in


@dataclass(frozen=True, repr=False)
class Proof:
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


def what_ran(fn: Callable[..., Any], *inputs: Any) -> Proof:
    """Say what runs `fn`. A `torch.compile` result needs `inputs`, since it is watched at work."""
    own = getattr(fn, "what_ran", None)  # the runners speak for themselves
    if own is not None:
        return own(*inputs)
    if isinstance(fn, torch.fx.GraphModule):
        return _read_graph(fn)
    weights = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    tensors = weights or tensors_in(inputs)
    device, precision = tensors[0].device.type if tensors else None, main_precision(tensors)
    engines, graphs = _watch(fn, inputs) if inputs else (0, 0)
    if engines:
        detail = f"{_count(engines, 'TensorRT engine')} called"
        return Proof("torch-tensorrt", detail, "cuda", precision, engines)
    if graphs:
        return Proof("torch.compile", _count(graphs, "Inductor graph"), device, precision)
    if isinstance(fn, torch.nn.Module):
        return Proof("eager", "PyTorch eager", device, precision)
    return Proof("python", "a Python function", device, precision)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _read_graph(module: torch.fx.GraphModule) -> Proof:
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
        return Proof("torch-tensorrt", detail, "cuda", engines=engines, torch_ops=left)
    return Proof("eager", detail, torch_ops=left)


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


def _watch(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[int, int]:
    """Count the TensorRT engines and Inductor graphs that one call enters.

    Python's profiler does it, because PyTorch's attaches to the driver and slows later timings.
    """
    with torch.no_grad():
        fn(*inputs)  # anything still to be compiled is compiled now, unwatched
        with cProfile.Profile() as profile:
            fn(*inputs)
    calls = [(getattr(e.code, "co_qualname", ""), e.callcount) for e in profile.getstats()]
    engines = sum(count for name, count in calls if name.endswith("TorchTensorRTModule.forward"))
    graphs = sum(count for name, count in calls if name == "CompiledFxGraph.__call__")
    return engines, graphs
