"""Running a model with noise on every result, to see how far rounding alone moves its answer."""

from collections.abc import Sequence

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from trtkit.export.calls import Model
from trtkit.export.overflow import Keywords, ModelMode

# The relative noise that stands for rounding: well above what each type really has.
NOISE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
MAX_EXACT_INTEGER = 256  # no type rounds a mask or a count below this


class NoisyRun(ModelMode):
    """Runs a model with relative noise on each operator's result, and breaks ties as ONNX does.

    Args:
        model: The model.
        noise: The largest relative change. A negative number gives the opposite changes.
        seed: The seed of the noise, which has its own generator.
    """

    def __init__(self, model: Model, noise: float, seed: int) -> None:
        super().__init__(model)
        self.noise = noise
        self.seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __call__(self, *call: torch.Tensor) -> object:
        with self:
            return self.model(*(x.clone() for x in call))  # cloning puts noise on the inputs

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if op is torch.ops.aten.topk.default:
            return _stable_topk(*args)  # type: ignore[arg-type]
        result = op(*args, **(kwargs or {}))
        if not isinstance(op, OpOverload) or op.is_view or op._schema.is_mutable:
            return result
        return tree_map_only(torch.Tensor, self._disturb, result)

    def _disturb(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        if x.device not in self._generators:
            self._generators[x.device] = torch.Generator(x.device).manual_seed(self.seed)
        is_exact = (x == x.round()) & (x.abs() < MAX_EXACT_INTEGER)
        share = x.new_empty(x.shape).uniform_(-1, 1, generator=self._generators[x.device])
        return x.clone().mul_(1 + self.noise * share.masked_fill(is_exact, 0))


def _stable_topk(
    x: torch.Tensor, k: int, axis: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[torch.Tensor, ...]:
    ranked = x.sort(dim=axis, descending=largest, stable=True)
    return tuple(part.narrow(axis, 0, k).contiguous() for part in ranked)
