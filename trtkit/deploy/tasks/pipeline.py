"""What every task does: preprocess, batch, run and label. Saved folders carry a copy."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NotRequired, Protocol, TypeAlias, TypedDict

import numpy as np
import torch
from torch import Tensor

from ...errors import BadInput, WrongAnswer
from ...runtime.input_spec import InputSpec
from ..manifest import Manifest
from .batching import Batching, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

EMBEDDING = "embedding"
TEXT_CLASSIFICATION = "text-classification"
RERANKING = "reranking"
IMAGE_CLASSIFICATION = "image-classification"

Item: TypeAlias = "str | Sequence[str] | bytes | os.PathLike[str] | Image"


class Answer(TypedDict):
    """A classifier's best class for one item, or why there is none."""

    label: str | None
    score: float | None
    error: NotRequired[str]


Predictions = np.ndarray | list[Answer]


class Model(Protocol):
    """What a pipeline runs: a saved folder's `model`."""

    def named(self, /, *args: Tensor) -> dict[str, Tensor]: ...

    def prepare(self, /, *args: Tensor) -> None: ...


@dataclass(slots=True)
class Sample:
    """One item after preprocessing.

    Attributes:
        data: A text's token ids, or an image's pixels.
        length: A text's number of tokens.
        type_ids: For a pair, which text each token is from.
        truncated: Whether the text was past the length limit, and was cut.
        error: Why an image could not be read. It then has no `data`.
    """

    data: Any
    length: int = 1
    type_ids: list[int] | None = None
    truncated: bool = False
    error: str | None = None


@dataclass
class Chunk:
    """The predictions for some consecutive items, and how many of those were truncated."""

    predictions: Predictions
    truncated: int


class Pipeline(ABC):
    """The steps from raw input to an answer, which `predict` and the server share.

    Args:
        model: What runs the tensors.
        manifest: The folder's saved.json.

    Attributes:
        kind: The task.
        output: The name of the model's output that answers it.
        max_length: The most tokens in a text, or None for images.
        batch_size: The most rows of one model call.
        normalized: Whether an embedding has length 1.
    """

    chunk_size: int  # items that are preprocessed and sorted together
    threads: int  # chunks that are preprocessed at once

    def __init__(self, model: Model, manifest: Manifest) -> None:
        self.model = model
        self.task: Manifest = manifest["task"]
        self.kind: str = self.task["kind"]
        self.output: str = self.task["output"]
        self.max_length: int | None = self.task.get("max_length")
        self.normalized: bool = self.task.get("normalized", False)
        self.inputs = [InputSpec.from_json(spec) for spec in manifest["inputs"]]
        self.device = torch.device(manifest["run"]["device"])
        self.on_gpu = self.device.type == "cuda"
        self.batching = Batching(self.inputs[0], self.max_length, self.on_gpu)
        self.batch_size = self.batching.rows

    @abstractmethod
    def preprocess(self, items: Sequence[Item]) -> list[Sample]:
        """Tokenize texts, or decode and resize images. Any thread may call it.

        Raises:
            BadInput: If an item is not of the task's kind.
        """

    @abstractmethod
    def collate(self, samples: Sequence[Sample], shape: Shape) -> list[Tensor]:
        """Return the model's inputs on its device, for exactly `shape.rows` samples."""

    @abstractmethod
    def blank_sample(self) -> Sample:
        """Return a sample that fits every shape."""

    def call(self, samples: Sequence[Sample], shape: Shape) -> dict[str, Tensor]:
        """Run one batch. Spare rows repeat the last sample, since zeros may not be valid."""
        filled = [*samples, *[samples[-1]] * (shape.rows - len(samples))]
        outputs = self.model.named(*self.collate(filled, shape))
        outputs[self.output] = outputs[self.task["model_output"]]
        return {name: output[: len(samples)] for name, output in outputs.items()}

    def run(self, samples: Sequence[Sample], outputs: Sequence[str] = ()) -> dict[str, Any]:
        """Run any number of samples, sorted by length so that little is padding.

        Args:
            samples: From `preprocess`, none of them with an error.
            outputs: The names of further outputs to return.

        Returns:
            Under `self.output`, a float32 array with a row for each sample, in their order. Under
            each further name, a list with an array for each sample.
        """
        lengths = np.array([sample.length for sample in samples])
        order = np.argsort(-lengths, kind="stable")
        by_length = [samples[index] for index in order.tolist()]
        answers = []
        further: dict[str, list[np.ndarray]] = {n: [] for n in outputs if n != self.output}
        for rows, shape in self.batching.plan(lengths[order].tolist()):
            batch = self.call(by_length[rows], shape)
            answers.append(batch[self.output])  # left on the GPU, so that nothing waits for it
            for name, arrays in further.items():
                arrays += self._without_padding(name, batch[name], by_length[rows])

        places = np.argsort(order)
        results: dict[str, Any] = {self.output: np.empty((0, self.task["width"]), np.float32)}
        if answers:
            results[self.output] = torch.cat(answers).float().cpu().numpy()[places]
        for name, arrays in further.items():
            results[name] = [arrays[place] for place in places]
        return results

    def answers(self, logits: np.ndarray) -> list[Answer]:
        """Return each row's best class and its score, after the library's own activation."""
        scores = torch.from_numpy(logits)
        if self.task["activation"] == "softmax":
            scores = scores.softmax(dim=1)
        elif self.task["activation"] == "sigmoid":
            scores = scores.sigmoid()
        labels = self.task["labels"]
        best = zip(logits.argmax(axis=1).tolist(), scores.amax(dim=1).tolist(), strict=True)
        return [{"label": labels[index], "score": score} for index, score in best]

    def warm_up(self) -> None:
        """Meet every shape now, so that no request waits for a compilation."""
        for shape in self.batching.shapes:
            self.model.prepare(*self.collate([self.blank_sample()] * shape.rows, shape))

    def predict(self, items: Iterable[Item]) -> Predictions:
        """Answer every item. `SavedModel.predict` describes the items and the result."""
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise BadInput("predict takes a list. For one item, write predict([item]).")
        chunks = [chunk.predictions for chunk in self.stream(items)]
        if self.kind == EMBEDDING:
            return np.concatenate([self.run([])[self.output], *chunks])
        return [answer for chunk in chunks for answer in chunk]

    def stream(self, items: Iterable[Item]) -> Iterator[Chunk]:
        """Answer items a chunk at a time, in order and in bounded memory.

        Raises:
            BadInput: If an item is not of the task's kind, or is longer than the saved shape.
            WrongAnswer: If the model gives NaN or infinity.
        """
        done = 0
        for samples in self.preprocess_ahead(items):
            truncated = [number for number, sample in enumerate(samples) if sample.truncated]
            if truncated and not self.task["truncates"]:
                raise BadInput(
                    f"Text {done + truncated[0] + 1} is longer than this folder's "
                    f"{self.max_length} tokens, and the model's library would not cut it there. "
                    "Save it again with a --range for input_ids, which sets where texts are cut."
                )
            yield Chunk(self._predictions(samples, done), len(truncated))
            done += len(samples)

    def preprocess_ahead(self, items: Iterable[Item]) -> Iterator[list[Sample]]:
        """Yield each chunk's samples, while threads prepare the next few."""
        pending: deque[Future[list[Sample]]] = deque()
        with ThreadPoolExecutor(self.threads) as pool:
            for chunk in in_chunks(items, self.chunk_size):
                pending.append(pool.submit(self.preprocess, chunk))
                if len(pending) > self.threads:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def _predictions(self, samples: list[Sample], done: int) -> Predictions:
        readable = [number for number, sample in enumerate(samples) if sample.error is None]
        output = self.run([samples[number] for number in readable])[self.output]
        is_finite = np.isfinite(output).all(axis=1)
        if not is_finite.all():
            number = done + readable[is_finite.argmin()] + 1
            raise WrongAnswer(
                f"The model gives NaN or infinity for input {number}. Save it in a wider precision."
            )
        if self.kind == EMBEDDING:
            return output
        answers = iter(self.answers(output))
        return [
            {"label": None, "score": None, "error": sample.error} if sample.error else next(answers)
            for sample in samples
        ]

    def _without_padding(
        self, name: str, output: Tensor, samples: Sequence[Sample]
    ) -> list[np.ndarray]:
        rows = (output.float() if output.is_floating_point() else output).cpu().numpy()
        if name not in self.task["token_outputs"]:
            return list(rows)
        return [row[: sample.length] for row, sample in zip(rows, samples, strict=True)]


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items. The last may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
