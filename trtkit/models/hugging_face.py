"""A Hugging Face model by its name or its folder, loaded by its own library, with real inputs."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timm.data
import torch
import transformers
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from trtkit import hub
from trtkit.deploy.tasks.image_transforms import Transform
from trtkit.errors import BadInput, NbhelpersError, Unavailable, brief
from trtkit.models import hugging_face_classifiers as classifiers
from trtkit.models import hugging_face_text as text
from trtkit.models.hugging_face_weights import load_checkpoint, require_no_missing
from trtkit.models.images import photo_crops
from trtkit.models.tasks import Task, require_one_for_each
from trtkit.progress import quietly

DEFAULT_IMAGE_SIZE = 224
DIFFERENT_IMAGES = 32  # in an example batch; more rows repeat them


@dataclass
class HubModel:
    """A loaded model, and what its library says about its inputs.

    Attributes:
        module: The model, in FP32.
        description: One line that says what it is.
        make_inputs: Makes real inputs for a batch size, or raises `BadInput`.
        transform: Turns a PIL image into its input.
        tokenizer: Its tokenizer.json.
        task: What it does from raw input, if that is one of the known tasks.
    """

    module: nn.Module
    description: str
    make_inputs: Callable[[int | None], dict[str, Tensor]]
    transform: Transform | None = None
    tokenizer: Path | None = None
    task: Task | None = None


@dataclass(frozen=True)
class _Request:
    """The arguments of `load_hugging_face`, and `where` the model's files are."""

    name: str
    where: str
    pretrained: bool
    weights: Path | None
    num_classes: int | None
    image_size: int | None
    labels: list[str] | None
    pairs: bool
    max_length: int | None


def load_hugging_face(
    name: str,
    *,
    pretrained: bool = True,
    weights: Path | None = None,
    num_classes: int | None = None,
    image_size: int | None = None,
    labels: list[str] | None = None,
    pairs: bool = False,
    max_length: int | None = None,
) -> HubModel:
    """Load a model with sentence-transformers if its files are that library's, else Transformers.

    Args:
        name: Its name on Hugging Face, or its folder.
        pretrained: False gives it random weights.
        weights: A checkpoint of your own.
        num_classes: The size of that checkpoint's head.
        image_size: The side of an image, in place of the processor's.
        labels: A name for each class.
        pairs: Whether token_type_ids is an input, whatever the tokenizer says.
        max_length: Where to cut texts, if that is sooner than the model's own limit.

    Returns:
        The model, with its inputs and its task.

    Raises:
        BadInput: If it lacks weights, or is of a kind that cannot be converted.
        Unavailable: If its library cannot load it.
    """
    local = hub.model_folder(name) if name in hub.COURSE_MODELS else hub.local_copy(name)
    request = _Request(
        name=name,
        where=str(local or Path(name).expanduser()),
        pretrained=pretrained,
        weights=weights,
        num_classes=num_classes,
        image_size=image_size,
        labels=labels,
        pairs=pairs,
        max_length=max_length,
    )
    transformers.logging.disable_progress_bar()
    try:
        with quietly():
            model_type = _sentence_model_type(request.where)
            if model_type:
                return _from_sentence_transformers(request, model_type)
            return _from_transformers(request)
    except NbhelpersError:
        raise
    except Exception as error:  # HTTP, file and configuration errors share no base class
        raise Unavailable(f"Transformers could not load {name}. {brief(error)}") from error


def _sentence_model_type(where: str) -> str | None:
    """Return the sentence-transformers class that a model's files name, if any."""
    if _read_json(where, "modules.json"):
        settings = _read_json(where, "config_sentence_transformers.json")
        return settings.get("model_type", "SentenceTransformer")
    config = _read_json(where, "config.json")
    is_cross_encoder = {"sentence_transformers", "sbert_ce_default_activation_function"} & {*config}
    return "CrossEncoder" if is_cross_encoder else None


def _read_json(where: str, file: str) -> dict[str, str]:
    with suppress(OSError):  # it is not there; a model that is not there is reported on loading
        return json.loads(Path(cached_file(where, file) or "").read_bytes())
    return {}


def _from_sentence_transformers(request: _Request, model_type: str) -> HubModel:
    from trtkit.models import sentence_models  # its library takes seconds to import

    library, weights = sentence_models.load_sentence_model(
        request.where, model_type, request.pretrained, request.weights
    )
    if request.weights:
        _number_the_classes(library[0].auto_model.config)
    module = sentence_models.as_module(library)
    steps = ", ".join(type(step).__name__ for step in library)
    description = _joined(request.name, f"a {model_type} ({steps})", weights)
    names = text.input_names(library.tokenizer, request.pairs)
    limit = _length_limit(request, library.tokenizer, library[0].auto_model.config)
    task = sentence_models.sentence_task(library, module, names, limit, request.labels)
    return _text_model(module, description, library.tokenizer, names, library[0].auto_model, task)


def _from_transformers(request: _Request) -> HubModel:
    model, weights = _load_transformers_model(request)
    description = _joined(request.name, f"a {type(model).__name__}", weights)
    if model.main_input_name == "pixel_values":
        return _image_model(request, model, description)
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        problem = f"No inputs are made up for a {type(model).__name__}"
        return HubModel(model, description, partial(_no_inputs, problem))
    tokenizer = _load_tokenizer(request.where)
    if tokenizer is None:
        problem = f"{request.name} has no tokenizer that loads"
        return HubModel(model, description, partial(_no_inputs, problem))

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    names = text.input_names(tokenizer, request.pairs)
    task = None
    if type(model).__name__.endswith("ForSequenceClassification"):
        limit = _length_limit(request, tokenizer, model.config)
        task = classifiers.text_classifier_task(model, tokenizer, names, limit)
    return _text_model(model, description, tokenizer, names, model, task)


def _load_transformers_model(request: _Request) -> tuple[PreTrainedModel, str]:
    """Return the model that config.json names, and what weights were put in it, in words."""
    config = transformers.AutoConfig.from_pretrained(
        request.where, trust_remote_code=False, use_pretrained_backbone=False
    )
    if config.model_type == "timm_wrapper" and not config.architectures:
        raise BadInput(
            f"{request.name} is a timm model, which Transformers loads without its head. Give its "
            "architecture as --model, with --weights and --num-classes."
        )
    config.use_cache = False  # an engine keeps no state
    config.num_labels = request.num_classes or config.num_labels
    if request.labels:
        config.id2label = dict(enumerate(require_one_for_each(request.labels, config.num_labels)))
    elif request.weights:
        _number_the_classes(config)
    if config.architectures:
        architecture = getattr(transformers, config.architectures[0])
    else:
        architecture = transformers.MODEL_MAPPING[type(config)]

    if request.weights or not request.pretrained:
        model = architecture(config).float().eval()
        weights = load_checkpoint(model, request.weights) if request.weights else "RANDOM weights"
        return model, weights
    model, report = architecture.from_pretrained(
        request.where, config=config, output_loading_info=True
    )
    require_no_missing(report["missing_keys"], request.name)
    return model.float().eval(), ""


def _number_the_classes(config: PretrainedConfig) -> None:
    """Drop the names of the published head's classes, which need not be those of other weights."""
    config.id2label = {number: str(number) for number in range(config.num_labels)}


def _load_tokenizer(where: str) -> PreTrainedTokenizerBase | None:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(where, trust_remote_code=False)
    except Exception:  # a folder need not hold one, and each tokenizer has its own errors
        return None
    # With no files, Transformers makes a tokenizer that knows its special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def _text_model(
    module: nn.Module,
    description: str,
    tokenizer: PreTrainedTokenizerBase,
    names: list[str],
    encoder: PreTrainedModel,
    task: Task | None,
) -> HubModel:
    length = min(text.EXAMPLE_LENGTH, _positions(encoder.config) or text.EXAMPLE_LENGTH)
    return HubModel(
        module,
        description,
        make_inputs=lambda batch: text.example_inputs(tokenizer, names, batch or 1, length),
        tokenizer=text.store_tokenizer(tokenizer, length),
        task=task,
    )


def _image_model(request: _Request, model: PreTrainedModel, description: str) -> HubModel:
    processor = None
    with suppress(OSError):  # a folder need not hold one
        processor = transformers.AutoImageProcessor.from_pretrained(request.where)
    transform = classifiers.processor_transform(processor) if processor else None
    if transform and request.image_size not in (None, transform(photo_crops(1)[0]).shape[-1]):
        transform = None

    task = None
    if transform and "ForImageClassification" in type(model).__name__:
        task = classifiers.image_classifier_task(model, processor, transform)
    size = request.image_size or getattr(model.config, "image_size", DEFAULT_IMAGE_SIZE)
    to_pixels = transform or timm.data.create_transform(size)

    def make_inputs(batch: int | None) -> dict[str, Tensor]:
        crops = photo_crops(min(batch or 1, DIFFERENT_IMAGES))
        pixels = torch.stack([to_pixels(crop) for crop in crops])
        return {"pixel_values": pixels[torch.arange(batch or 1) % len(crops)]}

    return HubModel(model, description, make_inputs, transform=transform, task=task)


def _length_limit(
    request: _Request, tokenizer: PreTrainedTokenizerBase, config: PretrainedConfig
) -> int:
    """Return the least of the user's, the tokenizer's and the model's limits."""
    limits = (request.max_length, tokenizer.model_max_length, _positions(config))
    return min(limit for limit in limits if limit)


def _positions(config: PretrainedConfig) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    return positions if positions and positions > 0 else None  # XLNet says -1 for no limit


def _no_inputs(problem: str, batch: int | None) -> dict[str, Tensor]:
    raise BadInput(f"{problem}: give --inputs.")


def _joined(*parts: str) -> str:
    return ", ".join(part for part in parts if part)
