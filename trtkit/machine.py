"""What this machine has, found without importing TensorRT."""

import ctypes
import os
import platform
import shutil
import sys
import sysconfig
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

PACKAGES = (
    "torch",
    "torchvision",
    "timm",
    "transformers",
    "tensorrt",
    "tensorrt-rtx",
    "torch-tensorrt",
    "torch-tensorrt-rtx",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "nemo-toolkit",
)
TURING = "7.5"  # the T4 and the RTX 20 series, on which TensorRT-RTX has no FP32 matmul


class Gpu(NamedTuple):
    """A GPU's name, such as "NVIDIA L4", and its compute capability, such as "8.9"."""

    name: str
    compute_capability: str


def installed_as(package: str) -> str | None:
    """Find the name under which pip has a package.

    TensorRT's plain names are optional: its bindings can be installed as tensorrt-cu13 alone.

    Args:
        package: The package's usual name.

    Returns:
        The installed name, or None if it is not installed.
    """
    names = [package]
    if package in ("tensorrt", "tensorrt-rtx"):
        names += [f"{package}-cu13", f"{package}-cu12"]
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            metadata.distribution(name)
            return name
    return None


def version(package: str) -> str | None:
    """Return the installed version of a package, or None."""
    name = installed_as(package)
    return metadata.version(name) if name else None


def tensorrt_extra(gpu_name: str | None, compute_capability: str | None) -> str:
    """Choose the project's extra that installs the right TensorRT for a GPU.

    A standard install is never given up, since it runs on every GPU.

    Args:
        gpu_name: The GPU's name, or None if there is none.
        compute_capability: Such as "8.9".

    Returns:
        "rtx" or "standard".
    """
    if version("tensorrt") and not version("tensorrt-rtx"):
        return "standard"
    if gpu_name is None:
        return "rtx"  # which builds with no GPU
    is_supported = "RTX" in gpu_name and compute_capability != TURING
    return "rtx" if is_supported else "standard"


def installed_by_make() -> bool:
    """Say whether this Python is the one that the project's Makefile looks after."""
    return any(Path(sys.prefix).glob("installed-*"))


def install_command(extra: str = "tensorrt") -> str:
    """Return the command that installs one of the project's extras in this environment.

    Args:
        extra: Such as "speech" or "quantize". "tensorrt" picks the library that suits the GPU.

    Returns:
        A `make` command in the Makefile's own environment, and a pip command in any other.
    """
    if extra == "tensorrt":
        name, compute_capability = gpu() or (None, None)
        extra = tensorrt_extra(name, compute_capability)
    if installed_by_make():
        choice = f" TENSORRT={extra}" if extra in ("rtx", "standard") else ""
        return f"make -B install{choice}"
    # With the package installed, pip takes only the extra's requirements from an index.
    return f"python -m pip install 'nbhelpers[{extra}]'"


def onnxruntime_gpu_command() -> str:
    """Return the command that replaces ONNX Runtime's CPU build with its GPU build."""
    if installed_by_make():
        return "make onnxruntime-gpu"
    return "python -m pip uninstall -y onnxruntime && python -m pip install onnxruntime-gpu"


def driver_cuda() -> str | None:
    """Return the newest CUDA version that the NVIDIA driver supports; None with no driver.

    It asks the library that CUDA programs load. NVML can be missing where they work, as in a
    container that is given only the compute libraries.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(number)) != 0:
        return None
    major, rest = divmod(number.value, 1000)  # 12080 is 12.8
    return f"{major}.{rest // 10}"


def why_no_gpu() -> str | None:
    """Return why PyTorch has no GPU, or None if it has one."""
    if driver_cuda() is None:  # spares the seconds that importing PyTorch takes
        return "no NVIDIA driver was found"
    import torch

    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return "this PyTorch is a CPU-only build"
    return f"PyTorch (CUDA {torch.version.cuda}) sees no GPU (driver: CUDA {driver_cuda()})"


def gpu() -> Gpu | None:
    """Return the name and compute capability of the GPU that PyTorch uses, if there is one."""
    if why_no_gpu():
        return None
    import torch

    major, minor = torch.cuda.get_device_capability()
    return Gpu(name=torch.cuda.get_device_name(), compute_capability=f"{major}.{minor}")


def missing_tools(gpu: bool) -> tuple[str, str] | None:
    """Look for the build tools that `torch.compile` needs, where Triton and Inductor look.

    Args:
        gpu: Whether it will compile for a GPU, which needs C. The CPU needs C++.

    Returns:
        What is missing and the command that installs it, or None.
    """
    if sys.platform != "linux":
        return None
    if gpu:
        language = "C"
        commands = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    else:
        language = "C++"
        commands = [os.environ.get("CXX", "g++")]
    if not any(shutil.which(command) for command in commands):
        missing = f"a {language} compiler ({' or '.join(commands)})"
    elif not os.path.exists(f"{sysconfig.get_path('include', 'posix_prefix')}/Python.h"):
        missing = "Python.h"
    else:
        return None
    fix = f"sudo apt install build-essential python3.{sys.version_info.minor}-dev (on Ubuntu)"
    return f"torch.compile will fail here: it cannot find {missing}", fix


def describe() -> dict[str, Any]:
    """Return the `machine` entry of a results file."""
    name, capability = gpu() or (None, None)
    versions = {package: version(package) for package in PACKAGES}
    return {
        "gpu": name,
        "compute_capability": capability,
        "driver_cuda": driver_cuda(),
        "cpu": f"{platform.machine()}, {os.cpu_count()} cores",
        "system": platform.system(),
        "python": platform.python_version(),
        "versions": {package: found for package, found in versions.items() if found},
    }
