"""What this machine has, found without importing TensorRT."""

import ctypes
import os
import platform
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


def gpu() -> tuple[str, str] | None:
    """Return the name and compute capability of the GPU that PyTorch uses, if there is one."""
    if driver_cuda() is None:  # spares the seconds that importing PyTorch takes
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_name(), "{}.{}".format(*torch.cuda.get_device_capability())


def why_no_gpu() -> str | None:
    """Return why PyTorch has no GPU, or None if it has one."""
    if driver_cuda() is None:
        return "no NVIDIA driver was found"
    if gpu():
        return None
    import torch

    if torch.version.cuda is None:
        return "this PyTorch is a CPU-only build"
    return f"PyTorch (CUDA {torch.version.cuda}) sees no GPU (driver: CUDA {driver_cuda()})"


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
