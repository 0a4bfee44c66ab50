"""What this machine has, found without importing TensorRT."""

import ctypes
import os
import platform
import shutil
import sys
import sysconfig
from importlib import metadata
from typing import Any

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


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def driver_cuda() -> str | None:
    """Return the newest CUDA version that the NVIDIA driver supports; None with no driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(number)) != 0:
        return None
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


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


def gpu() -> tuple[str, str] | None:
    """Return the name and compute capability of the GPU that PyTorch uses, if there is one."""
    if why_no_gpu():
        return None
    import torch

    return torch.cuda.get_device_name(), "{}.{}".format(*torch.cuda.get_device_capability())


def missing_tools(gpu: bool) -> tuple[str, str] | None:
    """Return what `torch.compile` lacks here, and the fix. Looks where Triton and Inductor do."""
    if sys.platform != "linux":
        return None
    language, variable, usual = ("C", "CC", ["gcc", "clang"]) if gpu else ("C++", "CXX", ["g++"])
    commands = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, commands)):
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
    return {
        "gpu": name,
        "compute_capability": capability,
        "driver_cuda": driver_cuda(),
        "cpu": f"{platform.machine()}, {os.cpu_count()} cores",
        "system": platform.system(),
        "python": platform.python_version(),
        "versions": {package: found for package in PACKAGES if (found := version(package))},
    }
