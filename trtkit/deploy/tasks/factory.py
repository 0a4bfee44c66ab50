"""Making the pipeline that a saved folder's task needs. Saved folders carry a copy."""

from pathlib import Path

from ..manifest import TOKENIZER, Manifest
from .pipeline import IMAGE_CLASSIFICATION, Model, Pipeline


def read_tokenizer(folder: Path, manifest: Manifest) -> str:
    """Return the content of tokenizer.json if the folder's task is a text one, or else ""."""
    if "task" not in manifest or manifest["task"]["kind"] == IMAGE_CLASSIFICATION:
        return ""
    return (folder / TOKENIZER).read_text(encoding="utf-8")


def make_pipeline(model: Model, manifest: Manifest, tokenizer: str) -> Pipeline | None:
    """Return the pipeline of the manifest's task, or None if it has none."""
    if "task" not in manifest:
        return None
    # Each is imported late, since a folder's requirements hold only its own task's libraries.
    if manifest["task"]["kind"] == IMAGE_CLASSIFICATION:
        from .image import ImagePipeline

        return ImagePipeline(model, manifest)
    from .text import TextPipeline

    return TextPipeline(model, manifest, tokenizer)
