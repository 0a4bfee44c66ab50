"""PyTorch at its best, which is what TensorRT has to beat."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch._inductor.config

from trtkit.measure.timing import interleave
from trtkit.progress import quietly
from trtkit.runtime.cuda_graph import CudaGraph, Run
from trtkit.runtime.multi_stream import MultiStream


def in_graph(fn: Run, *examples: torch.Tensor) -> Run:
    """Capture a function in a CUDA graph, if it can be.

    Args:
        fn: A function of GPU tensors.
        *examples: Inputs of the shapes that it will be called with.

    Returns:
        A `CudaGraph`; or `fn` itself if it waits for the GPU, as a data-dependent branch must.
    """
    if _waits_for_the_gpu(fn, examples):
        return fn
    return CudaGraph(fn, *examples)


def _waits_for_the_gpu(fn: Run, examples: tuple[torch.Tensor, ...]) -> bool:
    with torch.no_grad(), quietly():
        fn(*(x.clone() for x in examples))  # compiling may wait, and happens only once
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            fn(*(x.clone() for x in examples))
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return False


def best_torch_compile(model: torch.nn.Module, *examples: torch.Tensor, lanes: int = 1) -> Run:
    """Compile a model as well as `torch.compile` can: fixed shapes, frozen weights, a CUDA graph.

    Args:
        model: The model, already in the precision and on the device to be timed.
        *examples: Inputs of the shapes that it will be called with.
        lanes: How many CUDA streams run equal parts of the batch side by side.

    Returns:
        A callable for those shapes. It has a CUDA graph if it is on a GPU and can be captured.

    Example:
        compiled = best_torch_compile(cast(model, torch.float16, device="cuda"), images)
    """
    compiled: Run = torch.compile(model, dynamic=False)
    if lanes > 1:
        compiled = MultiStream(compiled, [compiled] * lanes)
    # Past its recompile limit torch.compile goes back to eager in silence; a sweep would reach it.
    with (
        quietly(),
        torch.no_grad(),
        torch._inductor.config.patch(freezing=True),
        torch._dynamo.config.patch(recompile_limit=256),
    ):
        if examples[0].is_cuda:
            return _fastest_graph(compiled, examples)
        compiled(*(x.clone() for x in examples))
    return compiled


def _fastest_graph(fn: Run, examples: tuple[torch.Tensor, ...]) -> Run:
    """Capture with cuDNN's autotuning on and off, and keep the faster graph.

    Autotuning times each kernel alone. At batch 1 its choices can lose to cuDNN's own guesses.
    """
    if _waits_for_the_gpu(fn, examples):
        return fn
    first = CudaGraph(fn, *examples)
    torch.cuda.synchronize()

    setting = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not setting
    try:
        # A thread keeps the kernels that it has chosen, so the second choice needs a new one.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.cuda.set_device, examples[0].device)
            second = pool.submit(CudaGraph, fn, *examples).result()
    finally:
        torch.backends.cudnn.benchmark = setting

    first_timing, second_timing = interleave([(first, *examples), (second, *examples)], seconds=0.1)
    return first if first_timing.median_ms <= second_timing.median_ms else second
