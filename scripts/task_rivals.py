"""The inputs of benchmark_tasks.py, and each task as a user would run it with its own library."""

import copy
import os
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

from trtkit import hub
from trtkit.deploy.tasks.image import MAX_WORKERS
from trtkit.deploy.tasks.pipeline import EMBEDDING, IMAGE_CLASSIFICATION, RERANKING
from trtkit.models.images import images_in
from trtkit.runtime.reference import without_tf32

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
FAST_TYPE = torch.float16 if ON_GPU else torch.float32
WORKERS = min(os.cpu_count() or 2, MAX_WORKERS) - 1  # as many as `predict` starts


@dataclass
class Rival:
    """A library's own way. Both functions give vectors, or the best class's score.

    Attributes:
        name: The call, in words.
        reference: Answers items in FP32.
        run: Answers items at a batch size, in FP16 on a GPU.
        batch_sizes: Those to try.
    """

    name: str
    reference: Callable[[Sequence[Any]], np.ndarray]
    run: Callable[[Sequence[Any], int], np.ndarray]
    batch_sizes: Sequence[int]


def make_items(kind: str, count: int, images: Path | None) -> dict[str, list[Any]]:
    """Return each job's items. The texts are from Python's manual, which every machine has."""
    if kind == IMAGE_CLASSIFICATION:
        if images is None:
            raise SystemExit("An image model needs --images.")
        return {"JPEG files": list(islice(cycle(images_in(images)), count))}
    manual = "\n\n".join(topics.values())
    paragraphs = sorted({" ".join(part.split()) for part in manual.split("\n\n") if part.strip()})
    pieces = [piece for text in paragraphs for piece in re.split(r"(?<=[.?]) ", text)]
    pieces = [piece for piece in pieces if len(piece) > 20]
    draw = random.Random(1)
    sentences = [f"{number} {draw.choice(pieces)}" for number in range(count)]
    passages = [" ".join(draw.choices(paragraphs, k=draw.randint(1, 6))) for _ in range(count // 2)]
    if kind == RERANKING:
        return {"queries with passages": list(zip(sentences, passages, strict=False))}
    return {"sentences": sentences, "passages": passages}


def library_rival(kind: str, name: str, weights: Path | None) -> Rival:
    """Load a model with its own library."""
    where = str(hub.model_folder(name)) if name in hub.COURSE_MODELS else name
    if kind == IMAGE_CLASSIFICATION:
        model, transform = _hub_classifier(where) if "/" in name else _timm(name, weights)
        return _rival("DataLoader", model, partial(_classify_images, transform), [64])
    from sentence_transformers import CrossEncoder, SentenceTransformer

    sizes = [256, 1024] if ON_GPU else [32]
    if kind == EMBEDDING:
        return _rival("SentenceTransformer.encode", SentenceTransformer(where), _encode, sizes)
    if kind == RERANKING:
        return _rival("CrossEncoder.predict", CrossEncoder(where), _score_pairs, sizes)
    raise SystemExit(f"This script has no rival for {kind}.")


def _rival(
    name: str,
    model: nn.Module,
    answer: Callable[[Any, Sequence[Any], int], Tensor],
    batch_sizes: Sequence[int],
) -> Rival:
    exact = model.to(DEVICE).eval()
    fast = copy.deepcopy(exact).to(FAST_TYPE)

    def reference(items: Sequence[Any]) -> np.ndarray:
        with without_tf32():
            return answer(exact, items, 32).float().cpu().numpy()

    def run(items: Sequence[Any], size: int) -> np.ndarray:
        return answer(fast, items, size).float().cpu().numpy()

    return Rival(name, reference, run, batch_sizes)


def _encode(model: Any, texts: Sequence[str], size: int) -> Tensor:
    return model.encode(texts, batch_size=size, convert_to_tensor=True)


def _score_pairs(model: Any, pairs: Sequence[tuple[str, str]], size: int) -> Tensor:
    return model.predict(pairs, batch_size=size, convert_to_tensor=True)


@torch.inference_mode()
def _classify_images(
    transform: Callable[[Image.Image], Tensor], model: nn.Module, files: Any, size: int
) -> Tensor:
    def load(paths: list[Path]) -> Tensor:
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    loader = DataLoader(files, size, collate_fn=load, num_workers=WORKERS, pin_memory=ON_GPU)
    dtype = next(model.parameters()).dtype
    scores = []
    for pixels in loader:
        output = model(pixels.to(DEVICE, non_blocking=True).to(dtype))
        scores.append(getattr(output, "logits", output).float().softmax(1).amax(1))
    return torch.cat(scores)


def _hub_classifier(where: str) -> tuple[nn.Module, Callable[[Image.Image], Tensor]]:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(where)
    model = AutoModelForImageClassification.from_pretrained(where)
    return model, lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def _timm(name: str, weights: Path | None) -> tuple[nn.Module, Callable[[Image.Image], Tensor]]:
    import timm

    if weights is None:
        repository = timm.models.get_pretrained_cfg(name).hf_hub_id
        weights = hub.model_folder(repository) / "model.safetensors"
    state = timm.models.load_state_dict(str(weights))
    head = timm.models.get_pretrained_cfg(name).classifier
    model = timm.create_model(name, num_classes=len(state[f"{head}.bias"]))
    model.load_state_dict(state)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
