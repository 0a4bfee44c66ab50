"""Rules for a transformer's attention and its activation. See `graph.Rule` for their form."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from trtkit.rewrites.graph import Graph, Step
from trtkit.rewrites.nodes import arguments, aten, is_fixed, operand, shape

ATTENTION = aten.scaled_dot_product_attention.default
ATTENTION_TENSORS = ("query", "key", "value", "attn_mask")
MASKED_SCORE = torch.finfo(torch.float16).min / 2  # with room to add a score and stay finite


def attention(graph: Graph, node: fx.Node) -> bool:
    """Clear masks that hide nothing, and reshapes between the scores and their softmax."""
    if node.target is ATTENTION:
        return _drop_mask(graph, node)
    if node.target is aten.softmax.int:
        return _join_biases(graph, node)
    return False


def added_masks(graph: Graph, node: fx.Node) -> bool:
    """Add a Boolean mask to the scores. A query with every key masked no longer gives zeros."""
    if node.target is not ATTENTION:
        return False
    given = arguments(node)
    mask = given["attn_mask"]
    if mask is None or mask.meta["dtype"] != torch.bool:
        return False
    # DistilBERT's engine was wrong with a mask added to the one query that "unread" leaves.
    if shape(node)[-2] == 1:
        return False
    options = _options(node)
    if any(isinstance(value, fx.Node) for value in options.values()):
        return False
    tensors = [given[name] for name in ATTENTION_TENSORS]
    return graph.put(node, Step(partial(_attend, **options)), *tensors)


def tanh_gelu(graph: Graph, node: fx.Node) -> bool:
    """Compute GELU with tanh, which GPUs have in hardware. It is out by up to 0.0005."""
    if node.target is not aten.gelu.default or node.kwargs.get("approximate") == "tanh":
        return False
    node.kwargs = {"approximate": "tanh"}
    return True


def _drop_mask(graph: Graph, node: fx.Node) -> bool:
    mask = graph.constant(arguments(node)["attn_mask"])
    if mask is None:
        return False
    hidden = ~mask if mask.dtype == torch.bool else mask != 0
    if hidden.any():
        return False
    options = _options(node)
    node.args = node.args[:3]
    node.kwargs = options
    return True


def _join_biases(graph: Graph, softmax: fx.Node) -> bool:
    """Walk back through reshapes and added constants, and add their sum in one step."""
    scores = operand(softmax)
    biases = []
    while _only_feeds(scores, softmax):
        bias = _added_constant(graph, scores)
        if bias is not None:
            biases.append(bias.expand(shape(scores)).reshape(shape(softmax)))
        elif scores.target is not aten.reshape.default:
            break
        scores = operand(scores)
    if len(biases) < 2 or shape(scores) != shape(softmax):
        return False
    given = arguments(softmax)
    biased_softmax = partial(_biased_softmax, axis=given["dim"], dtype=given["dtype"])
    return graph.put(softmax, Step(biased_softmax, bias=torch.stack(biases).sum(0)), scores)


def _only_feeds(scores: fx.Node, softmax: fx.Node) -> bool:
    """Say whether these scores have one reader, and the softmax's heads, queries and keys."""
    if len(scores.users) != 1 or not is_fixed(shape(scores)):
        return False
    return shape(scores)[-3:] == shape(softmax)[-3:]


def _added_constant(graph: Graph, node: fx.Node) -> Tensor | None:
    """Return the constant that a node adds, if that leaves its input's shape as it is."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    constant = graph.constant(node.args[1])
    if constant is None or shape(node.args[0]) != shape(node):
        return None
    return constant.to(node.meta["dtype"])


def _options(node: fx.Node) -> dict[str, Any]:
    """Return attention's arguments after the query, key, value and mask."""
    given = arguments(node)
    return {name: given[name] for name in given if name not in ATTENTION_TENSORS}


def _biased_softmax(scores: Tensor, bias: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    return (scores + bias).softmax(axis, dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, keep: Tensor, **options: Any) -> Tensor:
    bias = (1 - keep.to(query.dtype)) * MASKED_SCORE
    return F.scaled_dot_product_attention(query, key, value, bias, **options)
