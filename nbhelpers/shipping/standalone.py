"""Load the saved model: `from run import model`. To check it on its examples: `python run.py`.

Call `model` with tensors or NumPy arrays, by position or by name; saved.json lists them.
`model.named(...)` returns the outputs in a dict. The first call at each shape is slow, so call
`model.prepare(...)` at start-up with every shape that you will serve.
"""

import ctypes
import hashlib
import importlib
import json
import os
import runpy
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nbhelpers.runtimes.running.kernel_race import keep_kernels_apart
from nbhelpers.runtimes.running.lanes import as_list, in_lanes
from nbhelpers.runtimes.running.ort_binding import bound

HERE = Path(__file__).resolve().parent
MAX_SHAPES = 16  # each holds a CUDA graph and its memory; further shapes run without one

Run = Callable[..., Any]
# What a loader returns: a function for any shape, and one that makes a faster one for one shape.
Loaded = tuple[Run, Callable[..., Run]]


def captured(fn: Run, tensors: Sequence[Tensor]) -> Run:
    """Record one call in a CUDA graph, and return a function that replays it on new values."""
    graph, last_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    inputs = [x.clone() for x in tensors]
    for _ in range(2):
        fn(*inputs)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = as_list(fn(*inputs))

    def replay(*given: Tensor, keep: Run = fn) -> list[Tensor]:  # the graph uses `fn`'s memory
        nonlocal last_stream
        if (stream := torch.cuda.current_stream(inputs[0].device.index)) != last_stream:
            stream.wait_stream(last_stream)
            last_stream = stream
        for buffer, value in zip(inputs, given, strict=True):
            buffer.copy_(value)
        graph.replay()
        return [output.clone() for output in outputs]

    return replay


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
        with importlib.import_module("torch._inductor.config").patch(freezing=True):
            if how["cuda_graph"]:
                fn = in_lanes([compiled] * how["lanes"]) if how["lanes"] > 1 else compiled
                return captured(fn, tensors)
            compiled(*(x.clone() for x in tensors))
        return compiled

    return module, fit


def load_torch_tensorrt(how: dict[str, Any]) -> Loaded:
    if how["library"] == "tensorrt_rtx":  # which ships this package empty, and trips the import
        sys.modules["tensorrt.plugin"] = None  # type: ignore[assignment]
    torch_tensorrt = importlib.import_module("torch_tensorrt")
    path = HERE / "model.pt2"
    general, written = torch_tensorrt.load(str(path)).module(), path.stat().st_mtime_ns

    def fit(*tensors: Tensor) -> Run:
        if not how["cuda_graph"] or path.stat().st_mtime_ns != written:  # a newer save is there
            return general
        # A captured engine must never see another shape, so each shape loads its own.
        return captured(torch_tensorrt.load(str(path)).module(), tensors)

    return general, fit


def load_onnxruntime(how: dict[str, Any]) -> Loaded:
    onnxruntime = importlib.import_module("onnxruntime")
    options, numbers = onnxruntime.SessionOptions(), iter(range(1, sys.maxsize))
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.x64quantprecision", "1")  # or INT8 can overflow
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, how["level"])
    providers = list(how["providers"].items())
    if "TensorrtExecutionProvider" in how["providers"] and find_spec("tensorrt_libs"):
        importlib.import_module("tensorrt_libs")  # the provider needs them loaded already
    session = onnxruntime.InferenceSession(HERE / "model.onnx", options, providers=providers)
    if session.get_providers()[0] != providers[0][0]:
        raise RuntimeError(f"{providers[0][0]} did not load.")

    def general(*tensors: Tensor) -> list[Tensor]:
        return bound(session, tensors)(*tensors)

    return general, lambda *x: bound(session, x, next(numbers)) if how["cuda_graph"] else general


def load_tensorrt(how: dict[str, Any]) -> Loaded:
    installed = (name for name in (how["library"], "tensorrt", "tensorrt_rtx") if find_spec(name))
    trt, errors = importlib.import_module(next(installed, how["library"])), deque[str](maxlen=3)

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message.strip())

    logger, plan = Logger(), (HERE / "model.plan").read_bytes()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(logger))  # TensorRT uses it until the very end
    torch.cuda.init()
    if "rtx" not in trt.__name__:
        trt.init_libnvinfer_plugins(logger, "")
    runtime = trt.Runtime(logger)
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        cure = f"In {HERE}, run: {how['rebuild']} ({' '.join(errors)})"
        raise RuntimeError(f"model.plan is for another TensorRT or GPU. {cure}")
    fixed = not any(-1 in tuple(engine.get_tensor_shape(name)) for name in how["inputs"])
    owner = hashlib.sha256(plan).digest() + torch.cuda.get_device_name().encode()

    def start(settings: list[Any]) -> Run:
        keep = (runtime, settings)
        runs = [new_context(trt, engine, keep, how, errors) for _ in range(how["lanes"])]
        return in_lanes(runs) if len(runs) > 1 else runs[0]

    @cache
    def for_any_shape() -> Run:
        return start(kept_kernels(trt, engine, owner, "", fixed)[0])

    def fit(*tensors: Tensor) -> Run:
        # Each shape has its own kernels: TensorRT-RTX can use one shape's wrongly for another.
        shapes = "" if fixed else "".join("-" + "x".join(map(str, x.shape)) for x in tensors)
        settings, save_kernels = kept_kernels(trt, engine, owner, shapes, True)
        fn = start(settings)
        fn(*tensors)
        save_kernels()
        if how["cuda_graph"]:
            with suppress(RuntimeError):  # only trying tells; an engine with a branch refuses
                return captured(fn, tensors)
            warnings.warn("This engine cannot be captured, so it has no CUDA graph.", stacklevel=2)
            how["cuda_graph"], fn = False, start(settings)
        return fn

    return lambda *tensors: for_any_shape()(*tensors), fit


def new_context(
    trt: Any, engine: Any, keep: tuple[Any, list[Any]], how: dict[str, Any], errors: Any
) -> Run:
    """Return a function that runs `engine`. `keep` is its runtime and the context's arguments."""
    if (context := engine.create_execution_context(*keep[1])) is None:
        raise RuntimeError(f"TensorRT could not start the engine. {' '.join(errors)}")
    context.nvtx_verbosity = type(context.nvtx_verbosity).NONE  # or each launch is slower
    keep_kernels_apart(trt, context, how["precision"])
    inputs = how["inputs"]
    renamed = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
    stream, seen, dtypes = torch.cuda.Stream(), set(), {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        kind = engine.get_tensor_dtype(name).name
        if name not in inputs:
            dtypes[name] = getattr(torch, renamed.get(kind, kind.lower()))
        elif engine.is_shape_inference_io(name):
            raise RuntimeError(f"The values of input {name!r} set a shape: not supported here.")

    def run(*given: Tensor, keep: Any = (engine, keep)) -> list[Tensor]:
        given = tuple(x.clone() if x.data_ptr() % 256 else x for x in given)  # kernels need that
        shapes, accepted = tuple(tuple(x.shape) for x in given), True
        errors.clear()
        for name, x, shape in zip(inputs, given, shapes, strict=True):
            accepted &= context.set_input_shape(name, shape)
            context.set_tensor_address(name, x.data_ptr())
        sizes = None
        with suppress(RuntimeError, ValueError):  # how TensorRT reports shapes that clash
            if accepted and not (len(inputs) > 1 and context.infer_shapes()):
                sizes = {name: tuple(context.get_tensor_shape(name)) for name in dtypes}
        if sizes is None or any(-1 in size for size in sizes.values()):
            named = dict(zip(inputs, shapes, strict=True))
            raise ValueError(f"The input shapes {named} do not fit. {' '.join(errors)}")
        outputs = [torch.empty(sizes[name], dtype=dtypes[name], device="cuda") for name in dtypes]
        for name, output in zip(dtypes, outputs, strict=True):
            context.set_tensor_address(name, output.data_ptr())
        caller = torch.cuda.current_stream()
        if torch.cuda.is_current_stream_capturing():
            worked = context.execute_async_v3(caller.cuda_stream)
        else:
            stream.wait_stream(caller)
            worked = context.execute_async_v3(stream.cuda_stream)
            caller.wait_stream(stream)
            if shapes not in seen:  # a kernel can fail while its first call reports success
                stream.synchronize()
                worked = worked and not errors
        if not worked:
            raise RuntimeError(f"TensorRT could not run the engine. {' '.join(errors)}")
        seen.add(shapes)
        return outputs

    return run


def kept_kernels(trt: Any, engine: Any, owner: bytes, shapes: str, special: bool) -> Any:
    """Return a context's arguments under TensorRT-RTX, and a function that keeps its kernels.

    The file starts with a hash of the plan, the card and the kernels. Any other is ignored.
    """
    if "rtx" not in trt.__name__:
        return [], lambda: None
    config, path = engine.create_runtime_config(), HERE / f"kernels{shapes}.bin"
    ways, owner = trt.DynamicShapesKernelSpecializationStrategy, owner + shapes.encode()
    config.dynamic_shapes_kernel_specialization_strategy = ways.EAGER if special else ways.NONE
    compiled = config.create_runtime_cache()
    config.set_runtime_cache(compiled)
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == hashlib.sha256(owner + content[32:]).digest():
            compiled.deserialize(content[32:])

    def save() -> None:
        kernels, partial = bytes(compiled.serialize()), HERE / f".{os.getpid()}.partial"
        with suppress(OSError):  # the folder may be read-only
            partial.write_bytes(hashlib.sha256(owner + kernels).digest() + kernels)
            partial.replace(path)

    return [config], save


class Model:
    """Checks each new kind of input once, and then goes straight to the function for it."""

    def __init__(self, load: Callable[[dict[str, Any]], Loaded]) -> None:
        self.facts = json.loads((HERE / "saved.json").read_bytes())
        self.inputs, self.how = self.facts["inputs"], self.facts["run"]
        if self.how["device"] == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("This model was saved for an NVIDIA GPU, and PyTorch sees none.")
        self._names = [spec["name"] for spec in self.inputs]
        # Callers keep the positions of the folder's first save, whatever the model's own are.
        self._places = [self._names.index(name) for name in self.how["inputs"]]
        self._general, self._fit = load(self.how)
        self._ready: dict[Any, Run] = {}
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if kwargs or not (fn := self._ready.get(self._key(args))):
                args = self._admit(args, kwargs)
                timed = [list(x.shape) for x in args] == [spec["shape"] for spec in self.inputs]
                if timed or not self.how["compiles"]:
                    self.prepare(*args)
                fn = self._ready.get(self._key(args), self._general)
            with torch.no_grad():
                outputs = as_list(fn(*[args[place] for place in self._places]))
        if self.how["returns_list"]:
            return outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def named(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        names = [spec["name"] for spec in self.facts["outputs"]]
        return dict(zip(names, as_list(self(*args, **kwargs)), strict=True))

    def prepare(self, /, *args: Any, **kwargs: Any) -> None:
        tensors = self._admit(args, kwargs)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._key(tensors) not in self._ready and len(self._ready) < MAX_SHAPES:
                fn = self._fit(*(tensors[place] for place in self._places))
                fn(*(tensors[place].clone() for place in self._places))
                self._ready[self._key(tensors)] = fn

    @staticmethod
    def _key(values: Sequence[Any]) -> Any:
        try:
            return tuple([(x.shape, x.dtype, x.device, x.is_contiguous()) for x in values])
        except AttributeError:  # not all tensors
            return None

    def _admit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        by_name = self._names[len(args) :]
        if len(args) > len(self._names) or set(kwargs) != set(by_name):
            given = f"{len(args)} by position and {list(kwargs)} by name"
            raise TypeError(f"The model takes the inputs {self._names}, but was given {given}.")
        tensors, shared = [], dict[str, Any]()
        for spec, value in zip(self.inputs, [*args, *map(kwargs.get, by_name)], strict=True):
            name, x = spec["name"], converted(spec, value, self.how["device"])
            if len(spec["min"]) != x.ndim or not all(
                low <= size <= high
                for low, size, high in zip(spec["min"], x.shape, spec["max"], strict=True)
            ):
                rule = f"be from {spec['min']} to {spec['max']}"
                raise ValueError(f"Input {name!r} has shape {list(x.shape)}, but must {rule}.")
            for axis, size in enumerate(x.shape):
                label, step = spec["axes"][axis], spec["multiple_of"][axis]
                start = f"Input {name!r} has shape {list(x.shape)}, but axis {axis} must be"
                if size % step:
                    raise ValueError(f"{start} a multiple of {step}.")
                if label and shared.setdefault(label, (size, name))[0] != size:
                    raise ValueError("{} {}, as in {!r}.".format(start, *shared[label]))
            tensors.append(x.contiguous())
        return tuple(tensors)


def converted(spec: dict[str, Any], value: Any, device: str) -> Tensor:
    """Floats may change width, and so may integers that fit. Nothing else is converted."""
    name, dtype = spec["name"], getattr(torch, spec["dtype"])
    if not hasattr(value, "dtype"):
        raise TypeError(f"Input {name!r} must be a tensor, not {type(value).__name__}.")
    x = value.detach() if torch.is_tensor(value) else torch.tensor(value.copy())
    if x.dtype == dtype or (x.is_floating_point() and dtype.is_floating_point):
        return x.to(device, dtype)
    integers = not any(t.is_floating_point or t == torch.bool for t in (x.dtype, dtype))
    if not (integers and x.to(dtype).to(x).equal(x)):
        raise TypeError(f"Input {name!r} is {x.dtype}, but must be {dtype}.")
    return x.to(device, dtype)


def check(model: Model) -> None:
    """Run every saved example, and raise an error at the first output that has changed."""
    judge = runpy.run_path(str(HERE / "check.py"))["judge"]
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
