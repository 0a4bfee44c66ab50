"""Text for a folder that has a tokenizer.json but no task. Saved folders carry a copy."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..manifest import TOKENIZER
from ..tasks.truncation import encode_truncated
from .limits import MAX_CHARACTERS
from .padding import Padding
from .refusals import NOT_A_TEXT, Refused, explained
from .tensor_model import Arrays, TensorModel

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# The attribute of an Encoding that holds each of a model's inputs.
TOKEN_INPUTS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}


def load_tokenizer(folder: Path, input_names: set[str]) -> Tokenizer | None:
    """Load a folder's tokenizer.

    Args:
        folder: The saved folder.
        input_names: The model's inputs.

    Returns:
        The tokenizer, or None if there is none or it cannot supply every input.

    Raises:
        BadInput: If the file cannot be read, or `tokenizers` is not installed.
    """
    path = folder / TOKENIZER
    if not path.exists() or not input_names <= set(TOKEN_INPUTS):
        return None
    with explained("tokenizer.json cannot be read"):
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(path))


def declared_padding(tokenizer: Tokenizer | None) -> Padding:
    """Return the padding that `tokenizer` states, or else zeros on the right."""
    if tokenizer is None or tokenizer.padding is None:
        return Padding()
    return Padding(
        token_id=tokenizer.padding["pad_id"],
        type_id=tokenizer.padding["pad_type_id"],
        on_the_left=tokenizer.padding["direction"] == "left",
        is_declared=True,
    )


class TextEncoder:
    """Turns a text, or a pair, into a tensor request.

    Args:
        tokenizer: The folder's tokenizer. The encoder takes it over, and changes its settings.
        model: The model, whose saved range sets the length limit.
    """

    def __init__(self, tokenizer: Tokenizer, model: TensorModel) -> None:
        self._model = model
        self._fixed_length = _needed_fixed_length(tokenizer, model)
        self._max_length = self._fixed_length or model.max_shape[-1]
        self._cut_from = (tokenizer.truncation or {}).get("direction", "right")

        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._whole = tokenizer
        self._truncating = type(tokenizer).from_str(tokenizer.to_str())
        self._truncating.enable_truncation(self._max_length, direction=self._cut_from)

        marks_pairs = any(tokenizer.encode("a", "b").type_ids)
        self._takes_pairs = "token_type_ids" in model.inputs or not marks_pairs

    def encode(self, item: str | tuple[str, str], truncate: bool) -> Arrays:
        """Tokenize one text or pair.

        Args:
            item: The text, or the pair.
            truncate: Whether to cut a text that is too long, as the tokenizer would.

        Returns:
            An array of one row for each of the model's inputs.

        Raises:
            Refused: With 413 if it is too long. With 422 if it is not valid Unicode, or is a pair
                that the model cannot tell apart.
        """
        texts = [item] if isinstance(item, str) else list(item)
        if len(texts) == 2 and not self._takes_pairs:
            reason = "This folder has no token_type_ids, which a pair needs. Save it again."
            raise Refused(422, reason)
        texts = [self._limit_characters(text, truncate) for text in texts]
        try:
            tokens = self._whole.encode(texts[0], pair=texts[1] if len(texts) == 2 else None)
        except (KeyError, TypeError, ValueError):
            raise Refused(422, NOT_A_TEXT) from None

        if len(tokens) > self._max_length:
            if not truncate:
                reason = f"The text has {len(tokens)} tokens. The limit is {self._max_length}."
                raise Refused(413, reason)
            tokens = encode_truncated(texts, self._whole, self._truncating)
        if self._fixed_length:
            padding = self._model.padding
            tokens.pad(
                self._fixed_length,
                direction="left" if padding.on_the_left else "right",
                pad_id=padding.token_id,
                pad_type_id=padding.type_id,
            )
        return [
            np.array([getattr(tokens, TOKEN_INPUTS[name])], example.dtype)
            for name, example in zip(self._model.inputs, self._model.example, strict=True)
        ]

    def _limit_characters(self, text: str, truncate: bool) -> str:
        if len(text) <= MAX_CHARACTERS:
            return text
        if not truncate:
            reason = f"The text has {len(text)} characters. The limit is {MAX_CHARACTERS}."
            raise Refused(413, reason)
        if self._cut_from == "left":
            return text[-MAX_CHARACTERS:]
        return text[:MAX_CHARACTERS]


def _needed_fixed_length(tokenizer: Tokenizer, model: TensorModel) -> int | None:
    """Return the one length to which the tokenizer pads, if the model needs it.

    Many a tokenizer.json holds the length of its last call. A model with a mask and a dynamic
    token axis has no use for that.
    """
    if tokenizer.padding is None or model.has_several_lengths:
        return None
    length = tokenizer.padding["length"]
    if length is None or not model.min_shape[-1] <= length <= model.max_shape[-1]:
        return None
    return int(length)
