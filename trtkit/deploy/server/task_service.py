"""From a request's texts or image to a task's outputs. Saved folders carry a copy."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ...errors import BadInput
from ..tasks.pipeline import IMAGE_CLASSIFICATION, Pipeline, Sample
from .fields import Text
from .limits import MAX_REQUEST_CHARACTERS, MAX_TASK_CHARACTERS, MAX_TASK_WAITING, MAX_WAITING
from .refusals import NOT_FINITE, Refused
from .task_batcher import TaskBatcher
from .workers import run_in

# A request is tokenized in chunks of this size, so that others get a thread in between.
CHUNK_TEXTS = 256
CHUNK_CHARACTERS = 200_000


@dataclass
class TaskResult:
    """What the model gave for one request.

    Attributes:
        main: The task's own output, [N, D] in FP32, and finite.
        others: Each further output that was asked for, as N arrays.
        samples: The N preprocessed inputs.
    """

    main: np.ndarray
    others: dict[str, list[np.ndarray]]
    samples: list[Sample]


class TaskService:
    """Admits, preprocesses and runs the requests of every route that takes raw input.

    Args:
        pipeline: The folder's pipeline, which `predict` uses too.
        batcher: The queue in front of it.
        readers: The threads that preprocess.
    """

    def __init__(self, pipeline: Pipeline, batcher: TaskBatcher, readers: Executor) -> None:
        self.pipeline = pipeline
        self.takes_images = pipeline.kind == IMAGE_CLASSIFICATION
        self._batcher = batcher
        self._readers = readers
        self._waiting = 0  # samples, from their admission to their answer

    async def run_texts(
        self, texts: Sequence[Text], *, truncate: bool, outputs: tuple[str, ...] = ()
    ) -> TaskResult:
        """Answer texts, or pairs of them.

        Args:
            texts: At least one.
            truncate: Whether a text past the length limit is cut, as the model's library cuts it.
            outputs: The outputs that are wanted beside the task's own.

        Returns:
            The outputs, in the order of `texts`.

        Raises:
            Refused: With 413 for a text that is too long, 422 for one that the model cannot
                take, 500 if the model is broken, or 503 if the queue is full.
        """
        chunks = _in_chunks(texts)
        with self._admitted(len(texts), most=MAX_TASK_WAITING):
            samples: list[Sample] = []
            for chunk in chunks:
                tokenized = await self._preprocess(chunk)
                if not truncate:
                    self._refuse_truncated(tokenized, first_index=len(samples))
                samples += tokenized
            return await self._run(samples, outputs)

    async def run_image(self, content: bytes) -> TaskResult:
        """Answer one image.

        Args:
            content: The bytes of its file.

        Returns:
            Outputs of one row.

        Raises:
            Refused: With 422 if it cannot be read, 500 if the model is broken, or 503 if the
                queue is full.
        """
        with self._admitted(1, most=MAX_WAITING):
            (sample,) = await self._preprocess([content])
            if sample.error is not None:
                raise Refused(422, f"The image cannot be read: {sample.error}")
            return await self._run([sample], outputs=())

    @contextmanager
    def _admitted(self, count: int, most: int) -> Iterator[None]:
        if self._waiting + count > most:
            raise Refused(503, f"The queue holds at most {most} inputs. Try again later.")
        self._waiting += count
        try:
            yield
        finally:
            self._waiting -= count

    async def _preprocess(self, items: Sequence[Text | bytes]) -> list[Sample]:
        try:
            return await run_in(self._readers, self.pipeline.preprocess, items)
        except BadInput as error:
            raise Refused(422, str(error)) from None

    def _refuse_truncated(self, samples: list[Sample], first_index: int) -> None:
        for index, sample in enumerate(samples, first_index):
            if sample.truncated:
                reason = (
                    f"The text at index {index} has too many tokens. "
                    f'The limit is {self.pipeline.max_length}. Send "truncate": true to cut it.'
                )
                raise Refused(413, reason)

    async def _run(self, samples: list[Sample], outputs: tuple[str, ...]) -> TaskResult:
        parts = await self._batcher.ask(samples, outputs)
        main = np.concatenate([part[self.pipeline.output] for part in parts])
        if not np.isfinite(main).all():
            raise Refused(422, NOT_FINITE)
        others = {name: [row for part in parts for row in part[name]] for name in outputs}
        return TaskResult(main=main, others=others, samples=samples)


def _in_chunks(texts: Sequence[Text]) -> list[Sequence[Text]]:
    """Split a request into chunks that are quick to tokenize, or refuse it for its size."""
    sizes = [len(text) if isinstance(text, str) else len(text[0]) + len(text[1]) for text in texts]
    longest = max(sizes)
    if longest > MAX_TASK_CHARACTERS:
        reason = f"A text has {longest} characters. The limit is {MAX_TASK_CHARACTERS}."
        raise Refused(413, reason)
    total = sum(sizes)
    if total > MAX_REQUEST_CHARACTERS:
        reason = f"The texts have {total} characters in all. The limit is {MAX_REQUEST_CHARACTERS}."
        raise Refused(413, reason)

    chunks = []
    start = 0
    characters = 0
    for end, size in enumerate(sizes, 1):
        characters += size
        is_full = characters >= CHUNK_CHARACTERS or end - start == CHUNK_TEXTS
        if is_full or end == len(texts):
            chunks.append(texts[start:end])
            start = end
            characters = 0
    return chunks
