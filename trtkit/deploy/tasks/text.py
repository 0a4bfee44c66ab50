"""The pipeline of embedding, text classification and reranking. Saved folders carry a copy."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import TypeGuard

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from ...errors import BadInput
from ..manifest import Manifest
from .batching import Shape
from .pipeline import EMBEDDING, Item, Model, Pipeline, Sample
from .truncation import MAX_CHARACTERS, encode_truncated

CHARACTERS_FOR_A_TOKEN = 8  # seldom more, so a text of more characters is likely to be cut


class TextPipeline(Pipeline):
    """Tokenizes with the model's own tokenizer, and pads on the right.

    Args:
        model: What runs the tensors.
        manifest: The folder's saved.json.
        tokenizer: The content of its tokenizer.json.
    """

    threads = 2  # the tokenizer has threads of its own, but hands its results over in one

    def __init__(self, model: Model, manifest: Manifest, tokenizer: str) -> None:
        super().__init__(model, manifest)
        self.chunk_size = 2048 if self.on_gpu else 512
        self._source = tokenizer
        self._tokenizer = self._load_tokenizer()
        self._tokenizer.enable_truncation(
            self.task["max_length"], direction=self.task["truncation_side"]
        )

    def preprocess(self, items: Sequence[Item]) -> list[Sample]:
        prompt = self.task["prompt"]
        is_plain = not self.task["needs_pairs"]
        texts = [
            prompt + item
            if is_plain and type(item) is str and len(item) <= MAX_CHARACTERS
            else self._text_or_pair(item)
            for item in items
        ]
        try:
            encodings = self._encode(texts)
        except (TypeError, ValueError):
            raise BadInput("A text is not valid Unicode: it holds a lone surrogate.") from None

        # Slices of one array, since a list for each text would keep the garbage collector busy.
        token_ids = _joined(encoding.ids for encoding in encodings)
        samples = []
        start = 0
        for text, encoding in zip(texts, encodings, strict=True):
            length = len(encoding)
            if not length:
                raise BadInput("A text has no tokens, so this model has no answer for it.")
            type_ids = None if type(text) is str else encoding.type_ids
            truncated = length == self.max_length and self._was_truncated(text, encoding)
            samples.append(Sample(token_ids[start : start + length], length, type_ids, truncated))
            start += length
        return samples

    def collate(self, samples: Sequence[Sample], shape: Shape) -> list[Tensor]:
        # One pinned block, so that one copy takes it to the GPU and nothing waits for that.
        block = torch.zeros(len(self.inputs), *shape, dtype=torch.int64, pin_memory=self.on_gpu)
        arrays = dict(zip((spec.name for spec in self.inputs), block.numpy(), strict=True))

        lengths = np.array([sample.length for sample in samples])
        is_token = np.arange(shape.length) < lengths[:, None]  # [rows, length]
        arrays["attention_mask"][:] = is_token
        arrays["input_ids"][:] = self.task["pad_id"]
        arrays["input_ids"][is_token] = np.concatenate([sample.data for sample in samples])
        if "token_type_ids" in arrays and any(sample.type_ids for sample in samples):
            type_ids = (sample.type_ids or [0] * sample.length for sample in samples)
            arrays["token_type_ids"][is_token] = _joined(type_ids)
        return list(block.to(self.device, non_blocking=True))

    def blank_sample(self) -> Sample:
        return Sample(np.array([self.task["pad_id"]]))

    def _load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _whole_tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    def _encode(self, texts: list[str | tuple[str, str]]) -> list[Encoding]:
        """Tokenize in the library's own threads, but for pairs of two long texts."""
        long = CHARACTERS_FOR_A_TOKEN * self.task["max_length"]
        long_pairs = {
            place: text
            for place, text in enumerate(texts)
            if type(text) is tuple and min(map(len, text)) > long
        }
        if not long_pairs:
            return self._tokenizer.encode_batch_fast(texts)
        others = ["" if place in long_pairs else text for place, text in enumerate(texts)]
        encodings = self._tokenizer.encode_batch_fast(others)
        for place, pair in long_pairs.items():
            encodings[place] = encode_truncated(pair, self._whole_tokenizer, self._tokenizer)
        return encodings

    def _was_truncated(self, text: str | tuple[str, str], encoding: Encoding) -> bool:
        """Tell a text that was cut from one that fits exactly."""
        if encoding.overflowing:
            return True
        # Some tokenizers stop reading at the limit, and report no overflow.
        [whole] = self._whole_tokenizer.encode_batch_fast([text])
        return len(whole) > len(encoding)

    def _text_or_pair(self, item: Item) -> str | tuple[str, str]:
        """Return an item as the tokenizer takes it, or say why this task does not take it."""
        prompt = self.task["prompt"]
        if isinstance(item, str):
            if self.task["needs_pairs"]:
                raise BadInput("A reranker scores pairs: give each text its text_pair.")
            _require_within_limit(item)
            return prompt + str(item)
        if not _is_pair(item):
            raise BadInput(f"A text must be a string, or two strings, not {type(item).__name__}.")
        if self.kind == EMBEDDING:
            raise BadInput("An embedding model takes single texts, not pairs.")
        first, second = item
        _require_within_limit(first)
        _require_within_limit(second)
        return prompt + first, second


def _is_pair(item: Item) -> TypeGuard[Sequence[str]]:
    if not isinstance(item, list | tuple):
        return False
    return len(item) == 2 and all(isinstance(text, str) for text in item)


def _require_within_limit(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"A text has {len(text):,} characters. The limit is {MAX_CHARACTERS:,}.")


def _joined(rows: Iterable[list[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), dtype=np.int64)
