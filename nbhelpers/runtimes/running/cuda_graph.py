"""Replaying a callable's kernels with one launch."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from nbhelpers.errors import BadInput
from nbhelpers.measuring.proof import Proof, what_ran
from nbhelpers.measuring.tensors import tensors_in
from nbhelpers.progress import quietly
from nbhelpers.runtimes.running.lanes import in_lanes

_CAPTURING = threading.RLock()  # a capture waits for the whole card, which would end any other


class CudaGraph:
    """Capture `fn(*examples)` once; then each call copies its inputs in and its outputs out.

    `fn` takes GPU tensors and returns a tensor or a tuple of them. It must launch the same kernels
    whatever their values. Calls must have the examples' shapes.
    """

    def __init__(self, fn: Callable[..., Any], *examples: torch.Tensor) -> None:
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
            with _CAPTURING, torch.cuda.graph(self._graph, None, stream, "thread_local"):
                self._outputs = tensors_in(fn(*self._inputs))

    def __call__(self, *inputs: torch.Tensor) -> Any:
        stream = torch.cuda.current_stream(self._inputs[0].device.index)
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
        outputs = [output.clone() for output in self._outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def what_ran(self, *inputs: Any) -> Proof:
        return replace(what_ran(self._fn, *self._inputs), cuda_graph=True)


class Lanes:
    """Runs equal parts of a batch side by side on `workers`, which are all forms of `model`."""

    def __init__(self, model: Any, workers: Sequence[Callable[..., Any]]) -> None:
        self._model, self._count, self._run = model, len(workers), in_lanes(workers)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        return self._run(*inputs)

    def what_ran(self, *inputs: torch.Tensor) -> Proof:
        proof = what_ran(self._model, *(x.chunk(self._count)[0] for x in inputs))
        return replace(proof, detail=f"{proof.detail}, on {self._count} streams")


def in_graph(fn: Callable[..., Any], *examples: torch.Tensor) -> Callable[..., Any]:
    """Return `fn` in a `CudaGraph`; or as it is, if it waits for the GPU, as a branch must."""
    with torch.no_grad(), quietly():
        fn(*(x.clone() for x in examples))
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            fn(*(x.clone() for x in examples))
        except RuntimeError:
            return fn
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return CudaGraph(fn, *examples)
