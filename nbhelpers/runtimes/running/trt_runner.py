"""A TensorRT engine, called like a model."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from nbhelpers.errors import BadInput, Unavailable
from nbhelpers.measuring.proof import Proof
from nbhelpers.paths import StrPath
from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.building import workarounds
from nbhelpers.runtimes.building.plan import REBUILD, Plan
from nbhelpers.runtimes.inputs import InputSpec, admit_all
from nbhelpers.runtimes.running.context import Context
from nbhelpers.runtimes.running.cuda_graph import CudaGraph
from nbhelpers.runtimes.running.kernel_race import keep_kernels_apart
from nbhelpers.runtimes.running.kernels import KernelCache

MAX_GRAPHS = 8  # each holds a context and its memory; further shapes run without a graph
_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


class TrtRunner:
    """Tensors in, a new GPU tensor (or a tuple of them) out, in order on the caller's stream.

    `cuda_graph=True` replays each input shape with a single launch. TensorRT-RTX compiles kernels
    for each new shape, which takes seconds; `specialize=False` uses general kernels instead.
    The kernels are kept in the cache. `warnings` lists what TensorRT has warned of.
    """

    def __init__(
        self,
        plan_or_path: Plan | StrPath | bytes,
        *,
        cuda_graph: bool = False,
        specialize: bool = True,
    ) -> None:
        plan = _plan(plan_or_path)
        self.engine, self.precision = _deserialize(plan), plan.precision
        self.warnings: list[str] = list(plan.metadata.get("warnings", ()))
        self.device = torch.device("cuda", torch.cuda.current_device())
        names = [self.engine.get_tensor_name(i) for i in range(self.engine.num_io_tensors)]
        inputs = [name for name in names if self.engine.get_tensor_mode(name).name == "INPUT"]
        self.inputs = [self._spec(name) for name in inputs]
        self.outputs = {name: self._dtype(name) for name in names if name not in inputs}
        self._by_value = any(spec.values for spec in self.inputs)
        # A graph would replay the shapes that the first call's values gave.
        self.cuda_graph = cuda_graph and not self._by_value
        fixed = not self._by_value and all(spec.low == spec.high for spec in self.inputs)
        self._hash = hashlib.sha256(plan.data).digest()
        self._by_shape = specialize and not fixed and workarounds.kernels_by_shape()
        self.kernels = KernelCache(self.engine, self._hash, specialize and not self._by_shape)
        self._contexts: dict[Any, Context] = {}
        self._graphs: dict[Any, CudaGraph] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            # At batch 1 the checks take a noticeable share of a call. Inputs like those that a
            # graph was captured for have passed them already.
            if not kwargs and (graph := self._graphs.get(_signature(args))):
                return graph(*args)
            tensors = admit_all(self.inputs, args, kwargs, self.device)
            if graph := self._graphs.get(_signature(tensors)):
                return graph(*tensors)
            with torch.cuda.device(self.device):
                return self._choose(tensors)(*tensors)

    def context(self, *examples: torch.Tensor) -> Context:
        """Return a new execution context, which can run at the same time as the others.

        Given `examples`, it is for their shapes alone.
        """
        kernels = self.kernels
        if examples and self._by_shape:
            shapes = str([list(x.shape) for x in examples])
            kernels = KernelCache(self.engine, self._hash, True, shapes)
        context = Context(kernels, self.inputs, self.outputs, self.device, self.warnings)
        keep_kernels_apart(libraries.import_tensorrt(), context.trt, self.precision)
        return context

    def what_ran(self, *inputs: Any) -> Proof:
        tensors = admit_all(self.inputs, inputs, {}, self.device) if inputs else []
        replayed = _signature(tensors) in self._graphs if inputs else self.cuda_graph
        detail = f"1 TensorRT engine of {self.engine.num_layers} layers"
        return Proof("tensorrt", detail, "cuda", self.precision, engines=1, cuda_graph=replayed)

    def _choose(self, tensors: list[torch.Tensor]) -> Callable[..., Any]:
        if self.cuda_graph and len(self._graphs) < MAX_GRAPHS:
            context = self.context(*tensors)  # once captured, it must never see another shape
            context(*tensors)
            # Only trying tells: TensorRT-RTX 1.4's is_stream_capturable says no to every engine.
            with suppress(Unavailable, torch.AcceleratorError):
                self._graphs[_signature(tensors)] = graph = CudaGraph(context, *tensors)
                return graph
            self.cuda_graph = False
            self.warnings.append("This engine cannot be captured, so it runs with no CUDA graph.")
        key, room = _signature(tensors), len(self._graphs) + len(self._contexts) < MAX_GRAPHS
        if self._by_value or not (self._by_shape and (room or key in self._contexts)):
            key, tensors = None, []  # the one context that serves any shape
        if key not in self._contexts:
            self._contexts[key] = self.context(*tensors)
        return self._contexts[key]

    def _dtype(self, name: str) -> torch.dtype:
        kind = self.engine.get_tensor_dtype(name).name
        layout = self.engine.get_tensor_format(name).name
        if kind not in _DTYPES or layout != "LINEAR":
            raise BadInput(f"Tensor {name!r} is {kind} in layout {layout}, which PyTorch lacks.")
        return _DTYPES[kind]

    def _spec(self, name: str) -> InputSpec:
        low = high = tuple(self.engine.get_tensor_shape(name))
        if -1 in low:
            low, _, high = map(tuple, self.engine.get_tensor_profile_shape(name, 0))
        if self.engine.is_shape_inference_io(name):
            least, _, most = self.engine.get_tensor_profile_values(0, name)
            return InputSpec(name, self._dtype(name), low, high, (tuple(least), tuple(most)))
        return InputSpec(name, self._dtype(name), low, high)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec.dtype} {spec.allowed}" for spec in self.inputs)
        return f"TrtRunner({inputs}) -> {', '.join(self.outputs)}"


def _signature(values: Sequence[Any]) -> tuple[Any, ...] | None:
    try:
        return tuple([(v.shape, v.dtype, v.device, v.requires_grad) for v in values])
    except AttributeError:  # not all tensors
        return None


def _plan(source: Plan | StrPath | bytes) -> Plan:
    if isinstance(source, bytes):
        source = Plan(source)
        source.check("The plan")
    return source if isinstance(source, Plan) else Plan.load(source)


def _deserialize(plan: Plan) -> Any:
    libraries.require_gpu("Running an engine")
    torch.cuda.init()
    libraries.take_logged("error")  # forget the errors of earlier work
    runtime = libraries.import_tensorrt().Runtime(libraries.logger())
    engine = runtime.deserialize_cuda_engine(plan.data)
    if engine is None:
        built_for = plan.metadata.get("gpu") or "an unknown GPU"
        raise BadInput(
            f"{libraries.edition()} on {torch.cuda.get_device_name()} could not load this plan, "
            f"built for {built_for}: {libraries.last_errors()} {REBUILD}"
        )
    return engine
