"""Real INT8 and FP8 matmuls for PyTorch, in which a quantized model otherwise only rounds."""

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from trtkit.export.quantization import is_quantizer
from trtkit.rewrites.nodes import arguments, aten, operand

ALIGNMENT = 16  # the kernels take only weights whose sides this divides
MIN_INT8_ROWS = 17  # the INT8 kernel takes no fewer
EXTRA_ROWS = 32


class EightBitLinear(nn.Module):
    """A dense layer on PyTorch's INT8 or FP8 kernel, with the scales that calibration found.

    Args:
        weight: Shape (outputs, inputs), not yet rounded.
        input_peak: The largest input that calibration saw.
        weight_peak: The largest weight.
        fp8: Whether to use FP8, and not INT8.
    """

    def __init__(self, weight: Tensor, input_peak: Tensor, weight_peak: Tensor, fp8: bool) -> None:
        super().__init__()
        self.dtype = torch.float8_e4m3fn if fp8 else torch.int8
        self.largest = 448 if fp8 else 127
        self.input_scale = nn.Buffer(self._scale_for(input_peak))
        self.weight_scale = nn.Buffer(self._scale_for(weight_peak))
        self.weight = nn.Parameter(self._quantize(weight, self.weight_scale), requires_grad=False)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = self._quantize(x.reshape(-1, x.shape[-1]), self.input_scale)
        if self.dtype.is_floating_point:
            y = torch._scaled_mm(
                rows,
                self.weight.T,
                scale_a=self.input_scale,
                scale_b=self.weight_scale,
                bias=bias,
                out_dtype=x.dtype,
                use_fast_accum=True,
            )
        else:
            padded = F.pad(rows, (0, 0, 0, EXTRA_ROWS)) if len(rows) < MIN_INT8_ROWS else rows
            sums = torch._int_mm(padded, self.weight.T)[: len(rows)]
            y = sums * (self.input_scale * self.weight_scale)
            if bias is not None:
                y = y + bias
        return y.to(x.dtype).reshape(*x.shape[:-1], -1)

    def _scale_for(self, peak: Tensor) -> Tensor:
        return peak.float().reshape(()).clamp(min=1e-12) / self.largest

    def _quantize(self, x: Tensor, scale: Tensor) -> Tensor:
        x = (x.float() / scale).clamp(-self.largest, self.largest)
        if not self.dtype.is_floating_point:
            x = x.round()
        return x.to(self.dtype)


def use_eight_bit_kernels(module: fx.GraphModule) -> fx.GraphModule:
    """Put a quantized model's dense layers on real kernels. Any other layer is left unrounded.

    Args:
        module: A quantized model's graph, from `apply_rules`. Its nodes are changed.

    Returns:
        A module with no quantizers left.
    """
    for node in module.graph.find_nodes(op="call_function", target=aten.linear.default):
        if is_quantizer(node.args[0]) and is_quantizer(node.args[1]):
            _replace_linear(module, node)
    for node in list(module.graph.nodes):
        if is_quantizer(node):
            node.replace_all_uses_with(operand(node))
    module.graph.eliminate_dead_code()
    return fx.GraphModule(module, module.graph).eval()


def _replace_linear(module: fx.GraphModule, node: fx.Node) -> None:
    def constant(source: fx.Node) -> Tensor:
        return getattr(module, str(source.target))

    # A quantizer takes a tensor, its peak, its number of bits, and how many are the exponent's.
    x, input_peak, _, exponent_bits, *_ = arguments(operand(node, 0)).values()
    weight_quantizer = operand(node, 1)
    weight = constant(operand(weight_quantizer, 0))
    if any(size % ALIGNMENT for size in weight.shape):
        return
    layer = EightBitLinear(
        weight,
        input_peak=constant(input_peak),
        weight_peak=constant(operand(weight_quantizer, 1)),
        fp8=bool(exponent_bits),
    )
    module.add_module(node.name, layer)
    node.op = "call_module"
    node.target = node.name
    node.args = (x, *node.args[2:])
