"""Copying a PyTorch model, and casting the copy to another type, layout or device."""

import copy
from contextlib import suppress
from typing import Any, TypeVar

import torch

from trtkit.errors import BadInput
from trtkit.measure.tensors import DTYPES, main_precision
from trtkit.progress import quietly

Model = TypeVar("Model", bound=torch.nn.Module)


def cast(
    model: Model,
    dtype: torch.dtype | None,
    channels_last: bool = False,
    device: str | None = None,
) -> Model:
    """Copy a model for inference in another precision. The original is left as it is.

    Args:
        model: Any module, including an exported one.
        dtype: The type for its floating-point tensors, or None to keep theirs. Complex tensors
            stay as they are.
        channels_last: Whether to put its 2-D convolutions in the channels-last layout.
        device: Where to move it, or None to leave it.

    Returns:
        The copy, in eval mode and needing no gradients.

    Raises:
        BadInput: A weight is too large for `dtype`.

    Example:
        half = cast(model, torch.float16, channels_last=True, device="cuda")
    """

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    result = copy_of(model)
    result._apply(convert)
    for weight in result.parameters():
        weight.requires_grad_(False)
    original_weights = _named_weights(model)
    for name, new_weight in _named_weights(result).items():
        _require_fit(name, original_weights[name], new_weight.dtype)

    with suppress(NotImplementedError):  # an exported module has only one mode
        result.eval()
    old_dtype = DTYPES.get(main_precision(model.parameters()) or "fp32", torch.float64)
    for module in result.modules():
        module.training = False
        if isinstance(module, torch.fx.GraphModule):
            _retarget(module, old_dtype=old_dtype, new_dtype=dtype or old_dtype, device=device)
    if channels_last:
        torch.nn.utils.convert_conv2d_weight_memory_format(result, torch.channels_last)
    return result


def copy_of(model: Model, share_weights: bool = False) -> Model:
    """Deep-copy a model, even one that holds computed weights, as pruning and weight norm leave.

    Args:
        model: Any module.
        share_weights: Whether the copy's parameters use the original's memory.

    Returns:
        The copy.
    """
    ready_copies: dict[int, torch.Tensor] = {}  # deepcopy takes these in place of its own
    for module in model.modules():
        for value in vars(module).values():
            if torch.is_tensor(value) and not value.is_leaf:
                ready_copies[id(value)] = value.detach().clone()
    if share_weights:
        for weight in model.parameters():
            ready_copies[id(weight)] = torch.nn.Parameter(weight.detach(), requires_grad=False)
    with quietly(), torch.no_grad():
        return copy.deepcopy(model, ready_copies)


def overflows(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    """Say whether a cast would make a weight infinite. A mask may become -inf.

    A mask holds one negative constant, either many times or with nothing but zeros beside it.

    Args:
        weight: Any tensor.
        dtype: The type that it would be cast to.

    Returns:
        Whether the cast would lose values.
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


def _named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _require_fit(name: str, weight: torch.Tensor, dtype: torch.dtype) -> None:
    if overflows(weight, dtype):
        peak = weight[weight.isfinite()].abs().max().item()
        raise BadInput(
            f"The weight {name!r} reaches {peak:.3g}, which would be infinite in {dtype}. "
            "Use FP32 or BF16, or rescale that layer."
        )


def _retarget(
    module: torch.fx.GraphModule, old_dtype: torch.dtype, new_dtype: torch.dtype, device: str | None
) -> None:
    """Change the types and devices that tracing wrote into an exported module's nodes."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device(device or value)
        if isinstance(value, torch.dtype) and value == old_dtype:
            return new_dtype
        return value

    for node in list(module.graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
        elif isinstance(node.target, torch._ops.OpOverload):
            node.args = torch.fx.node.map_aggregate(node.args, convert)
            node.kwargs = torch.fx.node.map_aggregate(node.kwargs, convert)
        elif node.op == "get_attr":  # perhaps a tensor that is no buffer, which `to` does not reach
            path, _, name = node.target.rpartition(".")
            owner = module.get_submodule(path)
            constant = vars(owner).get(name)
            if torch.is_tensor(constant):
                dtype = convert(constant.dtype)
                _require_fit(node.target, constant, dtype)
                setattr(owner, name, constant.to(device, dtype))
    module.recompile()
