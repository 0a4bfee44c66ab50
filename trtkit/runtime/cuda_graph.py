"""Replaying a callable's kernels with one launch. Saved folders carry a copy."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from ..errors import BadInput
from ..measure.introspect import BackendInfo, what_ran
from ..measure.tensors import tensors_in

MAX_GRAPHS = 8  # a runner's graphs each hold GPU memory; further shapes run without one

Outputs: TypeAlias = Any  # a tensor or several; only the caller knows which its model returns
Run: TypeAlias = Callable[..., Outputs]  # anything that is called like a model

_CAPTURING = threading.RLock()  # a capture waits for the whole GPU, which would end any other


def one_or_tuple(tensors: Sequence[torch.Tensor]) -> Outputs:
    """Return a lone tensor by itself, and several as a tuple, as a PyTorch model would."""
    if len(tensors) == 1:
        return tensors[0]
    return tuple(tensors)


class CudaGraph:
    """Captures `fn(*examples)` once, and then replays all its kernels with a single launch.

    Calls must have the examples' shapes. Each copies its inputs in, and returns new tensors.

    Args:
        fn: Takes GPU tensors, and returns a tensor or a tuple of them. It must launch the same
            kernels whatever their values.
        *examples: Inputs of the shapes and types that it will be called with.

    Attributes:
        cudnn_benchmark: Whether cuDNN's autotuning was on when the kernels were chosen.

    Example:
        graph = CudaGraph(model, images)
        scores = graph(other_images)
    """

    def __init__(self, fn: Run, *examples: torch.Tensor) -> None:
        self.cudnn_benchmark = torch.backends.cudnn.benchmark
        self._fn = fn  # the graph points into memory that `fn` owns
        self._graph = torch.cuda.CUDAGraph()
        self._last_stream = torch.cuda.current_stream()
        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = [example.clone() for example in examples]
            for _ in range(2):  # compilation and allocation must be over before the capture
                fn(*self._inputs)
            # PyTorch deals streams from a pool, and other threads' come from the ordinary one.
            stream = torch.cuda.Stream(priority=-1)
            with (
                _CAPTURING,
                torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
            ):
                self._outputs = tensors_in(fn(*self._inputs))
        self._device_index = self._inputs[0].device.index

    def __call__(self, *inputs: torch.Tensor) -> Outputs:
        """Replay the graph on the caller's stream.

        Args:
            *inputs: Tensors of the examples' shapes.

        Returns:
            A new tensor, or a tuple of them.

        Raises:
            BadInput: An input has another shape.
        """
        stream = torch.cuda.current_stream(self._device_index)
        if stream != self._last_stream:  # the buffers may still be in use on the other one
            stream.wait_stream(self._last_stream)
            self._last_stream = stream
        for buffer, value in zip(self._inputs, inputs, strict=True):
            if value.shape != buffer.shape:  # copy_ would broadcast in silence
                raise BadInput(
                    f"This CUDA graph was captured for shape {tuple(buffer.shape)}, "
                    f"not {tuple(value.shape)}."
                )
            buffer.copy_(value)
        self._graph.replay()
        return one_or_tuple([output.clone() for output in self._outputs])

    def what_ran(self, *inputs: object) -> BackendInfo:
        """Say what the captured function runs. A graph runs the same for any `inputs`."""
        return replace(what_ran(self._fn, *self._inputs), cuda_graph=True)
