"""POST /rerank: order documents by their relevance to a query. Saved folders carry a copy."""

import numpy as np
from aiohttp import web

from .fields import read_count, read_fields, read_texts, require_keys, wants_truncation
from .limits import MAX_TASK_TEXTS
from .refusals import Refused
from .replies import small_reply
from .task_service import TaskService

OPTIONAL_KEYS = ["top_n", "truncate", "model"]  # there is one model, whatever "model" names


class RerankRoute:
    """Serves a reranker.

    Args:
        task: The folder's reranking task.
    """

    def __init__(self, task: TaskService) -> None:
        self._task = task

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Reply with the index and relevance of the `top_n` documents, best first.

        Raises:
            Refused: If a field is wrong, a pair is too long, or the model fails.
        """
        fields = read_fields(await request.read())
        require_keys(fields, ["query", "documents"], OPTIONAL_KEYS)
        query = fields["query"]
        if not isinstance(query, str):
            raise Refused(422, "query must be a string.", "query")
        documents = read_texts(fields, "documents", most=MAX_TASK_TEXTS)
        top_n = read_count(fields, "top_n")

        pairs = [(query, document) for document in documents]
        result = await self._task.run_texts(pairs, truncate=wants_truncation(fields))
        scores = [answer["score"] for answer in self._task.pipeline.answers(result.main)]
        best_first = np.argsort(-np.array(scores), kind="stable").tolist()
        results = [{"index": index, "relevance_score": scores[index]} for index in best_first]
        return small_reply({"results": results[:top_n]})
