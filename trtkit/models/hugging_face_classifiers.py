"""The tasks of Transformers' text and image classifiers, with its pipelines as the reference."""

import json
from collections.abc import Callable

import transformers
from PIL import Image
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedModel, PreTrainedTokenizerBase

from trtkit.deploy.manifest import Manifest
from trtkit.deploy.tasks.image_transforms import Transform, make_transform
from trtkit.deploy.tasks.pipeline import (
    IMAGE_CLASSIFICATION,
    RERANKING,
    TEXT_CLASSIFICATION,
    Answer,
    Item,
)
from trtkit.models.hugging_face_text import text_task
from trtkit.models.task_probes import open_probe
from trtkit.models.tasks import Task, image_shapes, reproduces, scale_and_shift


def text_classifier_task(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, names: list[str], max_length: int
) -> Task | None:
    """Describe a sequence classifier's task. With one score that is no regression, it reranks."""
    if getattr(model.config, "pad_token_id", None) is None:  # a decoder then refuses a batch
        return None

    def reference(item: Item, length: int | None) -> tuple[Tensor, Answer | None]:
        classify = transformers.pipeline(
            "text-classification", model=model, tokenizer=tokenizer, device="cpu"
        )
        text = {"text": item[0], "text_pair": item[1]} if isinstance(item, tuple) else item
        return _with_logits(model, lambda: classify([text], truncation=True, max_length=length))

    is_reranker = model.config.num_labels == 1 and model.config.problem_type != "regression"
    return text_task(
        RERANKING if is_reranker else TEXT_CLASSIFICATION,
        model,
        tokenizer,
        names=names,
        max_length=max_length,
        settings=_labels_and_activation(model),
        reference=reference,
        reference_name="Transformers' pipeline",
    )


def processor_transform(processor: BaseImageProcessor) -> Transform | None:
    """Return an image processor as a function, or None if its size depends on the image's."""
    transform = make_transform(_transform_settings(processor))
    sizes = {transform(Image.new("RGB", size)).shape for size in ((64, 64), (96, 48))}
    return transform if len(sizes) == 1 else None


def image_classifier_task(
    model: PreTrainedModel, processor: BaseImageProcessor, transform: Transform
) -> Task:
    """Describe an image classifier's task. `transform` is `processor_transform(processor)`."""

    def reference(item: Item, _: int | None) -> tuple[Tensor, Answer | None]:
        classify = transformers.pipeline(
            "image-classification", model=model, image_processor=processor, device="cpu"
        )
        return _with_logits(model, lambda: classify(open_probe(item)))

    return Task(
        kind=IMAGE_CLASSIFICATION,
        module=model,
        settings=_preprocessing(processor, transform) | _labels_and_activation(model),
        shapes=image_shapes("pixel_values", transform(Image.new("RGB", (64, 64)))),
        reference=reference,
        reference_name="Transformers' pipeline",
    )


def _preprocessing(processor: BaseImageProcessor, transform: Transform) -> Manifest:
    """Leave normalizing to the model's device, if it is all that follows the resizing."""
    if getattr(processor, "do_rescale", False) and getattr(processor, "do_normalize", False):
        mean = processor.image_mean
        std = processor.image_std
        if isinstance(mean, list | tuple) and isinstance(std, list | tuple):
            in_two_steps = {
                "transform": _transform_settings(processor, do_rescale=False, do_normalize=False),
                "normalize": scale_and_shift(mean, std, processor.rescale_factor),
            }
            if reproduces(in_two_steps, transform):
                return in_two_steps
    return {"transform": _transform_settings(processor), "normalize": None}


def _transform_settings(processor: BaseImageProcessor, **changes: bool) -> Manifest:
    config = json.loads(processor.to_json_string()) | changes
    options = {"class": type(processor).__name__, "config": config}
    return {"library": "transformers", "options": options}


def _labels_and_activation(model: PreTrainedModel) -> Manifest:
    config = model.config
    activation = "softmax"
    if config.problem_type == "regression":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or config.num_labels == 1:
        activation = "sigmoid"
    labels = [config.id2label[number] for number in range(config.num_labels)]
    return {"labels": labels, "activation": activation}


def _with_logits(
    model: PreTrainedModel, classify: Callable[[], list[Answer]]
) -> tuple[Tensor, Answer]:
    """Run a pipeline on one item. Return the logits that it saw, and its best answer."""
    seen = []
    with model.register_forward_hook(lambda _, __, output: seen.append(output.logits[0])):
        best, *_ = classify()
    return seen[0].clone(), best
