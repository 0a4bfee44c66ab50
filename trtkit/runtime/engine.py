"""Running a TensorRT engine on PyTorch's tensors. Saved folders carry a copy."""

import hashlib
import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import ModuleType

import torch

from ..errors import BadInput, Unavailable
from .context import Context
from .cuda_graph import MAX_GRAPHS, CudaGraph, Outputs, Run
from .input_spec import InputSpec, signature, validate_inputs
from .kernel_cache import KernelCache
from .known_bugs import kernels_may_cross_shapes, kernels_may_overlap
from .trt_log import last_errors, logger, take_logged

_TORCH_TYPES = {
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
_ANY_SHAPE = None  # the key of the context that serves any shape


class EngineRunner:
    """A plan, called like a model. Threads may share one: their calls take turns.

    Args:
        trt: The module `tensorrt` or `tensorrt_rtx`.
        plan: The serialized engine.
        precision: The plan's precision, or None if it is unknown.
        kernel_folder: Where TensorRT-RTX's compiled kernels are kept.
        hint: What the user should do if this machine cannot load the plan.
        cuda_graph: Whether to replay each input shape with a single launch.
        specialize: Whether TensorRT-RTX compiles kernels for each new shape.

    Attributes:
        engine: TensorRT's own `ICudaEngine`.
        inputs: An `InputSpec` for each input, in order.
        outputs: The type of each output, by name and in order.
        warnings: What TensorRT has warned of.
        max_graphs: How many shapes get a CUDA graph or a context of their own.

    Raises:
        Unavailable: The plan does not load here.
        BadInput: A tensor has a type or a layout that PyTorch lacks.
    """

    max_graphs = MAX_GRAPHS

    def __init__(
        self,
        trt: ModuleType,
        plan: bytes,
        *,
        precision: str | None,
        kernel_folder: Path,
        hint: str,
        cuda_graph: bool = False,
        specialize: bool = True,
    ) -> None:
        torch.cuda.init()
        take_logged("error")  # forget the errors of earlier work
        self.engine = trt.Runtime(logger(trt)).deserialize_cuda_engine(plan)
        if self.engine is None:
            library = f"{trt.__name__} {trt.__version__} on {torch.cuda.get_device_name()}"
            raise Unavailable(f"{library} could not load this plan: {last_errors()} {hint}")
        self.trt = trt
        self.precision = precision
        self.warnings: list[str] = []
        self.plan_hash = hashlib.sha256(plan).digest()
        self.kernel_folder = kernel_folder
        self.device = torch.device("cuda", torch.cuda.current_device())

        self.inputs: list[InputSpec] = []
        self.outputs: dict[str, torch.dtype] = {}
        for index in range(self.engine.num_io_tensors):
            name = self.engine.get_tensor_name(index)
            if self.engine.get_tensor_mode(name).name == "INPUT":
                self.inputs.append(self._read_spec(name))
            else:
                self.outputs[name] = self._read_dtype(name)

        self._has_shape_inputs = any(spec.values for spec in self.inputs)
        has_dynamic_axes = any(spec.low != spec.high for spec in self.inputs)
        is_dynamic = has_dynamic_axes or self._has_shape_inputs
        # A graph would replay the shapes that the first call's values gave.
        self.cuda_graph = cuda_graph and not self._has_shape_inputs
        self._can_fit_scratch = has_dynamic_axes and not self._has_shape_inputs
        self.serialize_kernels = kernels_may_overlap(trt, precision)
        self._kernels_per_shape = specialize and is_dynamic and kernels_may_cross_shapes(trt)
        self.kernels = self._kernel_cache(specialize=specialize and not self._kernels_per_shape)

        self._contexts: dict[Hashable, Context] = {}
        self._graphs: dict[Hashable, CudaGraph] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: object, **kwargs: object) -> Outputs:
        """Run the engine, in order on the caller's stream.

        Args:
            *args: Inputs by position: tensors or NumPy arrays, in any layout and on any device.
            **kwargs: Inputs by name.

        Returns:
            A new GPU tensor, or a tuple of them.

        Raises:
            BadInput: An input is missing, or its shape or type does not fit.
            Unavailable: TensorRT could not run the engine.
        """
        with self._lock:
            # At batch 1 the checks take a noticeable share of a call. Inputs like those that a
            # graph was captured for have passed them already.
            graph: Run | None = self._graphs.get(signature(args))
            if graph is not None and not kwargs:
                return graph(*args)

            tensors = validate_inputs(self.inputs, args, kwargs, self.device)
            graph = self._graphs.get(signature(tensors))
            if graph is not None:
                return graph(*tensors)

            with torch.cuda.device(self.device):
                run = self._capture(tensors) or self._context_for(tensors)
                return run(*tensors)

    def context(self, *examples: torch.Tensor) -> Context:
        """Make a new execution context, which can run at the same time as the others.

        Args:
            *examples: If given, the context is for inputs of their shapes alone, and holds only
                the scratch memory that those need.

        Returns:
            A callable that takes contiguous GPU tensors of the engine's types, by position.

        Raises:
            Unavailable: TensorRT could not make one, as when the GPU's memory is full.
        """
        kernels = self.kernels
        if examples and self._kernels_per_shape:
            shapes = str([list(example.shape) for example in examples])
            kernels = self._kernel_cache(specialize=True, shapes=shapes)
        context = Context(
            kernels,
            inputs=self.inputs,
            outputs=self.outputs,
            device=self.device,
            warnings=self.warnings,
            fit_scratch=bool(examples) and self._can_fit_scratch,
        )
        if self.serialize_kernels:
            # A profiler puts a CUDA event after each layer, which keeps them in order.
            context.trt.profiler = self.trt.Profiler()
            context.trt.enqueue_emits_profile = False
        return context

    def _capture(self, tensors: Sequence[torch.Tensor]) -> CudaGraph | None:
        """Capture a graph for these shapes, if graphs are wanted and there is room for another."""
        if not self.cuda_graph or len(self._graphs) >= self.max_graphs:
            return None
        context = self.context(*tensors)  # once captured, it must never see another shape
        context(*tensors)
        # Only trying tells: TensorRT-RTX 1.4's is_stream_capturable says no to every engine.
        try:
            graph = CudaGraph(context, *tensors)
        except (Unavailable, torch.AcceleratorError):
            self.cuda_graph = False
            self.warnings.append("This engine cannot be captured, so it runs with no CUDA graph.")
            return None
        self._graphs[signature(tensors)] = graph
        return graph

    def _context_for(self, tensors: Sequence[torch.Tensor]) -> Context:
        """Return the context that runs these shapes with no graph."""
        key = signature(tensors)
        if key in self._contexts:
            return self._contexts[key]
        has_room = len(self._graphs) + len(self._contexts) < self.max_graphs
        if self._kernels_per_shape and has_room and not self._has_shape_inputs:
            self._contexts[key] = self.context(*tensors)
            return self._contexts[key]
        if _ANY_SHAPE not in self._contexts:
            self._contexts[_ANY_SHAPE] = self.context()
        return self._contexts[_ANY_SHAPE]

    def _kernel_cache(self, specialize: bool, shapes: str = "") -> KernelCache:
        return KernelCache(
            self.trt,
            self.engine,
            plan_hash=self.plan_hash,
            folder=self.kernel_folder,
            specialize=specialize,
            shapes=shapes,
        )

    def _read_dtype(self, name: str) -> torch.dtype:
        kind = self.engine.get_tensor_dtype(name).name
        layout = self.engine.get_tensor_format(name).name
        if kind not in _TORCH_TYPES or layout != "LINEAR":
            raise BadInput(f"Tensor {name!r} is {kind} in layout {layout}, which PyTorch lacks.")
        return _TORCH_TYPES[kind]

    def _read_spec(self, name: str) -> InputSpec:
        low = high = tuple(self.engine.get_tensor_shape(name))
        if -1 in low:
            low, _, high = map(tuple, self.engine.get_tensor_profile_shape(name, 0))
        values = None
        if self.engine.is_shape_inference_io(name):
            least, _, most = self.engine.get_tensor_profile_values(0, name)
            values = (tuple(least), tuple(most))
        return InputSpec(name, self._read_dtype(name), low=low, high=high, values=values)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec.dtype} {spec.allowed}" for spec in self.inputs)
        return f"{type(self).__name__}({inputs}) -> {', '.join(self.outputs)}"
