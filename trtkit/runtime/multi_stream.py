"""Running parts of a batch side by side, on a CUDA stream each. Saved folders carry a copy."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..measure.introspect import BackendInfo, what_ran
from ..measure.tensors import tensors_in
from .cuda_graph import Outputs, Run, one_or_tuple


class MultiStream:
    """Gives each worker an equal part of the batch and a stream of its own, and joins the results.

    Args:
        model: What the workers are forms of. It only answers `what_ran`.
        workers: Callables that can run at the same time, such as an engine's execution contexts.

    Attributes:
        num_streams: How many parts the batch is split into.
    """

    def __init__(self, model: Run, workers: Sequence[Run]) -> None:
        self.num_streams = len(workers)
        self._model = model
        self._workers = workers
        self._streams = [torch.cuda.Stream() for _ in workers]

    def __call__(self, *inputs: torch.Tensor) -> Outputs:
        """Run the batch, whose size `num_streams` must divide, in order on the caller's stream."""
        caller = torch.cuda.current_stream()
        results = []
        for index, (worker, stream) in enumerate(zip(self._workers, self._streams, strict=True)):
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                outputs = worker(*self._part(inputs, index))
            results.append(tensors_in(outputs))
        for stream in self._streams:
            caller.wait_stream(stream)
        return one_or_tuple([torch.cat(parts) for parts in zip(*results, strict=True)])

    def what_ran(self, *inputs: torch.Tensor) -> BackendInfo:
        """Say what runs each part of `inputs`, and on how many streams."""
        info = what_ran(self._model, *self._part(inputs, 0))
        return replace(info, detail=f"{info.detail}, on {self.num_streams} streams")

    def _part(self, inputs: Sequence[torch.Tensor], index: int) -> list[torch.Tensor]:
        return [tensor.chunk(self.num_streams)[index] for tensor in inputs]
