"""Putting the server together: its model, queues and routes. Saved folders carry a copy."""

import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TypeAlias

from aiohttp import web

from ..opening import open_folder
from ..tasks.pipeline import EMBEDDING, RERANKING
from .batcher import Batcher
from .embeddings_route import EmbeddingsRoute, openai_error
from .limits import MAX_BODY_BYTES
from .padding import Padding
from .predict_route import PredictRoute
from .refusals import Refused
from .replies import small_reply
from .rerank_route import RerankRoute
from .task_batcher import TaskBatcher
from .task_service import TaskService
from .tensor_model import TensorModel
from .tokenizing import TextEncoder, declared_padding, load_tokenizer
from .warm_up import warm_up
from .workers import Stats, Workers

Handler: TypeAlias = Callable[[web.Request], Awaitable[web.StreamResponse]]


def make_app(
    folder: Path,
    batches: Sequence[int] = (),
    lengths: Sequence[int] = (),
    device: str | None = None,
) -> web.Application:
    """Open a saved folder, warm it up and check it.

    Args:
        folder: A saved folder of any release.
        batches: Batch sizes at which tensor requests may share a call. A task's texts and images
            are batched without it.
        lengths: Lengths to which the tokens of tensor requests may be padded.
        device: "cpu" to run a TensorRT folder's ONNX file, or None for the saved device.

    Returns:
        An aiohttp application that is ready for its first request.

    Raises:
        BadInput: If the folder is damaged or fails its check, or a flag is unsafe for its model.
    """
    opened = open_folder(folder, device=device)
    if opened.notice:
        print(opened.notice, file=sys.stderr)  # scripts take the first line of stdout as "Ready at"
    tokenizer = None
    if opened.pipeline is None:
        tokenizer = load_tokenizer(folder, {spec["name"] for spec in opened.manifest["inputs"]})
        padding = declared_padding(tokenizer)
    else:
        padding = Padding(token_id=opened.pipeline.task.get("pad_id", 0), is_declared=True)
    model = TensorModel(opened, batches, lengths, padding)

    workers = Workers()
    workers.model.submit(warm_up, model).result()
    stats = Stats()
    batcher = Batcher(model, workers.model, stats)
    task = None
    encoder = None
    if opened.pipeline is not None:
        task_batcher = TaskBatcher(opened.pipeline, workers.model, stats, model.still_runs)
        task = TaskService(opened.pipeline, task_batcher, workers.readers)
    elif tokenizer is not None:
        encoder = TextEncoder(tokenizer, model)

    predict = PredictRoute(batcher, workers, task=task, encoder=encoder).handle
    embeddings = _unavailable("an embedding model")
    rerank = _unavailable("a reranker")
    if task is not None and task.pipeline.kind == EMBEDDING:
        embeddings = EmbeddingsRoute(task, workers.writer, name=folder.resolve().name).handle
    if task is not None and task.pipeline.kind == RERANKING:
        rerank = RerankRoute(task).handle

    async def health(_: web.Request) -> web.Response:
        try:
            await batcher.ask([model.example])
        except Refused as refusal:
            return small_reply(_plain_error(refusal), status=503)
        return small_reply({"batches": model.batches, "lengths": model.lengths})

    async def report_stats(_: web.Request) -> web.Response:
        return small_reply(asdict(stats) | {"http_cpu_seconds": time.thread_time()})

    async def close(_: web.Application) -> None:
        workers.close()

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/predict", _with_refusals(predict, _plain_error))
    app.router.add_post("/v1/embeddings", _with_refusals(embeddings, openai_error))
    app.router.add_post("/rerank", _with_refusals(rerank, _plain_error))
    app.router.add_get("/health", health)
    app.router.add_get("/stats", report_stats)
    app.on_cleanup.append(close)
    return app


def _with_refusals(handler: Handler, describe: Callable[[Refused], dict[str, object]]) -> Handler:
    """Wrap a handler, so that a refusal becomes a reply with the body that `describe` gives."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            too_large = Refused(413, f"The limit is {MAX_BODY_BYTES} bytes.")
            return small_reply(describe(too_large), too_large.status)
        except Refused as refusal:
            return small_reply(describe(refusal), refusal.status)

    return handle


def _plain_error(refusal: Refused) -> dict[str, object]:
    return {"error": str(refusal)}


def _unavailable(kind: str) -> Handler:
    """Return the handler of a route that needs another kind of model."""

    async def refuse(request: web.Request) -> web.StreamResponse:
        reason = (
            f"{request.path} is for a folder that was saved as {kind}, and this one was not. "
            "Use /predict, or save such a model again by its name, with --model and --save."
        )
        raise Refused(404, reason)

    return refuse
