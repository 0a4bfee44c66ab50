"""Rules for squeeze-and-excitation blocks, which scale each channel by a function of its mean."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nbhelpers.benchmarking.rules.graph import Graph, Step, arguments, aten, shape

POOLED = 1024  # pixels; a pool walks them one by one, so a product is faster on more
MOST = 2**14  # pixels; past this, one pixel's share is too small for FP16 to hold well


def means(graph: Graph, node: Any) -> bool:
    """Take a map's mean with a pool or a product. A reduction wants the map in another layout."""
    if node.target not in (aten.mean.dim, aten.adaptive_avg_pool2d.default):
        return False
    x, given = node.args[0], arguments(node)
    if len(shape(x)) != 4 or len(x.users) == 1 or not graph.fixed_sides:
        return False
    axes = {axis % 4 for axis in given.get("dim", (2, 3)) or ()}
    pixels = shape(x)[2] * shape(x)[3]
    if axes != {2, 3} or shape(node)[2:] not in ((), (1, 1)) or not 1 < pixels <= MOST:
        return False
    if given.get("dtype") is not None:
        return False
    step = Step(_pooled if pixels <= POOLED else _multiplied)
    return graph.put(node, step if shape(node)[2:] else nn.Sequential(step, nn.Flatten()), x)


def tanh_silu(graph: Graph, node: Any) -> bool:
    """Compute SiLU and sigmoid gates with tanh. In FP16, a gate under 0.0001 closes entirely."""
    if node.target is aten.silu.default:
        return graph.put(node, Step(_silu), *node.args)
    users = {user.target for user in node.users}
    gate = node.target is aten.sigmoid.default and users == {aten.mul.Tensor}
    return gate and graph.put(node, Step(_sigmoid), *node.args)


def _pooled(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, x.shape[2:])


def _multiplied(x: Tensor) -> Tensor:
    rows = x.permute(0, 2, 3, 1).flatten(1, 2)
    shares = x.new_full((1, 8, rows.shape[1]), 1 / rows.shape[1])  # tensor cores take 8 rows
    return (shares @ rows)[:, 0, :, None, None]


def _silu(x: Tensor) -> Tensor:
    half = x * 0.5
    return half * half.tanh() + half


def _sigmoid(x: Tensor) -> Tensor:
    return (x * 0.5).tanh() * 0.5 + 0.5
