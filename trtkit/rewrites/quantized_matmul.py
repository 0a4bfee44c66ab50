"""Real 8-bit products for PyTorch, in which a quantised model otherwise only rounds."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from trtkit.export.quantization import is_quantizer
from trtkit.rewrites.graph import arguments


class EightBitLinear(nn.Module):
    """A dense layer on PyTorch's INT8 or FP8 kernel, with the scales that calibration found."""

    def __init__(self, weight: Tensor, peaks: list[Tensor], fp8: bool) -> None:
        super().__init__()
        self.dtype, self.largest = (torch.float8_e4m3fn, 448) if fp8 else (torch.int8, 127)
        self.input_scale, self.weight_scale = (
            nn.Buffer(peak.float().reshape(()).clamp(min=1e-12) / self.largest) for peak in peaks
        )
        self.weight = nn.Parameter(self.narrow(weight, self.weight_scale), requires_grad=False)

    def narrow(self, x: Tensor, scale: Tensor) -> Tensor:
        x = (x.float() / scale).clamp(-self.largest, self.largest)
        return (x if self.dtype.is_floating_point else x.round()).to(self.dtype)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = self.narrow(x.reshape(-1, x.shape[-1]), self.input_scale)
        if self.dtype.is_floating_point:
            scales = self.input_scale, self.weight_scale
            y = torch._scaled_mm(rows, self.weight.T, *scales, bias, None, x.dtype, True)
        else:  # this kernel takes no fewer than 17 rows
            padded = F.pad(rows, (0, 0, 0, 32)) if len(rows) <= 16 else rows
            sums = torch._int_mm(padded, self.weight.T)[: len(rows)]
            y = sums * (self.input_scale * self.weight_scale) + (0 if bias is None else bias)
        return y.to(x.dtype).reshape(*x.shape[:-1], -1)


def use_eight_bit_kernels(module: Any) -> fx.GraphModule:
    """Change a traced, quantised model's dense layers. Those that no kernel takes go unrounded."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        if all(map(is_quantizer, node.args[:2])):
            x, input_peak, _, exponent_bits, *_ = arguments(node.args[0]).values()
            weight, weight_peak, *_ = node.args[1].args
            weight, *peaks = (getattr(module, n.target) for n in (weight, input_peak, weight_peak))
            if not any(size % 16 for size in weight.shape):
                module.add_module(node.name, EightBitLinear(weight, peaks, bool(exponent_bits)))
                node.op, node.target, node.args = "call_module", node.name, (x, *node.args[2:])
    for node in filter(is_quantizer, list(module.graph.nodes)):
        node.replace_all_uses_with(node.args[0])
    module.graph.eliminate_dead_code()
    return fx.GraphModule(module, module.graph).eval()
