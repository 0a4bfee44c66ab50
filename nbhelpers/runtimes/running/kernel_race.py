"""The way round a race between the kernels of an FP32 engine.

A saved folder's run.py gets a copy of this code, so it may use nothing else from this package.
"""

import os
from typing import Any

import torch


def keep_kernels_apart(trt: Any, context: Any, precision: str | None) -> None:
    """On Hopper, TensorRT-RTX's FP32 kernels can overlap wrongly: ResNet-50's do at batch 1 to 4.

    A profiler puts a CUDA event after each layer, which keeps them in order. It is never read.
    """
    affected = "rtx" in trt.__name__ and torch.cuda.get_device_capability() == (9, 0)
    if affected and precision == "fp32" and os.environ.get("NBHELPERS_WORKAROUNDS") != "0":
        context.profiler = trt.Profiler()
        context.enqueue_emits_profile = False
