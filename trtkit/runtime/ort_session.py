"""Running ONNX Runtime on PyTorch's tensors. Saved folders carry a copy."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

# The numbers of onnx.TensorProto's types. A saved folder does not need the onnx package.
ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}
NO_GRAPH = -1  # the "gpu_graph_id" of a call that is neither captured nor replayed

Providers = Mapping[str, Mapping[str, str]]  # each execution provider's options, best first


class OrtSession:
    """An ONNX file in ONNX Runtime. It takes inputs that are already checked, by position.

    Args:
        path: The ONNX file.
        providers: The execution providers and their options.
        level: The name of a `GraphOptimizationLevel`, such as "ORT_ENABLE_ALL".

    Attributes:
        session: ONNX Runtime's own `InferenceSession`.
        provider: The provider that runs the model. It is not the first of `providers` if that one
            failed to load, so check it.
    """

    def __init__(self, path: Path, providers: Providers, level: str) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # fatal errors only: the others are raised
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        # It ignores OMP_NUM_THREADS, and would be timed with more cores than PyTorch has.
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle workers that spin would slow whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Without this, INT8 matmuls saturate on an x86 CPU that lacks VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        if "TensorrtExecutionProvider" in providers and find_spec("tensorrt_libs"):
            import_module("tensorrt_libs")  # the provider cannot find pip's copy by itself

        self.session = onnxruntime.InferenceSession(
            path, options, providers=list(providers.items())
        )
        self.session.disable_fallback()
        self.provider: str = self.session.get_providers()[0]
        self._new_run_options = onnxruntime.RunOptions
        self._graph_ids = itertools.count(1)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """Run the model with no CUDA graph.

        Args:
            *tensors: Contiguous inputs of the model's types, on the provider's device.

        Returns:
            A new tensor for each output.
        """
        run = self._bind(tensors, graph_id=NO_GRAPH)
        return run()

    def capture(self, *examples: torch.Tensor) -> Callable[..., list[torch.Tensor]]:
        """Make a function that replays a CUDA graph. The provider needs "enable_cuda_graph".

        Args:
            *examples: Inputs of the shapes that the function will be called with.

        Returns:
            A function like this session, for those shapes alone. Its first call captures.
        """
        buffers = [example.clone() for example in examples]
        run = self._bind(buffers, graph_id=next(self._graph_ids))

        def replay(*tensors: torch.Tensor) -> list[torch.Tensor]:
            for buffer, value in zip(buffers, tensors, strict=True):
                buffer.copy_(value)
            return run()

        return replay

    def _bind(
        self, inputs: Sequence[torch.Tensor], graph_id: int
    ) -> Callable[[], list[torch.Tensor]]:
        """Bind the tensors' own memory to the session, and return a function that runs it."""
        options = self._new_run_options()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        device = inputs[0].device
        device_id = device.index or 0
        binding = self.session.io_binding()
        for spec, tensor in zip(self.session.get_inputs(), inputs, strict=True):
            binding.bind_input(
                name=spec.name,
                device_type=device.type,
                device_id=device_id,
                element_type=ONNX_TYPES[tensor.dtype],
                shape=tuple(tensor.shape),
                buffer_ptr=tensor.data_ptr(),
            )
        output_specs = self.session.get_outputs()
        for spec in output_specs:
            binding.bind_output(spec.name, device.type, device_id)

        def run() -> list[torch.Tensor]:
            if device.type == "cuda":  # the session has its own stream, and waits for it itself
                torch.cuda.current_stream().synchronize()
            self.session.run_with_iobinding(binding, options)
            outputs = []
            for spec, value in zip(output_specs, binding.get_outputs(), strict=True):
                tensor = torch.from_dlpack(value)
                is_boolean = spec.type == "tensor(bool)"  # which arrives as uint8
                outputs.append(tensor.to(torch.bool if is_boolean else tensor.dtype, copy=True))
            return outputs

        return run
