"""One TensorRT execution context, called with PyTorch's tensors. Saved folders carry a copy."""

from collections.abc import Hashable, Mapping, Sequence

import torch

from ..errors import BadInput, Unavailable
from .cuda_graph import Outputs, one_or_tuple
from .input_spec import InputSpec
from .kernel_cache import KernelCache
from .trt_log import last_errors, take_logged

ALIGNMENT = 256  # TensorRT's kernels assume that a tensor's address is a multiple of this

Named = Mapping[str, torch.Tensor]


class Context:
    """An execution context and its own stream. It takes inputs that are already checked.

    Args:
        kernels: Makes the context, and keeps the kernels that it compiles.
        inputs: The engine's inputs, in order.
        outputs: The type of each output, by name and in order.
        device: The GPU that the engine is on.
        warnings: A list to add TensorRT's warnings to.
        fit_scratch: Whether to hold scratch memory only for the shapes that it is called with.
            Otherwise TensorRT takes enough for the profile's largest.

    Attributes:
        trt: TensorRT's own `IExecutionContext`.
        scratch: With `fit_scratch`, that memory, from the first call on.
    """

    def __init__(
        self,
        kernels: KernelCache,
        *,
        inputs: Sequence[InputSpec],
        outputs: Mapping[str, torch.dtype],
        device: torch.device,
        warnings: list[str],
        fit_scratch: bool = False,
    ) -> None:
        self.trt = kernels.new_context(user_managed=fit_scratch)
        self.scratch: torch.Tensor | None = None
        self._fit_scratch = fit_scratch
        self._fitted_shapes: Hashable | None = None
        self._kernels = kernels  # owns the engine, and must outlive the context
        self._input_names = [spec.name for spec in inputs]
        self._shape_inputs = [spec.name for spec in inputs if spec.values]
        self._output_types = outputs
        self._device = device
        self._warnings = warnings
        self._seen_shapes: set[Hashable] = set()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, *tensors: torch.Tensor) -> Outputs:
        """Run the engine, in order with the caller's stream.

        Args:
            *tensors: The inputs, as `validate_inputs` returns them.

        Returns:
            A new tensor, or a tuple of them.

        Raises:
            BadInput: The shapes do not fit each other, or an output's shape depends on the data.
            Unavailable: TensorRT could not run the engine.
        """
        inputs = dict(zip(self._input_names, map(_aligned, tensors), strict=True))
        shapes = self._shapes_key(inputs)
        is_new_shape = shapes not in self._seen_shapes
        if is_new_shape:
            take_logged("error")  # forget the errors of earlier work

        if self._fit_scratch:
            self._bind_inputs_and_scratch(inputs, shapes)
        else:
            self._bind_inputs(inputs)
        outputs = self._bind_outputs(inputs)
        is_capturing = torch.cuda.is_current_stream_capturing()
        self._launch(is_capturing)

        if is_new_shape and not is_capturing:
            self._finish_first_call()
            self._seen_shapes.add(shapes)
        return one_or_tuple(outputs)

    def _shapes_key(self, inputs: Named) -> Hashable:
        """Return all that decides the shapes inside the engine."""
        shapes = tuple(tensor.shape for tensor in inputs.values())
        values = tuple(str(inputs[name].tolist()) for name in self._shape_inputs)
        return shapes + values

    def _bind_inputs(self, inputs: Named) -> None:
        accepted = [
            self.trt.set_input_shape(name, tuple(tensor.shape)) for name, tensor in inputs.items()
        ]
        for name, tensor in inputs.items():
            self.trt.set_tensor_address(name, tensor.data_ptr())
        if not all(accepted):
            raise _shape_error(inputs)
        if len(inputs) > 1 and not self._shapes_agree():
            raise _shape_error(inputs)

    def _bind_inputs_and_scratch(self, inputs: Named, shapes: Hashable) -> None:
        """TensorRT lays out its scratch memory for the shapes that are set, so set them once."""
        if shapes == self._fitted_shapes:
            for name, tensor in inputs.items():
                self.trt.set_tensor_address(name, tensor.data_ptr())
            return
        self._fitted_shapes = None  # until the new shapes are accepted
        self._bind_inputs(inputs)
        # Zero can also mean that the size could not be worked out. The profile's is always enough.
        size = self.trt.update_device_memory_size_for_shapes()
        size = size or self.trt.engine.device_memory_size_v2
        if self.scratch is None or self.scratch.numel() < size:
            self.scratch = torch.empty(max(size, ALIGNMENT), dtype=torch.uint8, device=self._device)
        self.trt.set_device_memory(self.scratch.data_ptr(), self.scratch.numel())
        self._fitted_shapes = shapes

    def _shapes_agree(self) -> bool:
        try:
            unresolved = self.trt.infer_shapes()
        except RuntimeError:
            return False
        return not unresolved

    def _bind_outputs(self, inputs: Named) -> list[torch.Tensor]:
        outputs = []
        for name, dtype in self._output_types.items():
            try:
                shape = tuple(self.trt.get_tensor_shape(name))
            except ValueError:  # how the bindings report a shape that could not be worked out
                raise _shape_error(inputs) from None
            if -1 in shape:
                raise BadInput(f"The shape of output {name!r} depends on the data: not supported.")
            outputs.append(torch.empty(shape, dtype=dtype, device=self._device))
        for name, tensor in zip(self._output_types, outputs, strict=True):
            self.trt.set_tensor_address(name, tensor.data_ptr())
        return outputs

    def _launch(self, is_capturing: bool) -> None:
        caller = torch.cuda.current_stream()
        if is_capturing:
            started = self.trt.execute_async_v3(caller.cuda_stream)
        else:
            self._stream.wait_stream(caller)
            started = self.trt.execute_async_v3(self._stream.cuda_stream)
            caller.wait_stream(self._stream)
        if not started:
            raise Unavailable(f"TensorRT could not run the engine: {last_errors()}")

    def _finish_first_call(self) -> None:
        """Read the log, since a kernel can fail while the call reports success. Keep kernels."""
        self._stream.synchronize()
        for warning in take_logged("warning"):
            if warning not in self._warnings:
                self._warnings.append(warning)
        errors = take_logged("error")
        if errors:
            raise Unavailable(f"TensorRT could not run the engine: {' '.join(errors[:3])}")
        self._kernels.save()


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a slice that starts at an address that TensorRT cannot use."""
    if tensor.data_ptr() % ALIGNMENT:
        return tensor.clone()
    return tensor


def _shape_error(inputs: Named) -> BadInput:
    shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
    return BadInput(f"The input shapes {shapes} do not fit: {last_errors()}")
