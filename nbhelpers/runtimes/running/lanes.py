"""Running equal parts of a batch side by side, each on a CUDA stream of its own.

A saved folder's run.py gets a copy of this code, so it may use nothing else from this package.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Run = Callable[..., Any]


def as_list(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def in_lanes(workers: Sequence[Run]) -> Run:
    """Give each worker an equal part of the batch, and a stream of its own."""
    streams = [torch.cuda.Stream() for _ in workers]

    def run(*tensors: Tensor) -> Any:
        caller, results = torch.cuda.current_stream(), []
        for place, (worker, stream) in enumerate(zip(workers, streams, strict=True)):
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                results.append(as_list(worker(*(x.chunk(len(workers))[place] for x in tensors))))
        for stream in streams:
            caller.wait_stream(stream)
        outputs = [torch.cat(parts) for parts in zip(*results, strict=True)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run
