"""Telling from a model's name which loader it needs. This module does not import PyTorch."""

from pathlib import Path
from typing import Literal

Kind = Literal["onnx", "pt2", "tensors", "zoo", "hugging_face", "factory", "toy"]
TENSOR_FILES = (".pt", ".pth", ".npy", ".npz", ".safetensors")


def kind_of(name: str | Path) -> Kind:
    """Say what a name stands for.

    Args:
        name: A model's name, as `load_model` takes it, or the path of a file of tensors.

    Returns:
        "onnx", "pt2" or "tensors" for a file, "zoo" for timm and torchvision, "hugging_face" for
        an id or a folder, and "factory" for package.module:function.
    """
    name = str(name)
    if name.lower().endswith(".onnx"):
        return "onnx"
    if name.lower().endswith(".pt2"):
        return "pt2"
    if name.lower().endswith(TENSOR_FILES):
        return "tensors"
    if name.startswith(("timm:", "timm/", "torchvision:")):
        return "zoo"
    if "/" in name or (Path(name).expanduser() / "config.json").is_file():
        return "hugging_face"
    return "factory" if ":" in name else "zoo"
