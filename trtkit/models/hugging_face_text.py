"""A Hugging Face tokenizer: example inputs from it, its file, and the task that it serves."""

import hashlib
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from trtkit.deploy.manifest import Manifest
from trtkit.models.tasks import Reference, Task
from trtkit.paths import atomic_write, cache_folder

EXAMPLE_LENGTH = 64
EXAMPLE_TEXTS = [
    "The engine built in seconds, and every answer was still right.",
    "It crashed twice and then lost my weights.",
    "A clear, patient lesson that I would happily take again. " * 9,
    "Slow, confusing and wrong.",
]
MIN_LENGTH = 2
OPT_ROWS = 32
MAX_ROWS = 128
MAX_TOKENS_IN_A_CALL = 128 * 512
MAX_DEFAULT_LENGTH = 8192


def input_names(tokenizer: PreTrainedTokenizerBase, pairs: bool) -> list[str]:
    """Name every input that the tokenizer gives.

    token_type_ids comes last, where a call may leave it out, unless `pairs` asks for it.
    """
    names = ["input_ids"]
    if pairs:
        names.append("token_type_ids")
    for name in ("attention_mask", "token_type_ids"):
        if name in tokenizer.model_input_names and name not in names:
            names.append(name)
    return names


def example_inputs(
    tokenizer: PreTrainedTokenizerBase, names: list[str], batch: int, length: int
) -> dict[str, Tensor]:
    """Tokenize `batch` real texts. They are pairs if that makes token_type_ids matter."""
    has_types = "token_type_ids" in names
    encoded = tokenizer(
        EXAMPLE_TEXTS,
        EXAMPLE_TEXTS[::-1] if has_types else None,
        padding="max_length",
        max_length=length,
        truncation=True,
        return_token_type_ids=has_types,
        return_tensors="pt",
    )
    rows = torch.arange(batch) % len(EXAMPLE_TEXTS)
    return {name: encoded[name][rows] for name in names}


def store_tokenizer(tokenizer: PreTrainedTokenizerBase, length: int) -> Path | None:
    """Write a tokenizer.json to the cache that pads and truncates as `tokenizer` does.

    Args:
        tokenizer: The model's tokenizer.
        length: What every text is padded to, if the model has no attention mask.

    Returns:
        The file, or None for a tokenizer that has no such form.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    longest = min(tokenizer.model_max_length, MAX_DEFAULT_LENGTH)
    backend.enable_truncation(longest, direction=tokenizer.truncation_side)
    backend.no_padding()
    if tokenizer.pad_token is not None:
        backend.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.pad_token_id,
            pad_type_id=tokenizer.pad_token_type_id,
            pad_token=tokenizer.pad_token,
            length=None if "attention_mask" in tokenizer.model_input_names else length,
        )
    content = backend.to_str().encode()
    name = f"{hashlib.sha256(content).hexdigest()[:16]}.json"
    return atomic_write(cache_folder("tokenizers", name), content)


def text_task(
    kind: str,
    module: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    *,
    names: list[str],
    max_length: int,
    settings: Manifest,
    reference: Reference,
    reference_name: str,
) -> Task | None:
    """Describe a text model's task, or return None if its texts cannot be padded to one length.

    Args:
        kind: The task.
        module: The model.
        tokenizer: Its tokenizer.
        names: The model's inputs.
        max_length: Where texts are cut.
        settings: What is special to this task, for saved.json.
        reference: The library's own call.
        reference_name: That call, in words.
    """
    file = store_tokenizer(tokenizer, EXAMPLE_LENGTH)
    if file is None or "attention_mask" not in names or tokenizer.pad_token_id is None:
        return None
    longest = min(max_length, MAX_DEFAULT_LENGTH)
    rows = min(MAX_ROWS, MAX_TOKENS_IN_A_CALL // longest)
    sizes = [[1, MIN_LENGTH], [min(OPT_ROWS, rows), min(EXAMPLE_LENGTH, longest)], [rows, longest]]
    defaults = {
        "prompt": "",
        "needs_pairs": False,
        "pad_id": tokenizer.pad_token_id,
        "truncation_side": tokenizer.truncation_side,
    }
    return Task(
        kind=kind,
        module=module,
        settings=defaults | settings,
        shapes=dict.fromkeys(names, sizes),
        reference=reference,
        reference_name=reference_name,
        max_length=max_length,
        tokenizer=file,
    )
