"""Two things that PyTorch does and their ONNX translations do not, written into the program."""

from functools import partial

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx.proxy import GraphAppendingTracer

from trtkit.export.calls import Model

aten = torch.ops.aten


def spell_out(program: ExportedProgram) -> None:
    """Rewrite masked attention, and FP16 arithmetic with a constant that FP16 cannot hold.

    Args:
        program: The program to change. Its answers stay the same.
    """
    for node in list(program.graph.nodes):
        if _is_attention_with_boolean_mask(node):
            _rewrite_node(node, partial(_masked_attention, node.meta["val"].dtype))
        elif _is_fp16_with_large_factor(node):
            _rewrite_node(node, partial(_in_fp32, node.target))
    program.graph_module.recompile()


def _is_attention_with_boolean_mask(node: fx.Node) -> bool:
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
    return isinstance(mask, fx.Node) and mask.meta["val"].dtype == torch.bool


def _is_fp16_with_large_factor(node: fx.Node) -> bool:
    if node.target not in (aten.mul.Tensor, aten.div.Tensor):
        return False
    if getattr(node.meta.get("val"), "dtype", None) != torch.float16:
        return False
    factor = node.args[1]
    return isinstance(factor, int | float) and abs(factor) > torch.finfo(torch.float16).max


def _masked_attention(
    dtype: torch.dtype,
    query: fx.Proxy,
    key: fx.Proxy,
    value: fx.Proxy,
    attn_mask: fx.Proxy,
    *args: object,
    **kwargs: object,
) -> fx.Proxy:
    """A query with every key masked gives zeros, not a mean of the values."""
    keep = aten._to_copy.default(attn_mask, dtype=dtype)
    bias = aten.mul.Tensor(aten.rsub.Scalar(keep, 1), torch.finfo(dtype).min / 2)
    result = aten.scaled_dot_product_attention.default(query, key, value, bias, *args, **kwargs)
    return aten.mul.Tensor(result, aten.amax.default(keep, [-1], True))


def _in_fp32(operator: OpOverload, x: fx.Proxy, factor: float) -> fx.Proxy:
    """A constant such as -1e9 is never rounded to FP16, where 0 times it would be NaN."""
    wide = operator(aten._to_copy.default(x, dtype=torch.float32), factor)
    return aten._to_copy.default(wide, dtype=torch.float16)


def _rewrite_node(node: fx.Node, fn: Model) -> None:
    """Make `node` compute `fn` of its arguments instead. `fn` may call only `aten` operators."""
    graph = node.graph
    as_proxy = partial(fx.Proxy, tracer=GraphAppendingTracer(graph))
    with graph.inserting_before(node):
        args, kwargs = fx.map_arg((node.args, node.kwargs), as_proxy)  # type: ignore[arg-type]
        result = fn(*args, **kwargs)
    assert isinstance(result, fx.Proxy)
    node.target = result.node.target
    node.args = result.node.args
    node.kwargs = result.node.kwargs
    graph.erase_node(result.node)
