"""Load the saved model: `from run import model`. To check it on its examples: `python run.py`.

Call `model` with tensors or NumPy arrays, by position or by name; saved.json lists them.
`model.named(...)` returns the outputs in a dict. The first call at each shape is slow, so call
`model.prepare(...)` at start-up with every shape that you will serve.
"""

import itertools
import json
import runpy
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

HERE = Path(__file__).resolve().parent
MAX_SHAPES = 16  # each holds a CUDA graph and its memory; further shapes run without one

Run = Callable[..., Any]
# What a loader returns: a function for any shape, and one that makes a faster one for one shape.
Loaded = tuple[Run, Callable[..., Run]]


def beside(name: str) -> Any:
    """Load a file of this folder. An import could find another saved folder's."""
    return SimpleNamespace(**runpy.run_path(str(HERE / name)))


runtime = beside("runtime.py")


def load_eager(how: dict[str, Any]) -> Loaded:
    torch.backends.cudnn.benchmark = how["cudnn_benchmark"]
    module = torch.export.load(HERE / "model.pt2").module(check_guards=False)
    module.validate_inputs = False  # type: ignore[assignment]
    return module, lambda *_: module


def load_torch_compile(how: dict[str, Any]) -> Loaded:
    """Compile for the timed shape, and for any that is prepared. Others run eagerly."""
    module, _ = load_eager(how)
    compiled = torch.compile(module, dynamic=False)
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MAX_SHAPES)

    def fit(*tensors: Tensor) -> Run:
        # Not one of torch.compile's `options`: the tracer has to see it too, or nothing is frozen.
        with import_module("torch._inductor.config").patch(freezing=True):
            if how["cuda_graph"]:
                fn = runtime.in_lanes([compiled] * how["lanes"]) if how["lanes"] > 1 else compiled
                return runtime.CudaGraph(fn, *tensors)
            compiled(*(x.clone() for x in tensors))
        return compiled

    return module, fit


def load_torch_tensorrt(how: dict[str, Any]) -> Loaded:
    if how["library"] == "tensorrt_rtx":  # which ships this package empty, and trips the import
        sys.modules["tensorrt.plugin"] = None  # type: ignore[assignment]
    torch_tensorrt, path = import_module("torch_tensorrt"), HERE / "model.pt2"
    general, written = torch_tensorrt.load(str(path)).module(), path.stat().st_mtime_ns

    def fit(*tensors: Tensor) -> Run:
        if not how["cuda_graph"] or path.stat().st_mtime_ns != written:  # a newer save is there
            return general
        # A captured engine must never see another shape, so each shape loads its own.
        return runtime.CudaGraph(torch_tensorrt.load(str(path)).module(), *tensors)

    return general, fit


def load_onnxruntime(how: dict[str, Any]) -> Loaded:
    ort, numbers = beside("ort_session.py"), itertools.count(1)
    session = ort.open_session(HERE / "model.onnx", how["providers"], how["level"])
    if session.get_providers()[0] != (wanted := next(iter(how["providers"]))):
        raise RuntimeError(f"{wanted} did not load.")

    def general(*tensors: Tensor) -> list[Tensor]:
        return ort.bound(session, tensors)(*tensors)

    def fit(*tensors: Tensor) -> Run:
        return ort.bound(session, tensors, next(numbers)) if how["cuda_graph"] else general

    return general, fit


def load_tensorrt(how: dict[str, Any]) -> Loaded:
    installed = (name for name in (how["library"], "tensorrt", "tensorrt_rtx") if find_spec(name))
    trt, plan = import_module(next(installed, how["library"])), (HERE / "model.plan").read_bytes()
    cure = f"model.plan is for another TensorRT or GPU. In {HERE}, run: {how['rebuild']}"
    runner = runtime.EngineRunner(trt, plan, how["precision"], HERE, cure, how["cuda_graph"])
    runner.max_graphs = MAX_SHAPES
    if how["lanes"] == 1:
        return runner, lambda *_: runner
    lanes = runtime.in_lanes([runner.context() for _ in range(how["lanes"])])
    return lanes, lambda *tensors: runtime.CudaGraph(lanes, *tensors)


LOADERS = {
    "eager": load_eager,
    "torch_compile": load_torch_compile,
    "torch_tensorrt": load_torch_tensorrt,
    "onnxruntime": load_onnxruntime,
    "tensorrt": load_tensorrt,
}


class Model:
    """Checks each new kind of input once, and then goes straight to the function for it."""

    def __init__(self) -> None:
        self.facts = json.loads((HERE / "saved.json").read_bytes())
        self.inputs, self.how = self.facts["inputs"], self.facts["run"]
        if self.how["device"] == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("This model was saved for an NVIDIA GPU, and PyTorch sees none.")
        self._specs = [runtime.InputSpec.from_json(spec) for spec in self.inputs]
        # Callers keep the positions of the folder's first save, whatever the model's own are.
        names = [spec.name for spec in self._specs]
        self._places = [names.index(name) for name in self.how["inputs"]]
        self._returned = [self.how["outputs"].index(y["name"]) for y in self.facts["outputs"]]
        self._general, self._fit = LOADERS[self.how["kind"]](self.how)
        self._ready: dict[Any, Run] = {}
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            fn = self._ready.get(runtime.signature(args))
            if kwargs or fn is None or not all(x.is_contiguous() for x in args):
                args = self._admit(args, kwargs)
                timed = [list(x.shape) for x in args] == [spec["shape"] for spec in self.inputs]
                if timed or not self.how["compiles"]:
                    self.prepare(*args)
                fn = self._ready.get(runtime.signature(args), self._general)
            with torch.no_grad():
                outputs = runtime.as_list(fn(*[args[place] for place in self._places]))
        outputs = [outputs[place] for place in self._returned]
        if self.how["returns_list"]:
            return outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def named(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        names = [spec["name"] for spec in self.facts["outputs"]]
        return dict(zip(names, runtime.as_list(self(*args, **kwargs)), strict=True))

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        tensors = self._admit(args, kwargs)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if runtime.signature(tensors) not in self._ready and len(self._ready) < MAX_SHAPES:
                fn = self._fit(*(tensors[place] for place in self._places))
                fn(*(tensors[place].clone() for place in self._places))
                self._ready[runtime.signature(tensors)] = fn

    def _admit(self, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        return tuple(runtime.admit_all(self._specs, args, kwargs, torch.device(self.how["device"])))


def check(model: Model) -> None:
    """Run every saved example, and raise an error at the first output that has changed."""
    judge = beside("check.py").judge
    example, limits = torch.load(HERE / "example.pt"), model.facts["limits"]
    for caveat in model.facts["caveats"]:
        print(caveat)
    for case in (example, *example["others"]):
        for (name, output), expected in zip(
            model.named(*case["inputs"]).items(), case["outputs"], strict=True
        ):
            if not (verdict := judge(output, expected, **limits)):
                raise AssertionError(f"Output {name!r} has changed on {case['name']}: {verdict}")
    print(f"The saved model gives the expected output on {1 + len(example['others'])} examples.")


model = Model()

if __name__ == "__main__":
    check(model)
