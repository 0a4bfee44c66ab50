"""Pretrained models: from a local folder if there is one, else from Hugging Face."""

import os
from collections.abc import Sequence
from pathlib import Path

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
_IMAGE_MODEL = (*_WEIGHTS, "preprocessor_config.json")
_SENTENCE_TRANSFORMER = (
    *_TRANSFORMER,
    "tokenizer.json",
    "special_tokens_map.json",
    "vocab.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
# What the course uses: the revision that it was run with (None: never run), and the files.
COURSE_MODELS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "timm/resnet50.a1_in1k": ("767268603ca0cb0bfe326fa87277f19c419566ef", ("model.safetensors",)),
    "timm/resnet18.a1_in1k": ("491b427b45c94c7fb0e78b5474cc919aff584bbf", ("model.safetensors",)),
    DISTILBERT: ("714eb0fa89d2f80546fda750413ed43d93601a13", (*_TRANSFORMER, "vocab.txt")),
    WAV2VEC2: (
        "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
        (*_TRANSFORMER, "preprocessor_config.json", "special_tokens_map.json", "vocab.json"),
    ),
    DETR: ("1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", _IMAGE_MODEL),
    SMOLLM: ("12fd25f77366fa6b3b4b768ec3050bf629380bac", (*_TRANSFORMER, "tokenizer.json")),
    "google/vit-base-patch16-224": ("3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3", _IMAGE_MODEL),
    "sentence-transformers/all-MiniLM-L6-v2": (
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        _SENTENCE_TRANSFORMER,
    ),
    "openai/whisper-base": (
        "e37978b90ca9030d5170a5c07aadb050351a65bb",
        (*_TRANSFORMER, "tokenizer.json", "generation_config.json", "preprocessor_config.json"),
    ),
    WORDPIECE: (
        "cd5ef92a9fb2f889e972770a36d4ed042daf221e",
        ("config.json", "tokenizer_config.json", "vocab.txt"),
    ),
    CITRINET: (None, ("stt_en_citrinet_256_ls.nemo",)),
}

# For any other model: settings, tokenizers and one form of the weights. No code is fetched.
_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja")
_SAFE_WEIGHTS = ("model.safetensors", "model-*.safetensors", "*/model.safetensors", "*.nemo")
_PICKLED_WEIGHTS = "pytorch_model*.bin"
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*", "original/*")


def local_copy(name: str) -> Path | None:
    """Return the folder NBHELPERS_MODELS/NAME, or None if there is no such folder."""
    root = os.environ.get("NBHELPERS_MODELS")
    if not root:
        return None
    folder = Path(root, name).expanduser()
    return folder if folder.is_dir() else None


def model_folder(name: str) -> Path:
    """Return a folder from which a model's own library can load it, downloading it the first time.

    A copy in NBHELPERS_MODELS comes first. The course's models are pinned to a revision.

    Args:
        name: The model's name on Hugging Face.

    Returns:
        The folder, with the weights, the settings and the tokenizer or image processor.

    Raises:
        Unavailable: If the download fails, or the local copy lacks a file.

    Example:
        ```python
        model = AutoModel.from_pretrained(model_folder("intfloat/e5-small-v2"))
        ```
    """
    folder = local_copy(name)
    if folder is None:
        return _cached_copy(name) or download(name)
    missing = _missing_files(name, folder)
    if missing:
        raise Unavailable(
            f"The local copy of {name} in {folder} lacks {', '.join(missing)}. "
            "`nbhelpers fetch` completes the course's models."
        )
    return folder


def download(name: str, into: Path | None = None) -> Path:
    """Download those of a model's files that are not there yet.

    Args:
        name: The model's name on Hugging Face.
        into: A folder to hold them as plain files. By default they go to Hugging Face's cache.

    Returns:
        The folder that holds them.

    Raises:
        Unavailable: If a file cannot be had.
    """
    try:
        if name in COURSE_MODELS:
            revision, files = COURSE_MODELS[name]
            folder = _snapshot(name, files, into, revision)
        else:
            folder = _download_any_model(name, into)
    except Exception as error:  # HTTP, proxy, disk and offline errors share no base class
        raise _unavailable(name, brief(error, 120)) from error
    missing = _missing_files(name, folder)  # with no network, the hub returns whatever it has
    if missing:
        raise _unavailable(name, f"{', '.join(missing)} did not arrive.")
    return folder


def _cached_copy(name: str) -> Path | None:
    """Return a pinned model's folder in Hugging Face's cache if it is whole, with no network."""
    from huggingface_hub import try_to_load_from_cache

    revision, files = COURSE_MODELS.get(name, (None, ()))
    if revision is None:
        return None
    first = try_to_load_from_cache(name, files[0], revision=revision)
    if not isinstance(first, str):
        return None
    folder = Path(first).parent
    return None if _missing_files(name, folder) else folder


def _download_any_model(name: str, into: Path | None) -> Path:
    """Take PyTorch's older weight files only for the parts that have no safetensors."""
    folder = _snapshot(name, [*_SETTINGS, *_SAFE_WEIGHTS], into)
    parts = {folder} | {config.parent for config in folder.glob("*/config.json")}
    pickled = [
        (part.relative_to(folder) / _PICKLED_WEIGHTS).as_posix()
        for part in sorted(parts)
        if not _has_weights(part)
    ]
    return _snapshot(name, pickled, into) if pickled else folder


def _snapshot(
    name: str, patterns: Sequence[str], into: Path | None, revision: str | None = None
) -> Path:
    from huggingface_hub import snapshot_download

    with quietly():
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=list(_OTHER_RUNTIMES),
            local_dir=into,
            tqdm_class=Bar,
        )
    return Path(folder)


def _has_weights(folder: Path) -> bool:
    patterns = ("model*.safetensors", "*.nemo", _PICKLED_WEIGHTS)
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _missing_files(name: str, folder: Path) -> list[str]:
    if name not in COURSE_MODELS:
        return [] if _has_weights(folder) else ["model.safetensors"]
    _, files = COURSE_MODELS[name]
    return [file for file in files if not (folder / file).is_file()]


def _unavailable(name: str, cause: str) -> Unavailable:
    files = ", ".join(COURSE_MODELS[name][1]) if name in COURSE_MODELS else "its files"
    return Unavailable(
        f"{name} could not be downloaded. To use a local copy, put {files} in "
        f"FOLDER/{name}/ and set NBHELPERS_MODELS=FOLDER. ({cause})"
    )
