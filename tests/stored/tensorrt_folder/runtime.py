"""Running a TensorRT engine on PyTorch's tensors. Saved folders carry a whole copy of this file.

It needs only PyTorch, and the TensorRT module that it is handed as `trt`.
"""

import ctypes
import hashlib
import os
import re
import threading
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

if __name__.startswith("nbhelpers."):
    from nbhelpers.errors import BadInput, Unavailable
else:  # a saved folder raises Python's own errors
    BadInput = type("BadInput", (TypeError, ValueError), {})  # type: ignore[misc, assignment]
    Unavailable = RuntimeError  # type: ignore[misc, assignment]

UNLIMITED = 2**63 - 1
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
_LOGGED: dict[str, deque[tuple[int, str]]] = {k: deque(maxlen=100) for k in ("error", "warning")}
_LOGGING = threading.RLock()
_CAPTURING = threading.RLock()  # a capture waits for the whole card, which would end any other

Run = Callable[..., Any]


@dataclass(frozen=True)
class InputSpec:
    """One input's name, type, and smallest and largest shape.

    Where its `values` set a shape they have a range too, and it stays in host memory. `axes` names
    the axes, so that one that several inputs share can be checked.
    """

    name: str
    dtype: torch.dtype
    low: tuple[int, ...]
    high: tuple[int, ...]
    values: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    axes: tuple[str, ...] = ()
    multiple_of: tuple[int, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "InputSpec":
        """Read an input of saved.json."""
        low, high, axes, steps = (tuple(stored[k]) for k in ("min", "max", "axes", "multiple_of"))
        dtype = getattr(torch, stored["dtype"])
        return cls(stored["name"], dtype, low, high, axes=axes, multiple_of=steps)

    def admit(self, value: Any, device: torch.device) -> torch.Tensor:
        """Return `value` as a contiguous tensor of this type on `device`, or say why it is not."""
        if not isinstance(value, torch.Tensor):
            if getattr(getattr(value, "dtype", None), "kind", "O") not in "biuf":
                raise BadInput(
                    f"Input {self.name!r} must be a tensor or a NumPy array of numbers, "
                    f"not {type(value).__name__}."
                )
            value = torch.as_tensor(value.astype(value.dtype.newbyteorder("="), order="C"))
        shape = tuple(value.shape)
        if shape != self.high and not self._allows(shape):
            raise BadInput(f"Input {self.name!r} has shape {shape}, but must be {self.allowed}.")
        for axis, step in enumerate(self.multiple_of):
            if shape[axis] % step:
                rule = f"axis {axis} must be a multiple of {step}"
                raise BadInput(f"Input {self.name!r} has shape {shape}, but {rule}.")
        if value.dtype != self.dtype:
            self._check_conversion(value)
        if self.values:
            device, numbers = torch.device("cpu"), value.flatten().tolist()
            if not all(a <= n <= b for a, b, n in zip(*self.values, numbers, strict=True)):
                limits = "from {} to {}".format(*map(list, self.values))
                raise BadInput(f"Input {self.name!r} holds {numbers}, but must be {limits}.")
        if value.dtype != self.dtype or value.device != device:
            value = value.to(device).to(self.dtype)
        return (value.detach() if value.requires_grad else value).contiguous()

    @property
    def allowed(self) -> str:
        sizes = []
        for low, high in zip(self.low, self.high, strict=True):
            upper = " or more" if high == UNLIMITED else f" to {high}"
            sizes.append(str(low) if low == high else f"{low}{upper}")
        return f"({', '.join(sizes)})"

    def _allows(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.low) and all(
            low <= size <= high for low, size, high in zip(self.low, shape, self.high, strict=True)
        )

    def _check_conversion(self, value: torch.Tensor) -> None:
        """Floats may change width, and so may integers that fit. Nothing else converts."""
        if value.is_floating_point() and self.dtype.is_floating_point:
            return
        if _is_integer(value.dtype) and _is_integer(self.dtype):
            if torch.equal(value.to(self.dtype).long(), value.long()):
                return
            raise BadInput(f"Input {self.name!r} holds values that do not fit in {self.dtype}.")
        raise BadInput(
            f"Input {self.name!r} is {value.dtype}, but must be {self.dtype}. Convert it yourself, "
            "with any scaling that the model expects."
        )


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def admit_all(
    specs: Sequence[InputSpec], args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> list[torch.Tensor]:
    """Match arguments to inputs by position or name, and admit each."""
    if kwargs or len(args) != len(specs):
        rest = [spec.name for spec in specs[len(args) :]]
        if len(args) > len(specs) or set(rest) != set(kwargs):
            raise BadInput(
                f"The model takes the inputs {[spec.name for spec in specs]}, but was given "
                f"{len(args)} by position and {list(kwargs)} by name."
            )
        args = [*args, *(kwargs[name] for name in rest)]
    tensors = [spec.admit(value, device) for spec, value in zip(specs, args, strict=True)]
    if len(specs) == 1:
        return tensors
    shared: dict[str, tuple[int, str]] = {}
    for spec, tensor in zip(specs, tensors, strict=True):
        for axis, (label, size) in enumerate(zip(spec.axes, tensor.shape, strict=False)):
            here = f"axis {axis} of {spec.name!r} is {size}"
            if label and shared.setdefault(label, (size, here))[0] != size:
                raise BadInput(f"The input shapes do not fit: {here}, but {shared[label][1]}.")
    return tensors


def signature(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return what tells one kind of call from another; None unless all are tensors."""
    try:
        return tuple([(v.shape, v.dtype, v.device, v.requires_grad) for v in values])
    except AttributeError:
        return None


def as_list(outputs: Any) -> list[torch.Tensor]:
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    if isinstance(outputs, list | tuple):
        return [tensor for item in outputs for tensor in as_list(item)]
    return [outputs] if torch.is_tensor(outputs) else []


class CudaGraph:
    """Capture `fn(*examples)` once; then each call copies its inputs in and its outputs out."""

    def __init__(self, fn: Callable[..., Any], *examples: torch.Tensor) -> None:
        self._fn = fn  # the graph points into memory that `fn` owns
        self._graph = torch.cuda.CUDAGraph()
        self._last_stream = torch.cuda.current_stream()
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = [example.clone() for example in examples]
            for _ in range(2):  # compilation and allocation must be over before the capture
                fn(*self._inputs)
            # PyTorch deals streams from a pool, and other threads' come from the ordinary one.
            stream = torch.cuda.Stream(priority=-1)
            with _CAPTURING, torch.cuda.graph(self._graph, None, stream, "thread_local"):
                self._outputs = as_list(fn(*self._inputs))

    def __call__(self, *inputs: torch.Tensor) -> Any:
        stream = torch.cuda.current_stream(self._inputs[0].device.index)
        if stream != self._last_stream:  # the buffers may still be in use on the other one
            stream.wait_stream(self._last_stream)
            self._last_stream = stream
        for buffer, value in zip(self._inputs, inputs, strict=True):
            if value.shape != buffer.shape:  # copy_ would broadcast in silence
                raise BadInput(
                    f"This CUDA graph was captured for shape {tuple(buffer.shape)}, "
                    f"not {tuple(value.shape)}."
                )
            buffer.copy_(value)
        self._graph.replay()
        outputs = [output.clone() for output in self._outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def in_lanes(workers: Sequence[Run]) -> Run:
    """Give each worker an equal part of the batch, and a stream of its own."""
    streams = [torch.cuda.Stream() for _ in workers]

    def run(*tensors: torch.Tensor) -> Any:
        caller, results = torch.cuda.current_stream(), []
        for place, (worker, stream) in enumerate(zip(workers, streams, strict=True)):
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                results.append(as_list(worker(*(x.chunk(len(workers))[place] for x in tensors))))
        for stream in streams:
            caller.wait_stream(stream)
        outputs = [torch.cat(parts) for parts in zip(*results, strict=True)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run


def is_rtx(trt: Any) -> bool:
    return bool(trt.__name__ == "tensorrt_rtx")


def workarounds_enabled() -> bool:
    return os.environ.get("NBHELPERS_WORKAROUNDS") != "0"


@cache
def logger(trt: Any) -> Any:
    """Return the process's logger. It keeps errors and warnings to be read, and prints nothing."""

    class Collector(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.WARNING):
                kind = "warning" if int(severity) == int(trt.ILogger.WARNING) else "error"
                with _LOGGING:
                    _LOGGED[kind].append((threading.get_ident(), message.strip()))

    collector = Collector()
    # TensorRT keeps a bare pointer to its first logger, so this one must outlive Python's exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(collector))
    if not is_rtx(trt):  # the parser and the runtime find NVIDIA's plugins only once this is done
        trt.init_libnvinfer_plugins(collector, "")
    return collector


def take_logged(kind: str) -> list[str]:
    """Return, and forget, each recent "error" or "warning" that is not another thread's."""
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    with _LOGGING:
        entries = list(_LOGGED[kind])
        _LOGGED[kind].clear()
        _LOGGED[kind].extend(entry for entry in entries if entry[0] in others)
    return list(dict.fromkeys(message for thread, message in entries if thread not in others))


def last_errors() -> str:
    """Return, and forget, the errors that TensorRT has logged lately."""
    return strip_source_lines("\n".join(take_logged("error")[:8])) or "TensorRT gave no reason."


def strip_source_lines(messages: str) -> str:
    """Drop TensorRT's own source lines, and its complaint that a laptop has no driver."""
    lines = re.sub(r" In \w+ at /\S+?:\d+", "", messages).splitlines()
    kept = [line for line in lines if torch.cuda.is_available() or "catchCudaError" not in line]
    return " ".join(kept or lines)


class KernelCache:
    """The compiled kernels that one engine's execution contexts share under TensorRT-RTX.

    The file starts with a hash of the plan, the card and the kernels. TensorRT never sees one
    that is damaged, or that was made for anything else.
    """

    def __init__(self, runner: "EngineRunner", specialize: bool, shapes: str = "") -> None:
        self._trt, self._engine, self._saved_hash = runner.trt, runner.engine, b""
        self._arguments, self._cache = context_arguments(runner.trt, runner.engine, specialize)
        self._identity = runner.plan_hash + (torch.cuda.get_device_name() + shapes).encode()
        name = hashlib.sha256(self._identity + bytes([specialize])).hexdigest()[:32]
        self.path = runner.kernel_folder / f"{name}.kernels"
        with suppress(OSError):
            content = self.path.read_bytes()
            if self._cache is not None and content == self._with_hash(content[32:]):
                self._cache.deserialize(content[32:])
                self._saved_hash = content[:32]
                self.path.touch()
        self.loaded = bool(self._saved_hash)
        take_logged("error")  # kernels that it refuses are just compiled again

    def new_context(self) -> Any:
        context = self._engine.create_execution_context(*self._arguments)
        if context is None:
            raise Unavailable(f"TensorRT could not start this engine: {last_errors()}")
        # Plans are built with layer details, which would otherwise be reported at every launch.
        context.nvtx_verbosity = self._trt.ProfilingVerbosity.NONE
        return context

    def save(self) -> None:
        """Write the kernels so far to their file, if there are new ones."""
        if self._cache is not None:
            content = self._with_hash(bytes(self._cache.serialize()))
            if content[:32] != self._saved_hash:
                with suppress(OSError):  # the folder may be read-only
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    unfinished = self.path.with_name(f".{uuid.uuid4().hex}.partial")
                    unfinished.write_bytes(content)
                    unfinished.replace(self.path)
                self._saved_hash = content[:32]

    def _with_hash(self, kernels: bytes) -> bytes:
        return hashlib.sha256(self._identity + kernels).digest() + kernels


def context_arguments(trt: Any, engine: Any, specialize: bool) -> tuple[list[Any], Any]:
    """Return the arguments that make a context, and the cache of its kernels if there is one."""
    if not is_rtx(trt):
        return [], None
    strategies = trt.DynamicShapesKernelSpecializationStrategy
    config = engine.create_runtime_config()
    # The default, LAZY, swaps kernels in the background while they are being timed.
    strategy = strategies.EAGER if specialize else strategies.NONE
    config.dynamic_shapes_kernel_specialization_strategy = strategy
    kernels = config.create_runtime_cache()
    config.set_runtime_cache(kernels)
    return [config], kernels


class Context:
    """An execution context and its own stream. It takes inputs that are already checked."""

    def __init__(
        self,
        kernels: KernelCache,
        inputs: list[InputSpec],
        outputs: dict[str, torch.dtype],
        device: torch.device,
        warnings: list[str],
    ) -> None:
        self.trt = kernels.new_context()
        self._kernels = kernels  # owns the engine, and must outlive the context
        self._inputs, self._outputs = [spec.name for spec in inputs], outputs
        self._by_value = [spec.name for spec in inputs if spec.values]
        self._warnings, self._seen = warnings, set[Any]()
        self._empty = partial(torch.empty, device=device)
        self._stream = torch.cuda.Stream(device)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        # A slice can start at any address, and TensorRT's kernels assume an aligned one.
        tensors = tuple(t.clone() if t.data_ptr() % 256 else t for t in tensors)
        given = dict(zip(self._inputs, tensors, strict=True))
        shapes = (*(t.shape for t in tensors), *(str(given[n].tolist()) for n in self._by_value))
        if first := shapes not in self._seen:
            take_logged("error")  # forget the errors of earlier work
        accepted = [self.trt.set_input_shape(name, tuple(t.shape)) for name, t in given.items()]
        for name, tensor in given.items():
            self.trt.set_tensor_address(name, tensor.data_ptr())
        if not all(accepted) or (len(given) > 1 and not self._shapes_agree()):
            raise self._refusal(given)
        made = {name: self._allocate(name, given) for name in self._outputs}
        for name, tensor in made.items():
            self.trt.set_tensor_address(name, tensor.data_ptr())

        caller, capturing = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
        if capturing:
            started = self.trt.execute_async_v3(caller.cuda_stream)
        else:
            self._stream.wait_stream(caller)
            started = self.trt.execute_async_v3(self._stream.cuda_stream)
            caller.wait_stream(self._stream)
        if not started:
            raise Unavailable(f"TensorRT could not run the engine: {last_errors()}")
        if first and not capturing:
            self._read_log()
            self._seen.add(shapes)
        outputs = tuple(made.values())
        return outputs[0] if len(outputs) == 1 else outputs

    def _read_log(self) -> None:
        """Read the log after a first call. A kernel can fail while the call reports success."""
        self._stream.synchronize()
        self._warnings += [w for w in take_logged("warning") if w not in self._warnings]
        if errors := take_logged("error"):
            raise Unavailable(f"TensorRT could not run the engine: {' '.join(errors[:3])}")
        self._kernels.save()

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
        return BadInput(f"The input shapes {shapes} do not fit: {last_errors()}")


def keep_kernels_apart(trt: Any, context: Any, precision: str | None) -> None:
    """On Hopper, TensorRT-RTX's FP32 kernels can overlap wrongly: ResNet-50's do at batch 1 to 4.

    Later cards launch kernels in the same way, so they count too until one has been tested. A
    profiler puts a CUDA event after each layer, which keeps them in order. It is never read.
    """
    affected = is_rtx(trt) and torch.cuda.get_device_capability() >= (9, 0)
    if affected and precision == "fp32" and workarounds_enabled():
        context.profiler = trt.Profiler()
        context.enqueue_emits_profile = False


class EngineRunner:
    """A plan, called like a model. `cure` says what to do if this machine cannot load it."""

    max_graphs = MAX_GRAPHS

    def __init__(
        self,
        trt: Any,
        plan: bytes,
        precision: str | None,
        kernel_folder: Path,
        cure: str,
        cuda_graph: bool = False,
        specialize: bool = True,
    ) -> None:
        torch.cuda.init()
        take_logged("error")  # forget the errors of earlier work
        self.engine = trt.Runtime(logger(trt)).deserialize_cuda_engine(plan)
        if self.engine is None:
            library = f"{trt.__name__} {trt.__version__} on {torch.cuda.get_device_name()}"
            raise Unavailable(f"{library} could not load this plan: {last_errors()} {cure}")
        self.trt, self.precision, self.warnings = trt, precision, list[str]()
        self.plan_hash, self.kernel_folder = hashlib.sha256(plan).digest(), kernel_folder
        self.device = torch.device("cuda", torch.cuda.current_device())
        names = [self.engine.get_tensor_name(i) for i in range(self.engine.num_io_tensors)]
        inputs = [name for name in names if self.engine.get_tensor_mode(name).name == "INPUT"]
        self.inputs = [self._spec(name) for name in inputs]
        self.outputs = {name: self._dtype(name) for name in names if name not in inputs}
        self._by_value = any(spec.values for spec in self.inputs)
        # A graph would replay the shapes that the first call's values gave.
        self.cuda_graph = cuda_graph and not self._by_value
        fixed = not self._by_value and all(spec.low == spec.high for spec in self.inputs)
        # TensorRT-RTX 1.4 can take a kernel that it made for one shape and use it for another.
        # After 1x32, 8x32 and 8x64 tokens, DistilBERT is wrong at 32x32 from its ninth text on.
        self._by_shape = specialize and not fixed and is_rtx(trt) and workarounds_enabled()
        self.kernels = KernelCache(self, specialize and not self._by_shape)
        self._contexts: dict[Any, Context] = {}
        self._graphs: dict[Any, CudaGraph] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            # At batch 1 the checks take a noticeable share of a call. Inputs like those that a
            # graph was captured for have passed them already.
            if not kwargs and (graph := self._graphs.get(signature(args))):
                return graph(*args)
            tensors = admit_all(self.inputs, args, kwargs, self.device)
            if graph := self._graphs.get(signature(tensors)):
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
            kernels = KernelCache(self, True, shapes)
        context = Context(kernels, self.inputs, self.outputs, self.device, self.warnings)
        keep_kernels_apart(self.trt, context.trt, self.precision)
        return context

    def _choose(self, tensors: list[torch.Tensor]) -> Callable[..., Any]:
        if self.cuda_graph and len(self._graphs) < self.max_graphs:
            context = self.context(*tensors)  # once captured, it must never see another shape
            context(*tensors)
            # Only trying tells: TensorRT-RTX 1.4's is_stream_capturable says no to every engine.
            with suppress(Unavailable, torch.AcceleratorError):
                self._graphs[signature(tensors)] = graph = CudaGraph(context, *tensors)
                return graph
            self.cuda_graph = False
            self.warnings.append("This engine cannot be captured, so it runs with no CUDA graph.")
        key, room = signature(tensors), len(self._graphs) + len(self._contexts) < self.max_graphs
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
        return f"{type(self).__name__}({inputs}) -> {', '.join(self.outputs)}"
