"""GPU memory as the driver counts it, which includes what TensorRT and ONNX Runtime hold."""

import gc
import os
from contextlib import suppress

import pynvml
import torch


def release_unused() -> None:
    """Hand back the memory of dropped objects, and the blocks that PyTorch keeps for reuse."""
    gc.collect()
    torch.cuda.empty_cache()


def gpu_memory_mb() -> float:
    """Return this process's GPU memory, or the whole card's where the driver will not say whose."""
    torch.cuda.synchronize()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return float(process.usedGpuMemory) / 1e6
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6
