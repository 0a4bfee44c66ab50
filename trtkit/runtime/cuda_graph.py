"""Replaying a callable's kernels with one launch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from trtkit.measure.introspect import BackendInfo, what_ran
from trtkit.progress import quietly
from trtkit.runtime import engine as runtime


class CudaGraph(runtime.CudaGraph):
    """Captures `fn(*examples)` once, and then replays all its kernels with a single launch.

    `fn` takes GPU tensors and returns a tensor or a tuple of them. It must launch the same kernels
    whatever their values. Calls must have the examples' shapes, and return new tensors.
    """

    def what_ran(self, *inputs: Any) -> BackendInfo:
        """Say what the captured function runs."""
        return replace(what_ran(self._fn, *self._inputs), cuda_graph=True)


class Lanes:
    """Runs equal parts of a batch side by side on `workers`, which are all forms of `model`."""

    def __init__(self, model: Any, workers: Sequence[Callable[..., Any]]) -> None:
        self._model, self._count, self._run = model, len(workers), runtime.in_lanes(workers)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        return self._run(*inputs)

    def what_ran(self, *inputs: torch.Tensor) -> BackendInfo:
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
