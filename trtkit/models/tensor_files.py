"""Checkpoints and example inputs that users bring, read without running any pickled code."""

import argparse
import re
import textwrap
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trtkit.errors import BadInput, brief
from trtkit.paths import StrPath, existing_file

WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a weight's name
# Where training loops put the weights. These win over other copies, such as an EMA or a teacher.
USUAL_PLACES = {"state_dict", "model_state_dict", "model", "net"}


class _Skipped:
    """Stands in for each pickled class or function, so that none is imported or run."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


class _SkippedDict:
    """The same for a kind of dict, which PyTorch fills only if it is a plain one."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_tensors(path: StrPath, kind: str, skip_objects: bool = False) -> Any:
    """Return what a .safetensors, .npy, .npz or `torch.save` file holds."""
    path = existing_file(path, kind)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() in (".npy", ".npz"):
            found = np.load(path)
            return found if isinstance(found, np.ndarray) else dict(found)
        allowed: list[Any] = [argparse.Namespace]  # timm saves its flags
        if skip_objects and zipfile.is_zipfile(path):
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
                allowed.append((_SkippedDict if name.lower().endswith("dict") else _Skipped, name))
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format has its own errors
        cause = "" if "weights_only" in str(error) else f" ({brief(error, 120)})"
        raise BadInput(
            f"The {kind} {path} is damaged, or holds more than tensors, and loading that could "
            f"run code. Save tensors alone, such as model.state_dict().{cause}"
        ) from None


def load_weights(model: torch.nn.Module, path: StrPath) -> str:
    """Load a checkpoint that has every weight of `model`, and say what else was passed over."""
    found = dict(_tensors_by_name(read_tensors(path, "checkpoint", skip_objects=True)))
    if not found:
        raise BadInput(
            f"{path} holds no state dict, and loading anything else could run code. "
            "Save model.state_dict()."
        )
    wanted = model.state_dict()
    own_names = {_unwrapped(key): key for key in wanted}
    prefix = _prefix_of_the_model(found, own_names, path)
    parts = {re.sub(r"\d+", "", name.partition(".")[0]) for name in own_names}
    state, passed_over = {}, []
    for name, tensor in found.items():
        key = name.removeprefix(prefix)
        part = key.partition(".")[0]
        # layer5 beside layer4 shows a larger model, whereas a criterion is no part of the model.
        if name.startswith(prefix) and (hasattr(model, part) or re.sub(r"\d+", "", part) in parts):
            state[own_names.get(key, key)] = tensor
        else:
            passed_over.append(key.removeprefix("state_dict.").partition(".")[0])
    for key in reversed(wanted):
        if key in state and state[key].shape != wanted[key].shape:
            shapes = f"{tuple(state[key].shape)}, and the model's is {tuple(wanted[key].shape)}"
            last = key in list(wanted)[-2:]
            hint = f"Give --num-classes {len(state[key])}" if last else "Name the right model"
            raise BadInput(f"In {path}, {key} has shape {shapes}. {hint}.")
    missing, extra = model.load_state_dict(state, strict=False)
    if missing or extra:
        raise BadInput(
            f"{path} is for another model: it lacks {len(missing)} weights {missing[:2]}, and has "
            f"{len(extra)} others {extra[:2]}. A name in both zoos may need torchvision: in front."
        )
    others = textwrap.shorten(", ".join(dict.fromkeys(passed_over)), 200)
    return f"weights from {path}" + (f" (passed over: {others})" if others else "")


def _tensors_by_name(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors of nested dicts, with their keys joined by dots."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors_by_name(item, f"{name}.{key}" if name else str(key))
    elif name and torch.is_tensor(value):
        yield _unwrapped(name), value


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _prefix_of_the_model(found: Mapping[str, Any], wanted: Mapping[str, Any], path: StrPath) -> str:
    """Return the start, such as "state_dict.net.", under which most of the weights are found."""
    counts: Counter[str] = Counter()
    for name in found:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if name[start:] in wanted)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    trained = [prefix for prefix in best if not re.search(r"(?i)(\b|_)(ema|swa)(\b|_)", prefix)]
    usual = [prefix for prefix in trained if set(prefix.split(".")[:-1]) <= USUAL_PLACES]
    choices = usual[:1] or trained or best or [""]
    if len(choices) > 1:
        raise BadInput(f"{path} holds several such models, under {choices}. Save one by itself.")
    return choices[0]
