"""Counting a model's work: parameters, multiply-accumulates (MACs) and bytes."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from trtkit.measure.tensors import tensors_in


@dataclass(frozen=True, repr=False)
class Complexity:
    """Work for one call. A MAC is a multiplication and an addition, so it is two FLOPs.

    `modules` has a row for each module without children: its output shape, its MACs, and how many
    values it must read and write.
    """

    params: int
    macs: int
    modules: pd.DataFrame

    @property
    def flops(self) -> int:
        return 2 * self.macs

    def __repr__(self) -> str:
        return f"{self.params:,} parameters, {self.macs:,} MACs ({self.flops:,} FLOPs)"


def count(model: torch.nn.Module, *inputs: Any) -> Complexity:
    """Count the MACs of convolutions, matrix products and attention in `model(*inputs)`.

    The result has `params`, `macs`, `flops`, and a table `modules` with a row for each layer.
    """
    params = sum(parameter.numel() for parameter in model.parameters())
    model = copy.deepcopy(model).eval().requires_grad_(False)
    counter = FlopCounterMode(display=False)
    rows: list[dict[str, Any]] = []
    flops_at_entry: list[int] = []

    def leave(name: str, module: torch.nn.Module, given: Any, returned: Any) -> None:
        outputs, weights = tensors_in(returned), list(module.parameters())
        rows.append(
            {
                "module": name,
                "type": type(module).__name__,
                "output": tuple(outputs[0].shape) if outputs else (),
                "params": sum(weight.numel() for weight in weights),
                "macs": (counter.get_total_flops() - flops_at_entry.pop()) // 2,
                "values": sum(t.numel() for t in tensors_in(given) + outputs + weights),
            }
        )

    for name, module in model.named_modules():
        if not any(module.children()):
            module.register_forward_pre_hook(
                lambda *_: flops_at_entry.append(counter.get_total_flops())
            )
            module.register_forward_hook(partial(leave, name))

    # The counter cannot see inside fused attention or recurrent kernels, so ask for plain ones.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    fused = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    if any(isinstance(module, torch.nn.RNNBase) for module in model.modules()):
        torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False  # type: ignore[assignment]
    try:
        # Dynamo, which torch.cond calls, would give up under the counter, and remember that.
        as_written = torch.compiler.set_stance("force_eager")
        with torch.no_grad(), as_written, sdpa_kernel(SDPBackend.MATH), counter:
            model(*inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = fused
    return Complexity(params, counter.get_total_flops() // 2, pd.DataFrame(rows))
