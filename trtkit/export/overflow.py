"""Running an FP16 model as a GPU does, and finding the first step at which it overflows."""

import math
from collections.abc import Sequence

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trtkit.export.calls import Model
from trtkit.measure.tensors import tensors_in

Keywords = dict[str, object]
aten = torch.ops.aten
# On a CPU with no FP16 instructions, these take some twenty times as long as in FP32.
SLOW_ON_CPU = (aten.convolution, aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


class ModelMode(TorchDispatchMode):
    """Runs a model with each of its operators passed through `__torch_dispatch__`."""

    # Without these two, one run of a model with torch.cond breaks torch.cond for the process.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def __call__(self, *call: torch.Tensor) -> object:
        with self:
            return self.model(*call)


class HalfRun(ModelMode):
    """Runs a model with each FP16 convolution and matmul summed in FP32 and then rounded.

    So is any operator that PyTorch lacks in FP16 on the CPU.
    """

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Keywords | None = None,
    ) -> object:
        kwargs = kwargs or {}
        is_slow = isinstance(op, OpOverload) and op.overloadpacket in SLOW_ON_CPU
        if is_slow and all(x.is_cpu and x.dtype == torch.float16 for x in tensors_in(args)):
            return _in_fp32(op, args, kwargs)
        try:
            return op(*args, **kwargs)
        except NotImplementedError:
            if not isinstance(op, OpOverload) or op._schema.is_mutable:
                raise
            return _in_fp32(op, args, kwargs)


class OverflowWatch(HalfRun):
    """A run that names in `operator` the last step that turned finite FP16 values into inf or NaN.

    A mask that overflows to minus infinity counts too: it is a fault only if the answer is wrong.
    """

    operator = ""

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Keywords | None = None,
    ) -> object:
        if not isinstance(op, OpOverload) or op.is_view:
            return op(*args, **(kwargs or {}))
        # A step that works in place leaves nothing of its input to look at afterwards.
        was_finite = op._schema.is_mutable and _all_finite(args)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        halves = [x for x in tensors_in(result) if x.dtype == torch.float16]
        is_unwritten = "empty" in op.name()
        if is_unwritten or _all_finite(halves):
            return result
        if was_finite or _all_finite(args):
            self.operator = op.overloadpacket.__name__
        return result


def _all_finite(values: Sequence[object]) -> bool:
    for value in tree_leaves(values):
        if isinstance(value, float) and not math.isfinite(value):
            return False
        # FP8 tensors have no isfinite.
        is_wide_tensor = isinstance(value, torch.Tensor) and value.itemsize > 1
        if is_wide_tensor and not value.isfinite().all():
            return False
    return True


def _in_fp32(op: OpOverload, args: Sequence[object], kwargs: Keywords) -> object:
    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.float() if x.dtype == torch.float16 else x

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.half() if x.dtype == torch.float32 else x

    result = op(*tree_map_only(torch.Tensor, widened, args), **kwargs)
    return tree_map_only(torch.Tensor, rounded, result)
