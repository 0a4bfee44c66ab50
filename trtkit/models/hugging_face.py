"""A Hugging Face Transformers model, by its id or its folder, and real inputs for it."""

import argparse
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
import transformers

from trtkit import hub
from trtkit.models.chosen import Chosen, at_batch, random_inputs
from trtkit.errors import BadInput, Unavailable, brief
from trtkit.paths import cache_folder, atomic_write
from trtkit.progress import quietly
from trtkit.models.tensor_files import load_weights
from trtkit.models.images import photo_crops

TOKENS = 64
TEXTS = [
    "The engine built in seconds, and every answer was still right.",
    "It crashed twice and then lost my weights.",
    "A clear, patient lesson that I would happily take again. " * 9,
    "Slow, confusing and wrong.",
]


def from_hub(args: argparse.Namespace, side: int) -> Chosen:
    name = args.model
    place = hub.model_folder(name) if name in hub.COURSE_MODELS else hub.local_copy(name)
    where = str(place or Path(name).expanduser())
    transformers.logging.disable_progress_bar()
    try:
        with quietly():
            model = _load(where, args)
    except Exception as error:  # HTTP, file and configuration errors share no base class
        raise Unavailable(f"Transformers could not load {name}. {brief(error)}") from error

    source = f"{name}, a {type(model).__name__}"
    if args.no_pretrained:
        source += ", RANDOM weights"
    if args.weights:
        source += f", {load_weights(model, args.weights)}"
    if steps := _pooling_steps(where):
        model.pooling_steps = torch.nn.Sequential(*steps).float().eval()
        model.register_forward_hook(_add_embedding, with_kwargs=True)
        source += f", with {' and '.join(type(s).__name__ for s in steps)} as sentence_embedding"
    main, pairs = model.main_input_name, "token_type_ids" in dict(args.range or ())

    def inputs(batch: int | None) -> Any:
        if args.input_shape:
            return random_inputs(args, batch, side)
        if main == "pixel_values":
            size = args.image_size or getattr(model.config, "image_size", side)
            crops = map(timm.data.create_transform(size), photo_crops(min(batch or 1, 32)))
            return at_batch({main: torch.stack(list(crops))}, batch)
        if main != "input_ids" or model.config.is_encoder_decoder:
            raise BadInput(f"No inputs are made up for a {type(model).__name__}: give --inputs.")
        if tokenizer is None:
            raise BadInput(f"{name} has no tokenizer that loads: give --inputs.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        options = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
        options["return_token_type_ids"] = pairs
        encoded = tokenizer(TEXTS, TEXTS[::-1] if pairs else None, return_tensors="pt", **options)
        return at_batch(dict(encoded), batch or 1)

    chosen, tokenizer = Chosen(name, source, model, inputs), None
    if main == "input_ids":
        with suppress(Exception), quietly():  # a folder need not hold one
            tokenizer = transformers.AutoTokenizer.from_pretrained(where, trust_remote_code=False)
            text = tokenizer.backend_tokenizer.to_str().encode()
            stored = cache_folder("tokenizers", f"{hashlib.sha256(text).hexdigest()[:16]}.json")
            chosen.tokenizer = atomic_write(stored, text)
            if "token_type_ids" in tokenizer.model_input_names and not (pairs or args.inputs):
                chosen.source += "; for pairs of texts, give token_type_ids a --range"
    return chosen


def _pooling_steps(where: str) -> list[torch.nn.Module]:
    """Return what sentence-transformers runs after the transformer, if the model says to pool."""
    try:
        listed = transformers.utils.cached_file(where, "modules.json")
    except OSError:  # most models have none
        return []
    if not listed or b"Pooling" not in Path(listed).read_bytes():
        return []
    from sentence_transformers import SentenceTransformer  # it takes seconds to import

    try:
        with quietly():
            return list(SentenceTransformer(where, device="cpu"))[1:]
    except Exception as error:  # HTTP, file and configuration errors share no base class
        raise Unavailable(f"The pooling of {where} could not be loaded. {brief(error)}") from error


def _add_embedding(model: Any, args: Any, kwargs: Any, outputs: Any) -> dict[str, Any]:
    tokens = outputs[0]
    mask = kwargs.get("attention_mask", args[1] if args[1:] else torch.ones_like(tokens[..., 0]))
    pooled = model.pooling_steps({"token_embeddings": tokens, "attention_mask": mask})
    return {**outputs, "sentence_embedding": pooled["sentence_embedding"]}


def _load(where: str, args: argparse.Namespace) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        where, trust_remote_code=False, use_pretrained_backbone=False
    )
    config.use_cache = False  # an engine keeps no state
    config.num_labels = args.num_classes or config.num_labels
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
    if _pooling_steps(where):  # sentence-transformers pools the bare encoder's tokens
        kind = transformers.MODEL_MAPPING[type(config)]
    fresh = args.no_pretrained or args.weights
    return (kind(config) if fresh else kind.from_pretrained(where, config=config)).float().eval()
