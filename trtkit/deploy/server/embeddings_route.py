"""POST /v1/embeddings, in the form that OpenAI's clients use. Saved folders carry a copy."""

from binascii import b2a_base64
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np
from aiohttp import web

from .fields import Fields, read_count, read_fields, read_texts, require_keys, wants_truncation
from .limits import MAX_TASK_TEXTS
from .refusals import Refused
from .replies import JSON, PIECE_VALUES, encode, json_pieces, large_reply
from .task_service import TaskService

OPTIONAL_KEYS = ["model", "encoding_format", "dimensions", "user", "truncate"]
SMALL_BASE64_VALUES = 64 * PIECE_VALUES  # base64 is that much quicker to write than decimals


class EmbeddingsRoute:
    """Serves an embedding model. It has one model, so any name in "model" is echoed back.

    Args:
        task: The folder's embedding task.
        writer: The thread that encodes large replies.
        name: The model's name in the reply to a request that gives none.
    """

    def __init__(self, task: TaskService, writer: Executor, name: str) -> None:
        self._task = task
        self._writer = writer
        self._name = name

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Reply to one request.

        Raises:
            Refused: If a field is wrong, a text is too long, or the model fails.
        """
        fields = read_fields(await request.read())
        require_keys(fields, ["input"], OPTIONAL_KEYS)
        _refuse_token_ids(fields["input"])
        texts = read_texts(fields, "input", most=MAX_TASK_TEXTS)
        dimensions = read_count(fields, "dimensions")
        as_base64 = _wants_base64(fields)
        name = fields.get("model") or self._name
        if not isinstance(name, str):
            raise Refused(422, "model must be a string.", "model")

        result = await self._task.run_texts(texts, truncate=wants_truncation(fields))
        vectors = result.main
        if dimensions is not None:
            vectors = _shorten(vectors, dimensions, normalize=self._task.pipeline.normalized)
        tokens = sum(sample.length for sample in result.samples)

        pieces = _reply_pieces(vectors, as_base64=as_base64, name=name, tokens=tokens)
        if vectors.size > (SMALL_BASE64_VALUES if as_base64 else PIECE_VALUES):
            return await large_reply(request, pieces, self._writer)
        return web.Response(body=b"".join(pieces), content_type=JSON)


def openai_error(refusal: Refused) -> dict[str, object]:
    """Return the body from which OpenAI's clients read the cause of a refusal."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": None}}


def _refuse_token_ids(value: object) -> None:
    """Refuse [1, 2] and [[1, 2]]: they are the ids of OpenAI's tokenizer, not of this model's."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(value, list) and isinstance(first, int):
        reason = (
            "Send text, not token ids, which this model would misread. In LangChain, "
            "pass check_embedding_ctx_length=False to OpenAIEmbeddings."
        )
        raise Refused(422, reason, "input")


def _wants_base64(fields: Fields) -> bool:
    encoding = fields.get("encoding_format")
    if encoding not in (None, "float", "base64"):
        raise Refused(422, 'encoding_format must be "float" or "base64".', "encoding_format")
    return encoding == "base64"


def _shorten(vectors: np.ndarray, dimensions: int, normalize: bool) -> np.ndarray:
    """Keep the first `dimensions` of each vector. Vectors that had length 1 get it back."""
    size = vectors.shape[1]
    if dimensions > size:
        raise Refused(422, f"dimensions must be at most {size} for this model.", "dimensions")
    shortened = vectors[:, :dimensions]
    if not normalize or dimensions == size:
        return shortened
    lengths = np.linalg.norm(shortened, axis=1, keepdims=True)
    return shortened / np.maximum(lengths, 1e-12)


def _reply_pieces(vectors: np.ndarray, as_base64: bool, name: str, tokens: int) -> Iterator[bytes]:
    """Yield the reply's JSON. Base64 needs no escaping, so it skips the encoder's scan of it."""
    yield b'{"object": "list", "data": ['
    for index, vector in enumerate(np.ascontiguousarray(vectors, "<f4")):
        if as_base64:
            embedding = b'"%b"' % b2a_base64(vector.data, newline=False)
        else:
            embedding = b"".join(json_pieces(vector))
        comma = b", " if index else b""
        yield b'%b{"object": "embedding", "index": %d, "embedding": %b}' % (comma, index, embedding)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield b'], "model": %b, "usage": %b}' % (encode(name), encode(usage))
