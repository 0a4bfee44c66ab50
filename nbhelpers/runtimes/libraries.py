"""The one place that imports TensorRT, and every difference between its editions.

Standard TensorRT 10 and 11 time kernels on the GPU while they build. TensorRT-RTX builds without
a GPU and compiles kernels when an execution context is made.
"""

import ctypes
import importlib
import logging
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

from nbhelpers import machine
from nbhelpers.errors import Unavailable, brief
from nbhelpers.paths import cache_folder, write_whole
from nbhelpers.progress import quietly

INSTALL = "make install TENSORRT=rtx"


@cache
def import_tensorrt() -> Any:
    """Return `tensorrt` or `tensorrt_rtx`: the one that Torch-TensorRT uses, if both are there."""
    names = ["tensorrt_rtx", "tensorrt"]
    if machine.version("torch-tensorrt") and not machine.version("torch-tensorrt-rtx"):
        names.reverse()
    name = next((name for name in names if find_spec(name)), None)
    if name is None:
        raise Unavailable(f"TensorRT is not installed. Run: {INSTALL}")
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"{name} does not load ({brief(error)}). Run: {INSTALL}") from error


@cache
def import_torch_tensorrt() -> Any:
    """Return `torch_tensorrt`, with its start-up notices hidden."""
    require_gpu("Torch-TensorRT")
    if is_rtx():
        # Torch-TensorRT looks inside this package, which TensorRT-RTX ships empty.
        sys.modules.setdefault("tensorrt.plugin", None)  # type: ignore[arg-type]
    try:
        with quietly():
            module = importlib.import_module("torch_tensorrt")
    except Exception as error:  # a mismatched build fails in many ways, some as bare Exception
        raise Unavailable(
            f"Torch-TensorRT does not load ({brief(error)}). Run: nbhelpers doctor"
        ) from error
    module.logging.set_level(logging.ERROR)
    warnings.filterwarnings("ignore", "To copy construct from a tensor", module="torch_tensorrt")
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)", FutureWarning)
    return module


def require_gpu(what: str) -> None:
    if reason := machine.why_no_gpu():
        raise Unavailable(f"{what} needs an NVIDIA GPU, and {reason}. Run: nbhelpers doctor")


def is_rtx() -> bool:
    return bool(import_tensorrt().__name__ == "tensorrt_rtx")


def edition() -> str:
    """Return the library's name and version, such as "TensorRT-RTX 1.4.0.76"."""
    return f"TensorRT{'-RTX' if is_rtx() else ''} {import_tensorrt().__version__}"


@cache
def logger() -> Any:
    """Return the process's logger. It keeps errors for `last_errors`, and prints nothing."""
    trt = import_tensorrt()

    class Collector(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors = [*self.errors[-4:], message.strip()]

    collector = Collector()
    # TensorRT keeps a bare pointer to its first logger, so this one must outlive Python's exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(collector))
    return collector


def last_errors() -> str:
    """Return, and forget, the errors that TensorRT has logged lately."""
    errors, logger().errors = logger().errors, []
    return " ".join(dict.fromkeys(errors)) or "TensorRT gave no reason."


def target_this_gpu(config: Any) -> None:
    """Build for the GPU that is present. TensorRT-RTX would otherwise cover every RTX card."""
    if is_rtx() and machine.gpu():
        config.num_compute_capabilities = 1
        config.set_compute_capability(import_tensorrt().ComputeCapability.CURRENT, 0)


def build_serialized(builder: Any, network: Any, config: Any) -> bytes | None:
    """Build a plan. Standard TensorRT reuses the kernel timings of earlier builds."""
    target_this_gpu(config)
    if is_rtx():
        plan = builder.build_serialized_network(network, config)
    else:
        path = cache_folder("timings", f"{edition()} {machine.gpu()}.bin")
        timings = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
        config.set_timing_cache(timings, ignore_mismatch=False)
        plan = builder.build_serialized_network(network, config)
        write_whole(path, bytes(timings.serialize()))
    return None if plan is None else bytes(plan)


class ContextMaker:
    """Makes execution contexts for one engine. Under TensorRT-RTX they share compiled kernels."""

    def __init__(self, engine: Any, specialize: bool) -> None:
        self._engine = engine
        self._arguments = []
        if is_rtx():
            strategies = import_tensorrt().DynamicShapesKernelSpecializationStrategy
            config = engine.create_runtime_config()
            # The default, LAZY, swaps kernels in the background while they are being timed.
            strategy = strategies.EAGER if specialize else strategies.NONE
            config.dynamic_shapes_kernel_specialization_strategy = strategy
            self._kernels = config.create_runtime_cache()
            config.set_runtime_cache(self._kernels)
            self._arguments.append(config)

    def __call__(self) -> Any:
        context = self._engine.create_execution_context(*self._arguments)
        if context is None:
            raise Unavailable(f"{edition()} could not start this engine: {last_errors()}")
        return context


def read_plan_header(data: bytes) -> tuple[int, str] | None:
    """Return the length and the library that a TensorRT-RTX plan states; None for other files."""
    if data[:4] != b"vtrt" or data[8:12] != b"\x02\0\0\0" or len(data) < 28:
        return None
    return int.from_bytes(data[16:24], "little"), "TensorRT-RTX {}.{}.{}.{}".format(*data[24:28])
