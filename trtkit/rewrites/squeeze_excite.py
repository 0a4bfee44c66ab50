"""Rules for squeeze-and-excitation blocks, which scale each channel by a function of its mean."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from trtkit.rewrites.graph import Graph, Step, arguments, aten, is_fixed, is_image_batch, shape

POOLED = 1024  # pixels; a pool walks them one by one, so a product is faster on more
STRIP = 4096  # pixels in one product; more would be too few jobs, and shares too small for FP16


def means(graph: Graph, node: Any) -> bool:
    """Take a map's mean with a pool or a product. A reduction wants the map in another layout."""
    if node.target not in (aten.mean.dim, aten.adaptive_avg_pool2d.default):
        return False
    x, given = node.args[0], arguments(node)
    if not is_image_batch(x) or len(x.users) == 1 or not is_fixed(shape(x)[1:]):
        return False
    axes = {axis % 4 for axis in given.get("dim", (2, 3)) or ()}
    pixels = shape(x)[2] * shape(x)[3]
    if axes != {2, 3} or shape(node)[2:] not in ((), (1, 1)) or pixels == 1:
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
    channels, height, width = x.shape[1:]
    rows = max((n for n in range(1, STRIP // width + 1) if height % n == 0), default=1)
    strips = x.permute(0, 2, 3, 1).reshape(-1, rows * width, channels)
    shares = x.new_full((1, 8, rows * width), 1 / (rows * width))  # tensor cores take 8 rows
    found = (shares @ strips)[:, 0]
    if rows < height:
        found = found.unflatten(0, (-1, height // rows)).mean(1)
    return found[:, :, None, None]


def _silu(x: Tensor) -> Tensor:
    half = x * 0.5
    return half * half.tanh() + half


def _sigmoid(x: Tensor) -> Tensor:
    return (x * 0.5).tanh() * 0.5 + 0.5
