"""Writing JSON replies without holding up other clients. Saved folders carry a copy.

Python's JSON encoder keeps the GIL until it returns, so a thread alone would not help. A large
reply is encoded in small pieces, between which the other threads run.
"""

import json
import math
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np
import torch
from aiohttp import web

from .refusals import NOT_FINITE, Refused
from .workers import run_in

PIECE_VALUES = 2048  # numbers that take about a millisecond to encode
BLOCK_BYTES = 256_000  # what the writer's thread encodes for one reply before it turns to another
JSON = "application/json"


def _as_list(array: np.ndarray | torch.Tensor) -> object:
    return array.tolist()


_ENCODER = json.JSONEncoder(allow_nan=False, default=_as_list)


def encode(value: object) -> bytes:
    """Encode a small value, in which arrays and tensors stand for nested lists.

    Raises:
        Refused: With 422 if it holds NaN or infinity.
    """
    try:
        return _ENCODER.encode(value).encode()
    except ValueError:
        raise Refused(422, NOT_FINITE) from None


def small_reply(content: object, status: int = 200) -> web.Response:
    """Return a reply that is quick to encode on the event loop."""
    return web.Response(body=encode(content), status=status, content_type=JSON)


async def json_reply(request: web.Request, content: object, writer: Executor) -> web.StreamResponse:
    """Reply with `content`, of any size.

    Args:
        request: The request to reply to.
        content: Dicts, lists, arrays, tensors and plain values.
        writer: The thread that encodes it if it is large.

    Returns:
        The response, for the handler to return.

    Raises:
        Refused: With 422 if it holds NaN or infinity. Nothing has been sent by then.
    """
    if count_values(content) <= PIECE_VALUES:
        return small_reply(content)
    return await large_reply(request, json_pieces(content), writer)


async def large_reply(
    request: web.Request, pieces: Iterator[bytes], writer: Executor
) -> web.StreamResponse:
    """Encode a reply off the event loop, and then send it a block at a time.

    Args:
        request: The request to reply to.
        pieces: A generator of the JSON text, none of whose steps takes long.
        writer: The thread that runs the generator.

    Returns:
        The response, which has been sent.
    """
    blocks = []
    while True:
        block = await run_in(writer, _next_block, pieces)
        blocks.append(block)
        if len(block) < BLOCK_BYTES:
            break

    response = web.StreamResponse()
    response.content_type = JSON
    response.content_length = sum(len(block) for block in blocks)
    await response.prepare(request)
    for block in blocks:
        await response.write(block)
    return response


def json_pieces(value: object) -> Iterator[bytes]:
    """Yield the JSON text of `value`, in pieces of at most `PIECE_VALUES` values."""
    if count_values(value) <= PIECE_VALUES:
        yield encode(value)
    elif isinstance(value, dict):
        yield b"{"
        for place, (key, item) in enumerate(value.items()):
            yield _separator(place) + encode(key) + b": "
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list):
        yield from _item_by_item(value)
    elif isinstance(value, np.ndarray | torch.Tensor):
        yield from _array_pieces(value)


def count_values(value: object) -> int:
    """Count the numbers and strings in `value`."""
    if isinstance(value, dict):
        return sum(map(count_values, value.values()))
    if isinstance(value, list):
        return sum(map(count_values, value))
    if isinstance(value, np.ndarray | torch.Tensor):
        return math.prod(value.shape)
    return 1


def _item_by_item(items: list[object] | np.ndarray | torch.Tensor) -> Iterator[bytes]:
    yield b"["
    for place in range(len(items)):
        yield _separator(place)
        yield from json_pieces(items[place])
    yield b"]"


def _array_pieces(array: np.ndarray | torch.Tensor) -> Iterator[bytes]:
    rows_in_a_piece = PIECE_VALUES // math.prod(array.shape[1:])
    if rows_in_a_piece == 0:
        yield from _item_by_item(array)
        return
    yield b"["
    for start in range(0, len(array), rows_in_a_piece):
        rows = encode(array[start : start + rows_in_a_piece])
        yield _separator(start) + rows[1:-1]  # without their own brackets
    yield b"]"


def _separator(place: int) -> bytes:
    return b", " if place else b""


def _next_block(pieces: Iterator[bytes]) -> bytes:
    """Join pieces up to `BLOCK_BYTES`. A shorter block is the last."""
    block = []
    size = 0
    for piece in pieces:
        block.append(piece)
        size += len(piece)
        if size >= BLOCK_BYTES:
            break
    return b"".join(block)
