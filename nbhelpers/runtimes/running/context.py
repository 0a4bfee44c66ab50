"""One TensorRT execution context, on tensors."""

from functools import partial
from typing import Any

import torch

from nbhelpers.errors import BadInput, Unavailable
from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.inputs import InputSpec
from nbhelpers.runtimes.running.kernels import KernelCache


class Context:
    """An execution context and its own stream. It takes inputs that are already checked."""

    def __init__(
        self,
        kernels: KernelCache,
        inputs: list[InputSpec],
        outputs: dict[str, torch.dtype],
        device: torch.device,
        warnings: list[str],
    ) -> None:
        self.trt = kernels.new_context()
        self._kernels = kernels  # owns the engine, and must outlive the context
        self._inputs, self._outputs = [spec.name for spec in inputs], outputs
        self._by_value = [spec.name for spec in inputs if spec.values]
        self._warnings, self._seen = warnings, set[Any]()
        self._empty = partial(torch.empty, device=device)
        self._stream = torch.cuda.Stream(device)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        # A slice can start at any address, and TensorRT's kernels assume an aligned one.
        tensors = tuple(t.clone() if t.data_ptr() % 256 else t for t in tensors)
        given = dict(zip(self._inputs, tensors, strict=True))
        shapes = (*(t.shape for t in tensors), *(str(given[n].tolist()) for n in self._by_value))
        if first := shapes not in self._seen:
            libraries.take_logged("error")  # forget the errors of earlier work
        accepted = [self.trt.set_input_shape(name, tuple(t.shape)) for name, t in given.items()]
        for name, tensor in given.items():
            self.trt.set_tensor_address(name, tensor.data_ptr())
        if not all(accepted) or (len(given) > 1 and not self._shapes_agree()):
            raise self._refusal(given)
        made = {name: self._allocate(name, given) for name in self._outputs}
        for name, tensor in made.items():
            self.trt.set_tensor_address(name, tensor.data_ptr())

        caller, capturing = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
        if capturing:
            started = self.trt.execute_async_v3(caller.cuda_stream)
        else:
            self._stream.wait_stream(caller)
            started = self.trt.execute_async_v3(self._stream.cuda_stream)
            caller.wait_stream(self._stream)
        if not started:
            raise Unavailable(f"TensorRT could not run the engine: {libraries.last_errors()}")
        if first and not capturing:
            self._read_log()
            self._seen.add(shapes)
        outputs = tuple(made.values())
        return outputs[0] if len(outputs) == 1 else outputs

    def _read_log(self) -> None:
        """Read the log after a first call. A kernel can fail while the call reports success."""
        self._stream.synchronize()
        self._warnings += [w for w in libraries.take_logged("warning") if w not in self._warnings]
        if errors := libraries.take_logged("error"):
            raise Unavailable(f"TensorRT could not run the engine: {' '.join(errors[:3])}")
        self._kernels.save()

    def _shapes_agree(self) -> bool:
        try:
            return not self.trt.infer_shapes()
        except RuntimeError:
            return False

    def _allocate(self, name: str, given: dict[str, torch.Tensor]) -> torch.Tensor:
        try:
            shape = tuple(self.trt.get_tensor_shape(name))
        except ValueError:  # how the bindings report a shape that could not be worked out
            raise self._refusal(given) from None
        if -1 in shape:
            raise BadInput(f"The shape of output {name!r} depends on the data: not supported.")
        return self._empty(shape, dtype=self._outputs[name])

    @staticmethod
    def _refusal(given: dict[str, torch.Tensor]) -> BadInput:
        shapes = {name: tuple(tensor.shape) for name, tensor in given.items()}
        return BadInput(f"The input shapes {shapes} do not fit: {libraries.last_errors()}")
