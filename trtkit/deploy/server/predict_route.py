"""POST /predict: tensors, texts or an image. Saved folders carry a copy."""

from aiohttp import web

from ..tasks.pipeline import EMBEDDING
from .batcher import Batcher
from .fields import Fields, has_keys, read_fields, read_texts_or_pairs, wants_truncation
from .limits import MAX_TASK_TEXTS, MAX_TEXTS
from .refusals import Refused
from .replies import json_reply
from .task_service import TaskResult, TaskService
from .tensor_model import Arrays
from .tensor_requests import check_shapes, is_tensor_request, read_tensors
from .tokenizing import TextEncoder
from .workers import Workers, run_in

LARGE_BODY_BYTES = 16_000  # converting or tokenizing more than this is worth a thread


class PredictRoute:
    """Answers whichever kinds of request the folder takes.

    Args:
        batcher: The queue of tensor requests.
        workers: The server's threads.
        task: The folder's task, if it has one.
        encoder: Its tokenizer, if it has one and no task.
    """

    def __init__(
        self,
        batcher: Batcher,
        workers: Workers,
        task: TaskService | None,
        encoder: TextEncoder | None,
    ) -> None:
        self._batcher = batcher
        self._model = batcher.model
        self._workers = workers
        self._task = task
        self._encoder = encoder

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Reply to one request.

        Raises:
            Refused: If the request does not fit the model, or the model fails on it.
        """
        body = await request.read()
        if request.headers.get("Content-Type", "").lower().startswith("image/"):
            content = await self._answer_image(body)
        else:
            content = await self._answer_json(body)
        return await json_reply(request, content, self._workers.writer)

    async def _answer_image(self, body: bytes) -> dict[str, object]:
        if self._task is None or not self._task.takes_images:
            raise Refused(422, f"This folder takes no image files. {self._usage()}")
        return _task_reply(self._task, await self._task.run_image(body))

    async def _answer_json(self, body: bytes) -> dict[str, object]:
        fields = read_fields(body)
        has_text = has_keys(fields, ["text"], optional=["text_pair", "truncate", "outputs"])
        if has_text and self._task is not None and not self._task.takes_images:
            return await self._answer_task_texts(self._task, fields)

        if len(body) > LARGE_BODY_BYTES:
            requests = await run_in(self._workers.readers, self._as_tensor_requests, fields)
        else:
            requests = self._as_tensor_requests(fields)
        answers = await self._batcher.ask(requests)
        if len(answers) == 1:
            return dict(answers[0])
        # Each text ran as a request of one row, and their lengths may differ.
        return {name: [answer[name][0] for answer in answers] for name in self._model.outputs}

    def _as_tensor_requests(self, fields: Fields) -> list[Arrays]:
        """Return one request for a body of tensors, or one for each text."""
        if self._encoder and has_keys(fields, ["text"], optional=["text_pair", "truncate"]):
            texts = read_texts_or_pairs(fields, most=MAX_TEXTS if self._model.has_rows else 1)
            truncate = wants_truncation(fields)
            requests = [self._encoder.encode(text, truncate) for text in texts]
            for arrays in requests:
                check_shapes(arrays, self._model)
            return requests
        if is_tensor_request(fields, self._model):
            return [read_tensors(fields, self._model)]
        raise Refused(422, self._usage())

    async def _answer_task_texts(self, task: TaskService, fields: Fields) -> dict[str, object]:
        wanted = fields.get("outputs", [])
        further = [name for name in self._model.outputs if name != task.pipeline.output]
        names = [task.pipeline.output, *further]
        if not isinstance(wanted, list) or any(name not in names for name in wanted):
            raise Refused(422, f"outputs must be a list of names from {names}.", "outputs")
        others = tuple(name for name in further if name in wanted)
        texts = read_texts_or_pairs(fields, most=MAX_TEXTS if others else MAX_TASK_TEXTS)
        result = await task.run_texts(texts, truncate=wants_truncation(fields), outputs=others)
        return _task_reply(task, result)

    def _usage(self) -> str:
        tensors = f"Send a JSON object with the keys {list(self._model.inputs)}"
        if self._task is not None and self._task.takes_images:
            return f"{tensors}, or an image file with a Content-Type such as image/jpeg."
        if self._task is not None or self._encoder is not None:
            return f"{tensors}, or ['text']."
        return f"{tensors}."


def _task_reply(task: TaskService, result: TaskResult) -> dict[str, object]:
    """Return the task's output and its answer, each as a list with an entry for each input."""
    reply: dict[str, object] = {task.pipeline.output: result.main}
    if task.pipeline.kind != EMBEDDING:
        answers = task.pipeline.answers(result.main)
        reply["label"] = [answer["label"] for answer in answers]
        reply["score"] = [answer["score"] for answer in answers]
    reply.update(result.others)
    return reply
