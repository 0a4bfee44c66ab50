"""Which TensorRT this is, and which of its run-time bugs apply. Saved folders carry a copy."""

import os
from types import ModuleType

import torch

HOPPER = (9, 0)  # the H100's compute capability


def is_rtx(trt: ModuleType) -> bool:
    """Say whether the module `trt` is TensorRT-RTX, rather than standard TensorRT."""
    return trt.__name__ == "tensorrt_rtx"


def workarounds_enabled() -> bool:
    """Say whether to work around TensorRT's bugs. NBHELPERS_WORKAROUNDS=0 turns that off."""
    return os.environ.get("NBHELPERS_WORKAROUNDS") != "0"


def kernels_may_overlap(trt: ModuleType, precision: str | None) -> bool:
    """Say whether an engine's kernels must be kept in order to give the right answer.

    On Hopper, TensorRT-RTX's FP32 kernels can overlap wrongly: ResNet-50's do at batch 1 to 4.
    Later GPUs launch kernels in the same way, so they count too until one has been tested.

    Args:
        trt: The TensorRT module.
        precision: The plan's, or None if it is unknown, as for bare bytes. That counts as FP32.

    Returns:
        Whether the workaround is needed on the current GPU.
    """
    if not is_rtx(trt) or not workarounds_enabled():
        return False
    if precision not in ("fp32", None):
        return False
    return torch.cuda.get_device_capability() >= HOPPER


def kernels_may_cross_shapes(trt: ModuleType) -> bool:
    """Say whether each input shape needs a kernel cache of its own to give the right answer.

    TensorRT-RTX 1.4 can take a kernel that it specialized for one shape and use it for another.
    After 1x32, 8x32 and 8x64 tokens, DistilBERT is wrong at 32x32 from its ninth text on.

    Args:
        trt: The TensorRT module.

    Returns:
        Whether the workaround is needed.
    """
    return is_rtx(trt) and workarounds_enabled()
