"""GPU memory as the driver counts it, which includes what TensorRT and ONNX Runtime hold."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pynvml
import torch

PYTHONS_OWN_FROZEN = 1000  # Python 3.12 starts with a few hundred frozen objects


def release_unused() -> None:
    """Hand back the memory of dropped objects, and the blocks that PyTorch keeps for reuse.

    This walks every Python object. To call it many times, use `frozen_heap`.
    """
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Make garbage collections quick inside this block, by skipping all that exists at its start.

    Most objects belong to the imported libraries, and are never garbage. The freeze ends with the
    block, since a frozen model that is dropped later would keep its memory for good. If the
    program has frozen objects of its own, nothing is changed.

    Example:
        ```python
        with frozen_heap():
            for variant in variants:
                release_unused()
                build(variant)
        ```
    """
    if gc.get_freeze_count() > PYTHONS_OWN_FROZEN:
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def gpu_memory_mb() -> float:
    """Measure the GPU memory in use, once the GPU is idle.

    Returns:
        This process's megabytes, or the whole GPU's where the driver will not say whose they are.
    """
    torch.cuda.synchronize()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return float(process.usedGpuMemory) / 1e6
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6
