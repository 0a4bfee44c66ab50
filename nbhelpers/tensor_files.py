"""Checkpoints and example inputs that users bring, read without running any pickled code."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from nbhelpers.errors import BadInput, brief
from nbhelpers.paths import StrPath, existing_file

NESTS = ("state_dict", "model_state_dict", "model", "net")  # where training loops put the weights
WRAPPERS = ("module.", "_orig_mod.", "model.")  # DataParallel, torch.compile and Lightning


def read_tensors(path: StrPath, kind: str) -> Any:
    """Return what a .safetensors, .npy, .npz or `torch.save` file holds."""
    path = existing_file(path, kind)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() in (".npy", ".npz"):
            found = np.load(path)
            return found if isinstance(found, np.ndarray) else dict(found)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm saves its flags
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format has its own errors
        cause = "" if "weights_only" in str(error) else f" ({brief(error, 120)})"
        raise BadInput(
            f"The {kind} {path} is damaged, or holds more than tensors, and loading that could "
            f"run code. Save tensors alone, such as model.state_dict().{cause}"
        ) from None


def load_weights(model: torch.nn.Module, path: StrPath) -> None:
    """Load a checkpoint that has every weight of `model`, and no others."""
    state, wanted = read_tensors(path, "checkpoint"), model.state_dict()
    if isinstance(state, Mapping):
        state = next((state[key] for key in NESTS if isinstance(state.get(key), Mapping)), state)
    if not (isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values()))):
        raise BadInput(f"{path} holds no state dict, by itself or under {', '.join(NESTS)}.")
    for prefix in WRAPPERS * 2:
        if state.keys().isdisjoint(wanted):
            state = {str(key).removeprefix(prefix): value for key, value in state.items()}
    for key in reversed(wanted):
        if key in state and state[key].shape != wanted[key].shape:
            shapes = f"{tuple(state[key].shape)}, and the model's is {tuple(wanted[key].shape)}"
            last = key in list(wanted)[-2:]
            cure = f"Give --num-classes {len(state[key])}" if last else "Name the right model"
            raise BadInput(f"In {path}, {key} has shape {shapes}. {cure}.")
    missing, extra = model.load_state_dict(state, strict=False)
    if missing or extra:
        raise BadInput(
            f"{path} is for another model: it lacks {len(missing)} weights {missing[:2]}, and has "
            f"{len(extra)} others {extra[:2]}. A name in both zoos may need torchvision: in front."
        )
