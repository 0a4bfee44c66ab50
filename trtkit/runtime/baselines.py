"""PyTorch at its best, which is what TensorRT has to beat."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import torch._inductor.config

from trtkit.errors import BadInput
from trtkit.measure.tensors import DTYPES, main_precision
from trtkit.measure.timing import interleave
from trtkit.progress import quietly
from trtkit.runtime.cuda_graph import CudaGraph, Run
from trtkit.runtime.multi_stream import MultiStream


def cast(
    model: torch.nn.Module,
    dtype: torch.dtype | None,
    channels_last: bool = False,
    device: str | None = None,
) -> Any:
    """Return a copy of `model` in `dtype`, with its 2-D convolutions channels-last if asked.

    Complex tensors stay as they are. A weight that is too large for `dtype` raises BadInput.
    """
    main = DTYPES.get(main_precision(model.parameters()) or "fp32", torch.float64)
    original, model = model, copy_of(model)
    model._apply(lambda x: x.to(device, dtype if x.is_floating_point() else None))
    for weight in model.parameters():
        weight.requires_grad_(False)
    weights = dict([*original.named_parameters(), *original.named_buffers()])
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        _require_fit(name, weights[name], weight.dtype)
    with suppress(NotImplementedError):  # an exported module has only one mode
        model.eval()
    for module in model.modules():
        module.training = False
        if isinstance(module, torch.fx.GraphModule):
            _retarget(module, {main: dtype or main}, device)
    if channels_last:
        torch.nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
    return model


def copy_of(model: torch.nn.Module, share_weights: bool = False) -> Any:
    """Deep-copy a model, even one that holds computed weights, as pruning and weight norm leave."""
    held = [x for module in model.modules() for x in vars(module).values() if torch.is_tensor(x)]
    made: dict[int, Any] = {id(x): x.detach().clone() for x in held if not x.is_leaf}
    if share_weights:
        made |= {id(x): torch.nn.Parameter(x.detach(), False) for x in model.parameters()}
    with quietly(), torch.no_grad():
        return copy.deepcopy(model, made)


def overflows(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    """Say whether a cast to `dtype` would make a weight infinite. A mask may become -inf.

    A mask holds one negative constant, either many times or with nothing but zeros beside it.
    """
    if not weight.is_floating_point() or weight.is_meta:
        return False
    if torch.finfo(weight.dtype).max <= torch.finfo(dtype).max:
        return False
    lost = weight[weight.to(dtype).isinf() & weight.isfinite()]
    if not lost.numel():
        return False
    is_negative_constant = lost.min() == lost.max() and lost.max() < 0
    is_mask = is_negative_constant and (lost.numel() > 1 or weight.count_nonzero() == 1)
    return not is_mask


def _require_fit(name: str, weight: torch.Tensor, dtype: torch.dtype) -> None:
    if overflows(weight, dtype):
        peak = weight[weight.isfinite()].abs().max().item()
        raise BadInput(
            f"The weight {name!r} reaches {peak:.3g}, which would be infinite in {dtype}. "
            "Use FP32 or BF16, or rescale that layer."
        )


def _retarget(module: Any, types: dict[torch.dtype, torch.dtype], device: str | None) -> None:
    """Change the types and devices that tracing wrote into an exported module's steps."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device(device or value)
        return types.get(value, value) if isinstance(value, torch.dtype) else value

    for node in list(module.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
        elif isinstance(node.target, torch._ops.OpOverload):
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        elif node.op == "get_attr":  # a tensor that is no buffer, which `to` does not reach
            path, _, name = node.target.rpartition(".")
            owner = module.get_submodule(path)
            if torch.is_tensor(constant := vars(owner).get(name)):
                _require_fit(node.target, constant, moved(constant.dtype))
                setattr(owner, name, constant.to(device, moved(constant.dtype)))
    module.recompile()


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


def best_torch_compile(
    model: torch.nn.Module, *examples: torch.Tensor, lanes: int = 1
) -> Callable[..., Any]:
    """Compile for the examples' shapes with frozen weights, in a CUDA graph on a GPU.

    With `lanes`, that many parts of the batch run side by side, on a stream each.
    """
    compiled: Any = torch.compile(model, dynamic=False)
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


def _fastest_graph(fn: Callable[..., Any], examples: tuple[torch.Tensor, ...]) -> Any:
    """Capture with cuDNN's autotuning on and off, and keep the faster graph.

    Autotuning times each kernel alone. At batch 1 its choices can lose to cuDNN's own guesses.
    """
    graphs: list[Any] = [in_graph(fn, *examples)]
    if graphs[0] is fn:
        return fn
    torch.cuda.synchronize()
    setting = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not setting
    try:
        # A thread keeps the kernels that it has chosen, so the second choice needs a new one.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.cuda.set_device, examples[0].device)
            graphs.append(pool.submit(CudaGraph, fn, *examples).result())
    finally:
        torch.backends.cudnn.benchmark = setting
    graphs[0].cudnn_benchmark, graphs[1].cudnn_benchmark = setting, not setting
    times = [t.median_ms for t in interleave([(g, *examples) for g in graphs], seconds=0.1)]
    return graphs[times.index(min(times))]
