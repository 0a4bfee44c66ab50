"""Rules for squeeze-and-excitation blocks, which scale each channel by a function of its mean.

See `graph.Rule` for their form.
"""

import torch.nn.functional as F
from torch import Tensor, fx, nn

from trtkit.rewrites.graph import Graph, Step
from trtkit.rewrites.nodes import arguments, aten, is_fixed, is_image_batch, operand, shape

POOLED = 1024  # pixels; a pool walks them one by one, so a matmul is faster on more
STRIP = 4096  # pixels in one matmul; more would be too few jobs, and shares too small for FP16
TENSOR_CORE_ROWS = 8


def means(graph: Graph, node: fx.Node) -> bool:
    """Take a map's mean with a pool or a matmul. A reduction wants the map in another layout."""
    if node.target not in (aten.mean.dim, aten.adaptive_avg_pool2d.default):
        return False
    x = operand(node)
    has_other_readers = len(x.users) > 1
    if not (is_image_batch(x) and has_other_readers and is_fixed(shape(x)[1:])):
        return False
    _, _, height, width = shape(x)
    if not _is_mean_of_each_map(node) or height * width == 1:
        return False
    step = Step(_mean_by_pool if height * width <= POOLED else _mean_by_matmul)
    keeps_its_axes = len(shape(node)) == 4
    return graph.put(node, step if keeps_its_axes else nn.Sequential(step, nn.Flatten()), x)


def tanh_silu(graph: Graph, node: fx.Node) -> bool:
    """Compute SiLU and sigmoid gates with tanh. In FP16, a gate under 0.0001 closes entirely."""
    if node.target is aten.silu.default:
        return graph.put(node, Step(_silu), operand(node))
    is_only_multiplied = {user.target for user in node.users} == {aten.mul.Tensor}
    if node.target is aten.sigmoid.default and is_only_multiplied:
        return graph.put(node, Step(_sigmoid), operand(node))
    return False


def _is_mean_of_each_map(node: fx.Node) -> bool:
    if node.target is aten.adaptive_avg_pool2d.default:
        return shape(node)[2:] == (1, 1)
    given = arguments(node)
    axes = {axis % 4 for axis in given["dim"] or ()}
    return axes == {2, 3} and given["dtype"] is None


def _mean_by_pool(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, x.shape[2:])


def _mean_by_matmul(x: Tensor) -> Tensor:
    channels, height, width = x.shape[1:]
    rows = max((n for n in range(1, STRIP // width + 1) if height % n == 0), default=1)
    pixels = rows * width  # in one strip
    strips = x.permute(0, 2, 3, 1).reshape(-1, pixels, channels)
    shares = x.new_full((1, TENSOR_CORE_ROWS, pixels), 1 / pixels)
    mean = (shares @ strips)[:, 0]  # [batch * strips, channels]
    if rows < height:
        mean = mean.unflatten(0, (-1, height // rows)).mean(1)
    return mean[:, :, None, None]


def _silu(x: Tensor) -> Tensor:
    half = x * 0.5
    return half * half.tanh() + half


def _sigmoid(x: Tensor) -> Tensor:
    return (x * 0.5).tanh() * 0.5 + 0.5
