"""Rules for a transformer's attention and its activation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtkit.rewrites.graph import Graph, Step, arguments, aten, is_fixed, shape

_ATTENTION = aten.scaled_dot_product_attention.default


def attention(graph: Graph, node: Any) -> bool:
    """Clear masks that hide nothing, and reshapes between the scores and their softmax."""
    if node.target is _ATTENTION:
        return _drop_mask(graph, node)
    return node.target is aten.softmax.int and _join_biases(graph, node)


def _drop_mask(graph: Graph, node: Any) -> bool:
    mask = graph.constant(arguments(node)["attn_mask"])
    if mask is None or (~mask if mask.dtype == torch.bool else mask).any():
        return False
    node.args, node.kwargs = node.args[:3], _options(node)
    return True


def _join_biases(graph: Graph, softmax: Any) -> bool:
    """Walk back through reshapes and added constants, and add their sum in one step."""
    scores, axis, dtype = arguments(softmax).values()
    terms = []
    while len(scores.users) == 1 and is_fixed(shape(scores)):
        if shape(scores)[-3:] != shape(softmax)[-3:]:
            break
        if scores.target is aten.add.Tensor and not scores.kwargs:
            term = graph.constant(scores.args[1])
            if term is None or shape(scores.args[0]) != shape(scores):
                break
            term = term.to(scores.meta["dtype"])
            terms.append(term.expand(shape(scores)).reshape(shape(softmax)))
        elif scores.target is not aten.reshape.default:
            break
        scores = scores.args[0]
    if len(terms) < 2 or shape(scores) != shape(softmax):
        return False
    step = Step(partial(_biased, axis, dtype), bias=torch.stack(terms).sum(0))
    return graph.put(softmax, step, scores)


def added_masks(graph: Graph, node: Any) -> bool:
    """Add a mask to the scores. A query with every key masked no longer gives zeros."""
    if node.target is not _ATTENTION or (given := arguments(node))["attn_mask"] is None:
        return False
    # DistilBERT's engine was wrong with a mask added to the one query that `unread` leaves.
    if given["attn_mask"].meta["dtype"] != torch.bool or shape(node)[-2] == 1:
        return False
    if any(isinstance(value, torch.fx.Node) for value in _options(node).values()):
        return False
    return graph.put(node, Step(partial(_attend, **_options(node))), *list(given.values())[:4])


def tanh_gelu(graph: Graph, node: Any) -> bool:
    """Compute GELU with tanh, which GPUs have in hardware. It is out by up to 0.0005."""
    if node.target is not aten.gelu.default or node.kwargs.get("approximate") == "tanh":
        return False
    node.kwargs = {"approximate": "tanh"}
    return True


def _options(node: Any) -> dict[str, Any]:
    """Return attention's arguments after the query, key, value and mask."""
    return dict(list(arguments(node).items())[4:])


def _biased(axis: int, dtype: torch.dtype | None, scores: Tensor, bias: Tensor) -> Tensor:
    return (scores + bias).softmax(axis, dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, keep: Tensor, **options: Any) -> Tensor:
    bias = (1 - keep.to(q.dtype)) * (torch.finfo(torch.float16).min / 2)
    return F.scaled_dot_product_attention(q, k, v, bias, **options)
