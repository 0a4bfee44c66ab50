"""Embedding models and rerankers, as sentence-transformers loads and runs them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from trtkit.deploy.tasks.pipeline import EMBEDDING, RERANKING, TEXT_CLASSIFICATION, Answer, Item
from trtkit.errors import BadInput
from trtkit.models.hugging_face_text import text_task
from trtkit.models.hugging_face_weights import load_in_library_format, require_no_missing
from trtkit.models.tasks import Task, require_one_for_each
from trtkit.models.tensor_files import load_weights

SentenceModel: TypeAlias = SentenceTransformer | CrossEncoder
ACTIVATIONS = {nn.Identity: "none", nn.Sigmoid: "sigmoid"}


class Embedder(nn.Module):
    """A SentenceTransformer's modules, called on tensors: the encoder's outputs, and the vector."""

    def __init__(self, library: SentenceTransformer) -> None:
        super().__init__()
        self.model = library[0].auto_model
        self.steps = nn.Sequential(*list(library)[1:])
        self.truncate_dim = library.truncate_dim
        self.unpooled_tokens = _unpooled_tokens(library)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> dict[str, Tensor]:
        tokens = _token_features(input_ids, attention_mask, token_type_ids)
        outputs = self.model(**tokens)
        pooled = tokens["attention_mask"]
        if self.unpooled_tokens:  # the library's own way branches on values, and cannot be traced
            places = torch.arange(pooled.shape[1], device=pooled.device)
            pooled = pooled * (places >= self.unpooled_tokens)
        features = self.steps(tokens | {"attention_mask": pooled, "token_embeddings": outputs[0]})
        embedding = features["sentence_embedding"]
        if self.truncate_dim:
            embedding = embedding[:, : self.truncate_dim]
        return {**outputs, "sentence_embedding": embedding}


class Scorer(nn.Module):
    """A CrossEncoder of several modules, called on tensors."""

    def __init__(self, library: CrossEncoder) -> None:
        super().__init__()
        self.steps = nn.Sequential(*library)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> dict[str, Tensor]:
        tokens = _token_features(input_ids, attention_mask, token_type_ids)
        return {"logits": self.steps(tokens)["scores"]}


def load_sentence_model(
    where: str, model_type: str, pretrained: bool, weights: Path | None
) -> tuple[SentenceModel, str]:
    """Load a model with sentence-transformers.

    Args:
        where: Its folder or its name.
        model_type: The class that its files name.
        pretrained: False gives its encoder random weights.
        weights: A checkpoint of the encoder, or of the whole model.

    Returns:
        The model, and what weights were put in it, in words.

    Raises:
        BadInput: If it is of a kind that has no task, or lacks weights.
    """
    classes = {"SentenceTransformer": SentenceTransformer, "CrossEncoder": CrossEncoder}
    if model_type not in classes:
        raise BadInput(
            f"{where} is a {model_type}. Of sentence-transformers' models, only a "
            "SentenceTransformer or a CrossEncoder can be converted."
        )
    library = classes[model_type](where, device="cpu").float().eval()
    encoder = getattr(library[0], "auto_model", None)
    if encoder is None or encoder.main_input_name != "input_ids":
        first = type(library[0]).__name__
        raise BadInput(f"{where} starts with a {first} module, not with a text Transformer.")
    encoder.config.use_cache = False  # an engine keeps no state

    if weights:
        return library, _load_checkpoint(library, encoder, weights)
    if not pretrained:
        encoder.load_state_dict(type(encoder)(encoder.config).state_dict())
        return library, "RANDOM weights"
    _require_whole(encoder, where)
    return library, ""


def as_module(library: SentenceModel) -> nn.Module:
    """Return a module that shares the model's weights, and takes the tokenizer's tensors."""
    if isinstance(library, SentenceTransformer):
        return Embedder(library).eval()
    return library[0].auto_model if len(library) == 1 else Scorer(library).eval()


def sentence_task(
    library: SentenceModel,
    module: nn.Module,
    names: list[str],
    max_length: int,
    labels: list[str] | None,
) -> Task | None:
    """Describe an embedding model's or a CrossEncoder's task. `text_task` has the arguments."""
    settings: dict[str, object] = {"prompt": _default_prompt(library)}
    if isinstance(library, SentenceTransformer):

        def reference(item: Item, length: int | None) -> tuple[Tensor, Answer | None]:
            with _cutting_at(library, length):
                return torch.from_numpy(library.encode([item], show_progress_bar=False))[0], None

        kind = EMBEDDING
        reference_name = "SentenceTransformer.encode"
    else:
        activation = ACTIVATIONS.get(type(library.activation_fn))
        if activation is None:
            raise BadInput(
                f"This CrossEncoder's activation is {library.activation_fn}: not supported."
            )
        classes = _class_names(library, labels)

        def reference(item: Item, length: int | None) -> tuple[Tensor, Answer | None]:
            with _cutting_at(library, length):
                options = {"convert_to_tensor": True, "show_progress_bar": False}
                logits = library.predict([item], activation_fn=nn.Identity(), **options).flatten()
                scores = library.predict([item], **options).flatten()
            return logits, {"label": classes[logits.argmax()], "score": scores.max().item()}

        kind = RERANKING if len(classes) == 1 else TEXT_CLASSIFICATION
        reference_name = "CrossEncoder.predict"
        settings |= {"needs_pairs": True, "labels": classes, "activation": activation}
    return text_task(
        kind,
        module,
        library.tokenizer,
        names=names,
        max_length=max_length,
        settings=settings,
        reference=reference,
        reference_name=reference_name,
    )


def _class_names(library: CrossEncoder, labels: list[str] | None) -> list[str]:
    count = library.num_labels
    if labels:
        return require_one_for_each(labels, count)
    stated = library.config.id2label
    if len(stated) != count:
        return [str(number) for number in range(count)]
    return [stated[number] for number in range(count)]


def _require_whole(encoder: PreTrainedModel, where: str) -> None:
    """sentence-transformers does not say what was missing, so ask Transformers."""
    try:
        listing = cached_file(where, "modules.json")
    except OSError:  # a CrossEncoder of one module needs none
        listing = None
    subfolder = json.loads(Path(listing).read_bytes())[0]["path"] if listing else ""
    _, report = type(encoder).from_pretrained(
        where, subfolder=subfolder, config=encoder.config, output_loading_info=True
    )
    missing = set(report["missing_keys"])
    unused = {name for name in missing if name.startswith("pooler.")}
    require_no_missing(missing - unused, where)
    if unused:  # no embedding depends on it, and its output would be noise
        encoder.pooler = None


def _load_checkpoint(library: SentenceModel, encoder: PreTrainedModel, path: Path) -> str:
    """Load the encoder's weights alone only where no later module has any to go with them."""
    has_trained_head = any(list(step.parameters()) for step in list(library)[1:])
    if has_trained_head:
        return load_weights(library, path)
    if load_in_library_format(encoder, path):
        return f"weights from {path}"
    return load_weights(encoder, path)


def _default_prompt(library: SentenceModel) -> str:
    return library.prompts.get(library.default_prompt_name) or ""


def _unpooled_tokens(library: SentenceTransformer) -> int:
    """Return the prompt's length in tokens if the pooling step leaves it out, or else 0."""
    prompt = _default_prompt(library)
    if not prompt or all(getattr(step, "include_prompt", True) for step in library):
        return 0
    return int(library.preprocess(["a"], prompt=prompt)["prompt_length"])


def _token_features(
    input_ids: Tensor, attention_mask: Tensor | None, token_type_ids: Tensor | None
) -> dict[str, Tensor]:
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    features = {"input_ids": input_ids, "attention_mask": mask}
    if token_type_ids is not None:
        features["token_type_ids"] = token_type_ids
    return features


@contextmanager
def _cutting_at(library: SentenceModel, length: int | None) -> Iterator[None]:
    before = library.max_seq_length
    library.max_seq_length = length
    try:
        yield
    finally:
        library.max_seq_length = before
