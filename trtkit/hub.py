"""Pretrained models: from a local folder if there is one, else from Hugging Face."""

import os
from pathlib import Path
from typing import Any

from trtkit.errors import Unavailable, brief
from trtkit.progress import Bar, quietly

CITRINET = "nvidia/stt_en_citrinet_256_ls"
"""The Hugging Face name of the pretrained CitriNet-256."""
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
"""The Hugging Face name of the course's text classifier, for `model_folder`."""
DETR = "facebook/detr-resnet-50"
"""The Hugging Face name of the course's object detector, for `model_folder`."""
WORDPIECE = "google-bert/bert-base-cased"  # NeMo starts every WordPiece tokenizer from it
WAV2VEC2 = "facebook/wav2vec2-base-960h"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WEIGHTS = ("config.json", "model.safetensors")
_TRANSFORMER = (*_WEIGHTS, "tokenizer_config.json")
# What the course uses: the revision that it was run with (None: never run), and the files.
COURSE_MODELS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "timm/resnet50.a1_in1k": ("767268603ca0cb0bfe326fa87277f19c419566ef", ("model.safetensors",)),
    "timm/resnet18.a1_in1k": ("491b427b45c94c7fb0e78b5474cc919aff584bbf", ("model.safetensors",)),
    DISTILBERT: ("714eb0fa89d2f80546fda750413ed43d93601a13", (*_TRANSFORMER, "vocab.txt")),
    WAV2VEC2: (
        "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
        (*_TRANSFORMER, "preprocessor_config.json", "special_tokens_map.json", "vocab.json"),
    ),
    DETR: ("1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", _WEIGHTS),
    SMOLLM: ("12fd25f77366fa6b3b4b768ec3050bf629380bac", (*_TRANSFORMER, "tokenizer.json")),
    "google/vit-base-patch16-224": ("3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3", _WEIGHTS),
    "sentence-transformers/all-MiniLM-L6-v2": (
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        (*_TRANSFORMER, "tokenizer.json", "modules.json", "1_Pooling/config.json"),
    ),
    WORDPIECE: (
        "cd5ef92a9fb2f889e972770a36d4ed042daf221e",
        ("config.json", "tokenizer_config.json", "vocab.txt"),
    ),
    CITRINET: (None, ("stt_en_citrinet_256_ls.nemo",)),
}
_ANY_MODEL = None, ("model.safetensors",)


def local_copy(name: str) -> Path | None:
    """Return the folder NBHELPERS_MODELS/NAME, if it exists."""
    root = os.environ.get("NBHELPERS_MODELS")
    folder = Path(root, name).expanduser() if root else None
    return folder if folder and folder.is_dir() else None


def model_folder(name: str) -> Path:
    """Return a folder that holds a model's files, downloading them the first time."""
    _, files = COURSE_MODELS.get(name, _ANY_MODEL)
    if folder := local_copy(name):
        if missing := [file for file in files if not (folder / file).is_file()]:
            raise Unavailable(f"The local copy of {name} in {folder} lacks {', '.join(missing)}.")
        return folder
    return download(name)


def download(name: str) -> Path:
    """Return the model's folder in Hugging Face's own cache."""
    from huggingface_hub import hf_hub_download

    revision, files = COURSE_MODELS.get(name, _ANY_MODEL)
    try:
        with quietly():
            options: Any = {"revision": revision, "tqdm_class": Bar}
            paths = [hf_hub_download(name, file, **options) for file in files]
    except Exception as error:  # HTTP, proxy, disk and offline errors share no base class
        raise Unavailable(
            f"{name} could not be downloaded. To use a local copy, put {', '.join(files)} in "
            f"FOLDER/{name}/ and set NBHELPERS_MODELS=FOLDER. ({brief(error, 120)})"
        ) from error
    return Path(paths[0]).parent
