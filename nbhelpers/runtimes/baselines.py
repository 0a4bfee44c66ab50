"""PyTorch at its best, which is what TensorRT has to beat."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config

from nbhelpers.progress import quietly
from nbhelpers.runtimes.cuda_graph import CudaGraph


def cast(model: torch.nn.Module, dtype: torch.dtype, channels_last: bool = False) -> Any:
    """Return a copy of `model` in `dtype`, with its 2-D convolutions channels-last if asked."""
    model = copy.deepcopy(model).to(dtype).eval().requires_grad_(False)
    if channels_last:
        torch.nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
    return model


def best_torch_compile(model: torch.nn.Module, *examples: torch.Tensor) -> Callable[..., Any]:
    """Compile for the examples' shapes with frozen weights, in a CUDA graph on a GPU."""
    compiled = torch.compile(model, dynamic=False)
    # Past its recompile limit torch.compile goes back to eager in silence; a sweep would reach it.
    with (
        quietly(),
        torch.no_grad(),
        torch._inductor.config.patch(freezing=True),
        torch._dynamo.config.patch(recompile_limit=256),
    ):
        if examples[0].is_cuda:
            return CudaGraph(compiled, *examples)
        compiled(*examples)
    return compiled
