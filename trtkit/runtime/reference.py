"""Running a PyTorch model as the FP32 reference, on the GPU where there is one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trtkit import machine
from trtkit.errors import BadInput
from trtkit.measure.tensors import tensors_in
from trtkit.runtime.casting import cast


class Fp32Reference(torch.nn.Module):
    """A copy of a model that computes in full FP32: on the GPU if there is one, else on the CPU.

    By default a GPU runs FP32 convolutions in TF32, which rounds as FP16 does. During each call
    TF32 is off, for matmuls and cuDNN, and afterwards PyTorch's settings are put back. They belong
    to the whole process, so do not time other models in other threads meanwhile.

    Call it with the model's own arguments, on any device and in any floating-point type. Its
    outputs go to the device of the first input tensor.

    Args:
        model: The model, which is not changed.
        device: "cpu" or "cuda", to choose for yourself.

    Raises:
        BadInput: If `model` is not a module.

    Example:
        ```python
        reference = Fp32Reference(model)
        compare(runner(x), reference(x)).require()
        trial = Trial(results, reference, x)
        ```
    """

    _like: Tensor

    def __init__(self, model: torch.nn.Module, device: str | None = None) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"An FP32 reference needs an nn.Module, not {type(model).__name__}.")
        if device is None:
            device = "cuda" if machine.gpu() else "cpu"
        self.model = cast(model, torch.float32, device=device)
        self.training = False
        # Inputs take this buffer's type and device, so `.to()` works as on any other module.
        like = torch.empty(0, dtype=torch.float32, device=device)
        self.register_buffer("_like", like, persistent=False)

    def forward(self, *args: object, **kwargs: object) -> Any:
        """Call the model with no gradients, and return what it returns."""
        given = tensors_in([args, kwargs])
        args = tree_map_only(Tensor, self._as_input, args)
        kwargs = tree_map_only(Tensor, self._as_input, kwargs)
        no_autocast = torch.autocast(self._like.device.type, enabled=False)
        with torch.no_grad(), no_autocast, without_tf32():
            output = self.model(*args, **kwargs)
        if not given or given[0].device == self._like.device:
            return output
        return tree_map_only(Tensor, lambda x: x.to(given[0].device), output)

    def _as_input(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x.to(self._like)
        return x.to(self._like.device)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute FP32 in full inside this block, and then put PyTorch's settings back.

    cuDNN's autotuning is off too: a reference runs too few times to repay it.

    Example:
        ```python
        with without_tf32():
            expected = sentence_model.encode(texts)
        ```
    """
    backends: Any = torch.backends  # its settings are made at run time
    cudnn = backends.cudnn
    operators = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    with ExitStack() as undo:
        for operator in operators:
            undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)

        # PyTorch has an older flag beside each newer one, and refuses to read it if they disagree.
        # So the older ones change too, unless the caller has already left them behind.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False

        for operator in operators:
            operator.fp32_precision = "ieee"
        cudnn.benchmark = False
        yield
