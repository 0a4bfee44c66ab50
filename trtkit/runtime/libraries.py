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
from types import ModuleType
from typing import TYPE_CHECKING

from packaging.version import Version

from trtkit import machine
from trtkit.errors import BuildFailed, Unavailable, brief
from trtkit.paths import atomic_write, cache_folder
from trtkit.progress import quietly
from trtkit.runtime import known_bugs, trt_log
from trtkit.runtime.trt_log import last_errors

if TYPE_CHECKING:
    from tensorrt import Builder, IBuilderConfig, ILogger, INetworkDefinition, ITimingCache

ADA = Version("8.9")  # the first compute capability with FP8
_STDERR = 2
_BUILDING = threading.Lock()


@cache
def import_tensorrt() -> ModuleType:
    """Import whichever TensorRT is installed.

    Returns:
        `tensorrt` or `tensorrt_rtx`: the one that Torch-TensorRT uses, if both are there.

    Raises:
        Unavailable: Neither is installed, or it does not load. The message has the fix.

    Example:
        trt = import_tensorrt()
    """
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
def import_torch_tensorrt() -> ModuleType:
    """Import Torch-TensorRT, with its start-up notices hidden.

    Returns:
        The module `torch_tensorrt`.

    Raises:
        Unavailable: There is no GPU, or it does not load.

    Example:
        torch_tensorrt = import_torch_tensorrt()
    """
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
    """Refuse to go on with no GPU.

    Args:
        what: What needs one, as the subject of a sentence.

    Raises:
        Unavailable: Says why PyTorch has no GPU.
    """
    reason = machine.why_no_gpu()
    if reason:
        raise Unavailable(f"{what} needs an NVIDIA GPU, and {reason}. Run: nbhelpers doctor")


def require_card_for(precision: str) -> None:
    """Refuse a precision that this machine's GPU lacks. With no GPU, any passes.

    Args:
        precision: Such as "fp16" or "fp8".

    Raises:
        Unavailable: The GPU is too old for it.
    """
    if precision != "fp8":
        return
    gpu = machine.gpu()
    if gpu is None:
        return
    name, compute_capability = gpu
    if Version(compute_capability) < ADA:
        raise Unavailable(f"FP8 needs an Ada GPU (RTX 40, L4) or later, not {name}. Use INT8.")


def is_rtx(at_least: str = "0") -> bool:
    """Say whether the installed TensorRT is TensorRT-RTX.

    Args:
        at_least: The oldest version that counts, such as "1.7".

    Returns:
        False for standard TensorRT, and for an older TensorRT-RTX.

    Example:
        builds_int8_convolutions = not is_rtx() or is_rtx(at_least="1.7")
    """
    trt = import_tensorrt()
    return known_bugs.is_rtx(trt) and Version(trt.__version__) >= Version(at_least)


def edition() -> str:
    """Return the library's name and version, such as "TensorRT-RTX 1.4.0.76".

    Example:
        ```python
        is_rtx = edition().startswith("TensorRT-RTX")
        ```
    """
    name = "TensorRT-RTX" if is_rtx() else "TensorRT"
    return f"{name} {import_tensorrt().__version__}"


def logger() -> "ILogger":
    """Return the process's TensorRT logger, for a builder, parser or runtime. It prints nothing.

    Example:
        parser = import_tensorrt().OnnxParser(network, logger())
    """
    return trt_log.logger(import_tensorrt())


@contextmanager
def without_internal_errors() -> Iterator[None]:
    """Hide the "Internal Error" lines that the builder prints as well as logs.

    Jupyter shows them in red. The rest of stderr is held back until the end of the block, so a
    terminal's is left alone.
    """
    if os.isatty(_STDERR) or threading.current_thread() is not threading.main_thread():
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if not line.startswith(b"Internal Error"))


def target_this_gpu(config: "IBuilderConfig") -> None:
    """Build for the GPU that is present. TensorRT-RTX would otherwise cover every RTX GPU.

    Args:
        config: The build's settings, which are changed in place.
    """
    if is_rtx() and machine.gpu():
        config.num_compute_capabilities = 1
        config.set_compute_capability(import_tensorrt().ComputeCapability.CURRENT, 0)


def build_serialized(
    builder: "Builder", network: "INetworkDefinition", config: "IBuilderConfig"
) -> bytes | None:
    """Build a plan for this GPU. Standard TensorRT reuses the kernel timings of earlier builds.

    Args:
        builder: The builder that made `network`.
        network: The finished network.
        config: The build's settings.

    Returns:
        The plan's bytes, or None if the build failed. `last_errors()` then says why.
    """
    target_this_gpu(config)
    if is_rtx():
        plan = builder.build_serialized_network(network, config)
    else:
        with _BUILDING, _timing_cache(config):  # two builds would spoil each other's timings
            plan = builder.build_serialized_network(network, config)
    return None if plan is None else bytes(plan)


@contextmanager
def _timing_cache(config: "IBuilderConfig") -> Iterator[None]:
    """Give a build the stored kernel timings, and store them again afterwards."""
    gpu = machine.gpu()
    path = cache_folder("timings", f"{edition()} {gpu and tuple(gpu)}.bin")
    stored = path.read_bytes() if path.exists() else b""
    timings = attach_timing_cache(config, stored)
    yield
    with suppress(OSError):  # the cache may be read-only
        atomic_write(path, bytes(timings.serialize()))


def attach_timing_cache(config: "IBuilderConfig", stored: bytes) -> "ITimingCache":
    """Give a build the stored kernel timings or, if TensorRT refuses them, an empty cache.

    Args:
        config: The build's settings.
        stored: A serialized timing cache, which may be damaged or from another GPU.

    Returns:
        The cache that the build will add to.

    Raises:
        BuildFailed: TensorRT refuses even an empty one.
    """
    for content in (stored, b""):
        timings = config.create_timing_cache(content)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    raise BuildFailed(f"{edition()} takes no timing cache: {last_errors()}")
