"""A TensorRT engine, called like a model."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from nbhelpers.errors import BadInput, Unavailable
from nbhelpers.measuring.proof import Proof
from nbhelpers.paths import StrPath
from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.cuda_graph import CudaGraph
from nbhelpers.runtimes.inputs import InputSpec, admit_all
from nbhelpers.runtimes.plan import REBUILD, Plan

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
    """

    def __init__(
        self,
        plan_or_path: Plan | StrPath | bytes,
        *,
        cuda_graph: bool = False,
        specialize: bool = True,
    ) -> None:
        self.engine, self.precision = _deserialize(plan_or_path)
        self.device = torch.device("cuda", torch.cuda.current_device())
        names = [self.engine.get_tensor_name(i) for i in range(self.engine.num_io_tensors)]
        inputs = [name for name in names if self.engine.get_tensor_mode(name).name == "INPUT"]
        self.inputs = [self._spec(name) for name in inputs]
        self.outputs = {name: self._dtype(name) for name in names if name not in inputs}
        self.cuda_graph = cuda_graph
        self._new_context = libraries.ContextMaker(self.engine, specialize)
        self._plain: _Context | None = None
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

    def context(self) -> "_Context":
        """Return a new execution context, which can run at the same time as the others."""
        names = [spec.name for spec in self.inputs]
        return _Context(self._new_context, names, self.outputs, self.device)

    def what_ran(self, *inputs: Any) -> Proof:
        tensors = admit_all(self.inputs, inputs, {}, self.device) if inputs else []
        replayed = _signature(tensors) in self._graphs if inputs else self.cuda_graph
        detail = f"1 TensorRT engine of {self.engine.num_layers} layers"
        return Proof("tensorrt", detail, "cuda", self.precision, engines=1, cuda_graph=replayed)

    def _choose(self, tensors: list[torch.Tensor]) -> Callable[..., Any]:
        if self.cuda_graph and len(self._graphs) < MAX_GRAPHS:
            # A captured context must never see another shape, so each graph has its own.
            graph = CudaGraph(self.context(), *tensors)
            self._graphs[_signature(tensors)] = graph
            return graph
        self._plain = self._plain or self.context()
        return self._plain

    def _dtype(self, name: str) -> torch.dtype:
        kind = self.engine.get_tensor_dtype(name).name
        layout = self.engine.get_tensor_format(name).name
        if kind not in _DTYPES or layout != "LINEAR":
            raise BadInput(f"Tensor {name!r} is {kind} in layout {layout}, which PyTorch lacks.")
        return _DTYPES[kind]

    def _spec(self, name: str) -> InputSpec:
        if self.engine.is_shape_inference_io(name):
            raise BadInput(f"The values of input {name!r} set a shape, which is not supported.")
        low = high = tuple(self.engine.get_tensor_shape(name))
        if -1 in low:
            low, _, high = map(tuple, self.engine.get_tensor_profile_shape(name, 0))
        return InputSpec(name, self._dtype(name), low, high)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec.dtype} {spec.allowed}" for spec in self.inputs)
        return f"TrtRunner({inputs}) -> {', '.join(self.outputs)}"


def _signature(values: Sequence[Any]) -> tuple[Any, ...] | None:
    try:
        return tuple([(v.shape, v.dtype, v.device, v.requires_grad) for v in values])
    except AttributeError:  # not all tensors
        return None


class _Context:
    """An execution context and its own stream. It takes inputs that are already admitted."""

    def __init__(
        self,
        make: libraries.ContextMaker,
        inputs: list[str],
        outputs: dict[str, torch.dtype],
        device: torch.device,
    ) -> None:
        self.trt = make()
        self._make = make  # owns the engine and the kernels, and must outlive the context
        self._inputs, self._outputs = inputs, outputs
        self._empty = partial(torch.empty, device=device)
        self._stream = torch.cuda.Stream(device)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        # A slice can start at any address, and TensorRT's kernels assume an aligned one.
        tensors = tuple(t.clone() if t.data_ptr() % 256 else t for t in tensors)
        given = dict(zip(self._inputs, tensors, strict=True))
        accepted = [self.trt.set_input_shape(name, tuple(t.shape)) for name, t in given.items()]
        if not all(accepted) or (len(given) > 1 and not self._shapes_agree()):
            raise self._refusal(given)
        made = {name: self._allocate(name, given) for name in self._outputs}
        for name, tensor in (given | made).items():
            self.trt.set_tensor_address(name, tensor.data_ptr())

        caller = torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        if not self.trt.execute_async_v3(self._stream.cuda_stream):
            raise Unavailable(f"TensorRT could not run the engine: {libraries.last_errors()}")
        caller.wait_stream(self._stream)
        outputs = tuple(made.values())
        return outputs[0] if len(outputs) == 1 else outputs

    def _shapes_agree(self) -> bool:
        try:
            return not self.trt.infer_shapes()
        except RuntimeError:
            return False

    def _allocate(self, name: str, given: dict[str, torch.Tensor]) -> torch.Tensor:
        try:
            shape = tuple(self.trt.get_tensor_shape(name))
        except ValueError:  # how the bindings report a shape that could not be worked out
            raise self._refusal(given) from None
        if -1 in shape:
            raise BadInput(f"The shape of output {name!r} depends on the data: not supported.")
        return self._empty(shape, dtype=self._outputs[name])

    @staticmethod
    def _refusal(given: dict[str, torch.Tensor]) -> BadInput:
        shapes = {name: tuple(tensor.shape) for name, tensor in given.items()}
        return BadInput(f"The input shapes {shapes} do not fit: {libraries.last_errors()}")


def _deserialize(source: Plan | StrPath | bytes) -> tuple[Any, str | None]:
    if isinstance(source, bytes):
        source = Plan(source)
        source.check("The plan")
    plan = source if isinstance(source, Plan) else Plan.load(source)
    libraries.require_gpu("Running an engine")
    torch.cuda.init()
    libraries.last_errors()  # forget those of earlier work
    runtime = libraries.import_tensorrt().Runtime(libraries.logger())
    engine = runtime.deserialize_cuda_engine(plan.data)
    if engine is None:
        built_for = plan.metadata.get("gpu") or "an unknown GPU"
        raise BadInput(
            f"{libraries.edition()} on {torch.cuda.get_device_name()} could not load this plan, "
            f"built for {built_for}: {libraries.last_errors()} {REBUILD}"
        )
    return engine, plan.precision
