"""A saved model that answers several tensor requests in one call. Saved folders carry a copy."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from ...errors import BadInput
from ..opening import OpenFolder
from .padding import Padding, smallest_bucket

Arrays: TypeAlias = list[np.ndarray]  # one request: an array for each of the model's inputs
Answer: TypeAlias = dict[str, torch.Tensor]  # its outputs, by name

ROW_AXIS = 0
TOKEN_AXIS = 1


class TensorModel:
    """A folder's model, with the sizes to which its calls are padded.

    Args:
        folder: The open folder.
        batches: Batch sizes at which requests may share a call.
        lengths: Lengths to which tokens may be padded.
        padding: How to pad tokens. By default, with zeros on the right.

    Attributes:
        row_buckets: The batch sizes that a call is padded to. Empty if rows are never padded.
        token_buckets: The same for lengths. Tokens are padded only where rows are.
        example: A stored request that the model is known to answer.

    Raises:
        BadInput: If the model has no such axis to pad, or a size is outside its saved range.
    """

    def __init__(
        self,
        folder: OpenFolder,
        batches: Sequence[int] = (),
        lengths: Sequence[int] = (),
        padding: Padding | None = None,
    ) -> None:
        self.folder = folder
        self.padding = padding or Padding()
        self.inputs = {spec["name"]: spec for spec in folder.manifest["inputs"]}
        self.outputs: list[str] = [spec["name"] for spec in folder.manifest["outputs"]]
        self.min_shape: list[int] = folder.manifest["inputs"][0]["min"]
        self.max_shape: list[int] = folder.manifest["inputs"][0]["max"]
        self.example: Arrays = []

        self.has_rows = self._all_have(ROW_AXIS, "inputs") and self._all_have(ROW_AXIS, "outputs")
        is_masked = {"input_ids", "attention_mask"} <= set(self.inputs)
        self.has_tokens = self.has_rows and is_masked and self._all_have(TOKEN_AXIS, "inputs")
        if batches and not self.has_rows:
            raise BadInput("--batches is for a model whose tensors all start with a batch axis.")
        if lengths and not self.has_tokens:
            raise BadInput("--lengths is for a model of input_ids with an attention_mask.")
        self.batches = sorted(set(batches))
        self.lengths = sorted({*lengths, self.max_shape[TOKEN_AXIS]}) if lengths else []

        # With no flag, an axis is padded only up to the least size that the model takes.
        self.row_buckets: list[int] = []
        self.token_buckets: list[int] = []
        needs_several_rows = self.has_rows and self.min_shape[ROW_AXIS] > 1
        if self.batches or self.has_tokens or needs_several_rows:
            self.row_buckets = self._buckets(ROW_AXIS, self.batches)
        if self.has_tokens:
            self.token_buckets = self._buckets(TOKEN_AXIS, self.lengths)

        # At one length, nothing tells a token axis from another of its size, so none is cut.
        self.has_several_lengths = self.has_tokens and len(set(self._sizes(TOKEN_AXIS))) > 1
        self._output_token_axes: list[set[int]] = [set() for _ in self.outputs]
        if self.has_several_lengths:
            matching = self._axes_like(TOKEN_AXIS, "outputs")
            self._output_token_axes = [axes - {ROW_AXIS} for axes in matching]

    @property
    def padded_axes(self) -> int:
        """How many leading axes are padded: 0, 1 (rows) or 2 (rows and tokens)."""
        return bool(self.row_buckets) + bool(self.token_buckets)

    def predict(self, requests: list[Arrays]) -> list[Answer]:
        """Answer requests in one call, padded to the smallest bucket that holds them.

        Args:
            requests: Those that may share a call. Only one, if rows are not padded.

        Returns:
            An answer for each.
        """
        if not self.row_buckets:
            return self.predict_in(requests, bucket=[])
        rows = sum(len(arrays[0]) for arrays in requests)
        bucket = [smallest_bucket(rows, self.row_buckets)]
        if self.token_buckets:
            longest = max(arrays[0].shape[TOKEN_AXIS] for arrays in requests)
            bucket.append(smallest_bucket(longest, self.token_buckets))
        return self.predict_in(requests, bucket)

    def predict_in(self, requests: list[Arrays], bucket: Sequence[int]) -> list[Answer]:
        """Answer requests in one call of a given size.

        Args:
            requests: Those that share the call.
            bucket: [rows, tokens], or [rows], or [] to run one request as it is.

        Returns:
            An answer for each, with the padding cut off.
        """
        if not bucket:
            (request,) = requests
            return [dict(zip(self.outputs, self.call(request), strict=True))]

        outputs = self.call(self.pad(requests, bucket))
        rows = [len(arrays[0]) for arrays in requests]
        answers: list[Answer] = [{} for _ in requests]
        for name, output, axes in zip(self.outputs, outputs, self._output_token_axes, strict=True):
            parts = output[: sum(rows)].split(rows)
            for request, answer, part in zip(requests, answers, parts, strict=True):
                if axes and len(bucket) == 2:
                    part = self.cut_padding(part, axes, length=request[0].shape[TOKEN_AXIS])
                answer[name] = part
        return answers

    def pad(self, requests: list[Arrays], bucket: Sequence[int]) -> Arrays:
        """Stack each input of `requests` into an array of the bucket's size."""
        batch = []
        for place, name in enumerate(self.inputs):
            parts = [arrays[place] for arrays in requests]
            batch.append(self.padding.stack(name, parts, bucket))
        return batch

    def cut_padding(self, output: torch.Tensor, axes: set[int], length: int) -> torch.Tensor:
        """Keep only a text's own `length` tokens along each of an output's `axes`."""
        for axis in axes:
            real = self.padding.real_tokens(length, output.shape[axis])
            output = output.narrow(axis, real.start, length)
        return output

    def call(self, arrays: Arrays) -> list[torch.Tensor]:
        """Run the model on one array for each input, and return its outputs in host memory."""
        device = self.folder.manifest["run"]["device"]
        tensors = [
            torch.from_numpy(array).to(device, getattr(torch, spec["dtype"]))
            for array, spec in zip(arrays, self.inputs.values(), strict=True)
        ]
        with torch.no_grad():
            outputs = self.folder.model(*tensors)
        if isinstance(outputs, torch.Tensor):
            outputs = [outputs]
        return [output.cpu() for output in outputs]

    def still_runs(self) -> bool:
        """Say whether the model still answers a stored example."""
        try:
            self.predict([self.example])
        except Exception:  # each backend has its own errors
            return False
        return True

    def _buckets(self, axis: int, requested: list[int]) -> list[int]:
        low = self.min_shape[axis]
        high = self.max_shape[axis]
        sizes = requested or [low]
        if sizes[0] < low or sizes[-1] > high:
            raise BadInput(f"{sizes} is outside the saved range, {low} to {high}.")
        return sizes

    def _sizes(self, axis: int) -> list[int | None]:
        """Return the size of the first input's `axis` in each stored example."""
        return [_size_of(case["inputs"][0], axis) for case in self.folder.examples]

    def _axes_like(self, axis: int, side: str) -> list[set[int]]:
        """For each input, or output, find the axes that always match the first input's `axis`."""
        wanted = self._sizes(axis)
        found = []
        for place, first in enumerate(self.folder.examples[0][side]):
            tensors = [case[side][place] for case in self.folder.examples]
            sizes = [[_size_of(x, own) for x in tensors] for own in range(first.ndim)]
            found.append({own for own in range(first.ndim) if sizes[own] == wanted})
        return found

    def _all_have(self, axis: int, side: str) -> bool:
        return all(axis in axes for axes in self._axes_like(axis, side))


def _size_of(tensor: torch.Tensor, axis: int) -> int | None:
    return tensor.shape[axis] if axis < tensor.ndim else None
