"""What the server runs before it is ready. Saved folders carry a copy.

It meets every shape, passes the folder's own check, and tests that batching and padding leave each
answer as it is. If the model mixes rows, batching leaks data between requests.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, groupby, product

import numpy as np
import torch

from ...errors import BadInput, WrongAnswer
from ...measure.compare import compare_tensors
from .refusals import explained
from .tensor_model import ROW_AXIS, TOKEN_AXIS, Answer, Arrays, TensorModel

NEIGHBOUR_SCALES = (1e6, 0.0)  # far larger values, and all zeros


def warm_up(model: TensorModel) -> None:
    """Prepare and test a model. Call it on the thread that will run the model.

    Padding that no flag asked for is turned off if it changes an answer.

    Args:
        model: The model to serve. This sets its `example`.

    Raises:
        BadInput: If the folder fails its check, if `--batches` or `--lengths` changes an answer,
            or if the stored example's answer is not finite.
    """
    folder = model.folder
    buckets = _requested_buckets(model)
    if folder.pipeline is not None:
        folder.pipeline.warm_up()
    if hasattr(folder.model, "prepare"):  # the oldest folders' model is a plain function
        for bucket in buckets:
            request = _stored_requests(model, bucket)[0]
            folder.model.prepare(*model.pad([request], bucket))
    with explained("It fails its own check"):
        folder.check()

    scales = NEIGHBOUR_SCALES if model.batches else ()
    for bucket in buckets:
        with explained(f"--batches or --lengths is unsafe. In a call of size {bucket}"):
            _require_independent_rows(model, bucket, scales)
    _test_padding_to_the_least_shape(model)

    model.example = _stored_requests(model, model.min_shape[: model.padded_axes])[0]
    (answer,) = model.predict([model.example])
    for name, output in answer.items():
        if not output.isfinite().all():
            raise BadInput(f"{name!r} holds NaN or infinity, which JSON cannot carry.")


def _requested_buckets(model: TensorModel) -> list[list[int]]:
    """List every size of call that the flags ask for."""
    if not model.batches and not model.lengths:
        return []
    if not model.token_buckets:
        return [[rows] for rows in model.row_buckets]
    return [list(bucket) for bucket in product(model.row_buckets, model.token_buckets)]


def _test_padding_to_the_least_shape(model: TensorModel) -> None:
    """Test the padding that no flag asked for, and turn it off if it changes an answer."""
    pads_rows_unasked = bool(model.row_buckets) and not model.batches and not model.lengths
    pads_tokens_unasked = bool(model.token_buckets) and not model.lengths
    if not pads_rows_unasked and not pads_tokens_unasked:
        return

    bucket = []
    for axis in range(model.padded_axes):
        least = model.min_shape[axis]
        bucket.append(min(2 * least, model.max_shape[axis]) if least > 1 else 1)
    try:
        _require_independent_rows(model, bucket, scales=())
    except Exception as error:  # each backend has its own errors
        print(f"A short request will be refused. Padded, {error}", file=sys.stderr)
        model.token_buckets = []
        if pads_rows_unasked:
            model.row_buckets = []


@np.errstate(all="ignore")
def _require_independent_rows(
    model: TensorModel, bucket: Sequence[int], scales: Sequence[float]
) -> None:
    """Answer each stored row alone, and in `bucket` beside other rows and scaled copies."""
    places = bucket[ROW_AXIS] // _rows_in_a_request(model)
    scales = scales[: places - 1]
    pairs = []
    for group in _groups(model, bucket, size=places - len(scales)):
        neighbours = [_scaled(group[0], scale) for scale in scales]
        answers = model.predict_in(neighbours + group, bucket)[len(neighbours) :]
        for request, answer in zip(group, answers, strict=True):
            least = [
                max(request[0].shape[axis], model.min_shape[axis]) for axis in range(len(bucket))
            ]
            (alone,) = model.predict_in([request], least)
            pairs.append((answer, alone))
    _require_same(model, pairs, "rows do not get the {name!r} that they get alone.")

    # A model of one length cannot run a short text unpadded, so both calls above were padded.
    has_one_length = len(bucket) == 2 and not model.has_several_lengths
    if has_one_length and not model.padding.is_declared:
        _require_pad_id_is_ignored(model, bucket)


def _require_pad_id_is_ignored(model: TensorModel, bucket: Sequence[int]) -> None:
    """Answer a short text with two pad ids. If they differ, a guessed id cannot be trusted."""
    request = _stored_requests(model, bucket)[0]
    length = request[0].shape[TOKEN_AXIS]
    guess = model.padding
    answers = []
    for token_id in (1, 0):
        model.padding = replace(guess, token_id=token_id)
        try:
            (answer,) = model.predict_in([request], bucket)
        finally:
            model.padding = guess
        for name, output in answer.items():
            axes = {axis for axis in range(1, output.ndim) if output.shape[axis] == bucket[1]}
            answer[name] = model.cut_padding(output, axes, length)
        answers.append(answer)
    problem = "{name!r} depends on the pad id, and no tokenizer.json declares one."
    _require_same(model, [(answers[0], answers[1])], problem)


def _require_same(model: TensorModel, pairs: list[tuple[Answer, Answer]], problem: str) -> None:
    """Raise `problem`, with the output's name filled in, unless each pair of answers agrees."""
    actual = defaultdict(list)
    expected = defaultdict(list)
    for answer, reference in pairs:
        for name, output in reference.items():
            actual[name, output.shape].append(answer[name])
            expected[name, output.shape].append(output)

    limits = model.folder.manifest["limits"]
    for name, shape in expected:
        # The rows are compared as one sample, since rounding can swamp a row that is near zero.
        actual_rows = torch.stack(actual[name, shape]).unsqueeze(0)
        expected_rows = torch.stack(expected[name, shape]).unsqueeze(0)
        if not compare_tensors(actual_rows, expected_rows, **limits):
            raise WrongAnswer(problem.format(name=name))


def _groups(model: TensorModel, bucket: Sequence[int], size: int) -> Iterator[list[Arrays]]:
    """Yield the stored requests in groups of up to `size` that can share a call."""

    def unpadded_shapes(request: Arrays) -> list[tuple[int, ...]]:
        return [array.shape[len(bucket) :] for array in request]

    for _, alike in groupby(_stored_requests(model, bucket), unpadded_shapes):
        requests = list(alike)
        for start in range(0, len(requests), size):
            yield requests[start : start + size]


def _scaled(request: Arrays, scale: float) -> Arrays:
    """Scale a request's floats. Integers may be ids, so they stay."""
    return [np.nan_to_num(x * scale) if x.dtype.kind == "f" else x for x in request]


def _rows_in_a_request(model: TensorModel) -> int:
    """Half of the least batch, so that even a fixed batch is tested with two requests in it."""
    return max(model.min_shape[ROW_AXIS] // 2, 1)


def _stored_requests(model: TensorModel, bucket: Sequence[int]) -> list[Arrays]:
    """Cut the stored examples into requests that fit `bucket`. Texts get several lengths."""
    examples = [[_as_array(x) for x in case["inputs"]] for case in model.folder.examples]
    if not bucket:
        return examples

    rows = _rows_in_a_request(model)
    requests = []
    for arrays in examples:
        for start in range(0, len(arrays[0]), rows):
            requests.append([array[start : start + rows] for array in arrays])
    if len(bucket) == 1:
        return requests

    lengths = {min(arrays[0].shape[TOKEN_AXIS], bucket[TOKEN_AXIS]) for arrays in examples}
    lengths.add((model.min_shape[TOKEN_AXIS] + 1) // 2)  # one that needs padding even alone
    mask_place = list(model.inputs).index("attention_mask")
    texts = []
    for arrays, length in zip(requests, cycle(sorted(lengths))):
        text = [array.take(range(length), axis=TOKEN_AXIS, mode="wrap") for array in arrays]
        text[mask_place].fill(1)  # the stored masks are made up, and full of holes
        texts.append(text)
    return texts


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    return tensor.numpy(force=True)
