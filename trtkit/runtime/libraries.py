"""The one place that imports TensorRT, and the differences between its builders.

Standard TensorRT 10 and 11 time kernels on the GPU while they build. TensorRT-RTX builds without
a GPU and compiles kernels when an execution context is made.
"""

import importlib
import logging
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from packaging.version import Version

from trtkit import machine
from trtkit.errors import BuildFailed, Unavailable, brief
from trtkit.paths import atomic_write, cache_folder
from trtkit.progress import quietly
from trtkit.runtime import known_bugs, trt_log
from trtkit.runtime.trt_log import last_errors as last_errors

_BUILDING = threading.Lock()


@cache
def import_tensorrt() -> Any:
    """Return `tensorrt` or `tensorrt_rtx`: the one that Torch-TensorRT uses, if both are there."""
    names = ["tensorrt_rtx", "tensorrt"]
    if machine.version("torch-tensorrt") and not machine.version("torch-tensorrt-rtx"):
        names.reverse()
    name = next((name for name in names if find_spec(name)), None)
    if name is None:
        raise Unavailable(f"TensorRT is not installed. Run: {machine.install_command()}")
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        fix = machine.install_command()
        raise Unavailable(f"{name} does not load ({brief(error)}). Run: {fix}") from error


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


def require_card_for(precision: str) -> None:
    if precision == "fp8" and (gpu := machine.gpu()) and Version(gpu[1]) < Version("8.9"):
        raise Unavailable(f"FP8 needs an Ada card (RTX 40, L4) or later, not {gpu[0]}. Use INT8.")


def is_rtx(at_least: str = "0") -> bool:
    trt = import_tensorrt()
    return known_bugs.is_rtx(trt) and Version(trt.__version__) >= Version(at_least)


def edition() -> str:
    """Return the library's name and version, such as "TensorRT-RTX 1.4.0.76"."""
    return f"TensorRT{'-RTX' if is_rtx() else ''} {import_tensorrt().__version__}"


def logger() -> Any:
    """Return the process's TensorRT logger, for a builder, parser or runtime. It prints nothing."""
    return trt_log.logger(import_tensorrt())


@contextmanager
def without_internal_errors() -> Iterator[None]:
    """Hide the "Internal Error" lines that the builder prints as well as logs. Jupyter shows them
    in red. The rest of stderr is held back until the end, so a terminal's is left alone."""
    if os.isatty(2) or threading.current_thread() is not threading.main_thread():
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not line.startswith(b"Internal Error"))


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
        with _BUILDING:  # two builds at once would spoil each other's timings
            path = cache_folder("timings", f"{edition()} {machine.gpu()}.bin")
            timings = _attach_timing_cache(config, path.read_bytes() if path.exists() else b"")
            plan = builder.build_serialized_network(network, config)
            with suppress(OSError):  # a cache may be read-only
                atomic_write(path, bytes(timings.serialize()))
    return None if plan is None else bytes(plan)


def _attach_timing_cache(config: Any, stored: bytes) -> Any:
    """Give the builder the stored kernel timings or, if it refuses them, an empty cache."""
    for content in (stored, b""):
        timings = config.create_timing_cache(content)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    raise BuildFailed(f"{edition()} takes no timing cache: {last_errors()}")


def read_plan_header(data: bytes) -> tuple[int, str] | None:
    """Return the length and the library that a TensorRT-RTX plan states; None for other files."""
    if data[:4] != b"vtrt" or data[8:12] != b"\x02\0\0\0" or len(data) < 28:
        return None
    return int.from_bytes(data[16:24], "little"), "TensorRT-RTX {}.{}.{}.{}".format(*data[24:28])
