"""Counting a model's work: parameters, multiply-accumulates (MACs) and bytes."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from trtkit.measure.tensors import tensors_in


@dataclass(frozen=True, repr=False)
class Complexity:
    """The work of one call.

    Attributes:
        params: The model's parameters.
        macs: Its multiply-accumulates.
        modules: A row for each module without children: its output shape, its MACs, and how many
            values it must read and write.
    """

    params: int
    macs: int
    modules: pd.DataFrame

    @property
    def flops(self) -> int:
        """A MAC is a multiplication and an addition, so it is two FLOPs."""
        return 2 * self.macs

    def __repr__(self) -> str:
        return f"{self.params:,} parameters, {self.macs:,} MACs ({self.flops:,} FLOPs)"


def count(model: nn.Module, *inputs: object) -> Complexity:
    """Count the MACs of convolutions, matmuls and attention in one call.

    Args:
        model: The model, which is not changed.
        *inputs: Its arguments.

    Returns:
        The `params`, `macs` and `flops`, and a table `modules` with a row for each layer.

    Example:
        ```python
        work = count(model, x)
        work.modules.nlargest(3, "macs")
        ```
    """
    params = sum(parameter.numel() for parameter in model.parameters())
    model = copy.deepcopy(model).eval().requires_grad_(False)
    counter = FlopCounterMode(display=False)
    log = _LayerLog(counter)
    for name, module in model.named_modules():
        if not any(module.children()):
            module.register_forward_pre_hook(log.enter)
            module.register_forward_hook(partial(log.leave, name))
    with torch.no_grad(), _plain_kernels(model), counter:
        model(*inputs)
    return Complexity(params, counter.get_total_flops() // 2, pd.DataFrame(log.rows))


class _LayerLog:
    """Hooks that make a row for each call of a layer."""

    def __init__(self, counter: FlopCounterMode) -> None:
        self.rows: list[dict[str, object]] = []
        self._counter = counter
        self._flops_at_entry: list[int] = []

    def enter(self, module: nn.Module, given: object) -> None:
        self._flops_at_entry.append(self._counter.get_total_flops())

    def leave(self, name: str, module: nn.Module, given: object, returned: object) -> None:
        outputs = tensors_in(returned)
        weights = list(module.parameters())
        flops = self._counter.get_total_flops() - self._flops_at_entry.pop()
        row = {
            "module": name,
            "type": type(module).__name__,
            "output": tuple(outputs[0].shape) if outputs else (),
            "params": sum(weight.numel() for weight in weights),
            "macs": flops // 2,
            "values": sum(x.numel() for x in tensors_in([given, outputs, weights])),
        }
        self.rows.append(row)


@contextmanager
def _plain_kernels(model: nn.Module) -> Iterator[None]:
    """Turn off fused attention and recurrent kernels, since the counter cannot see inside them."""
    backends = torch.backends
    with ExitStack() as undo:
        undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            for library in (backends.mkldnn, backends.cudnn):
                undo.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False  # type: ignore[attr-defined]
        # Dynamo, which torch.cond calls, would give up under the counter, and remember that.
        with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH):
            yield
