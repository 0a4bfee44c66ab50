"""Checkpoints and example inputs that users bring, read without running any pickled code."""

import argparse
import re
import textwrap
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from trtkit.errors import BadInput, brief
from trtkit.paths import StrPath, existing_file

WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a weight's name
# Where training loops put the weights. These win over other copies, such as a teacher.
USUAL_PLACES = {"state_dict", "model_state_dict", "model", "net"}
AVERAGED = re.compile(r"(\b|_)(ema|swa)(\b|_)", re.IGNORECASE)
# The parts of a checkpoint that play no part in inference.
TRAINING_ONLY = re.compile(
    r"(\b|_)(criterion|loss|losses|class_weights?|metrics?|optimizers?|teacher|ema|swa)(\b|_)",
    re.IGNORECASE,
)


class _Skipped:
    """Stands in for each pickled class or function, so that none is imported or run."""

    def __new__(cls, *arguments: object) -> "_Skipped":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _SkippedDict:
    """The same for a kind of dict, which PyTorch fills only if it is a plain one."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


@dataclass(frozen=True)
class _Entry:
    """A tensor in a checkpoint. `holder` is the path of the dict that it is in."""

    tensor: torch.Tensor
    holder: str


def read_tensors(path: StrPath, kind: str, skip_objects: bool = False) -> Any:
    """Read a .safetensors, .npy, .npz or `torch.save` file.

    Args:
        path: The file.
        kind: What an error calls it, such as "checkpoint".
        skip_objects: Whether pickled objects become placeholders, and not an error.

    Returns:
        What it holds: tensors or arrays, alone or in containers.

    Raises:
        BadInput: If it is missing or damaged, or loading it could run code.
    """
    path = existing_file(path, kind)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() in (".npy", ".npz"):
            arrays = np.load(path)
            return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
        return _unpickle(path, skip_objects=skip_objects)
    except Exception as error:  # each format has its own errors
        cause = "" if "weights_only" in str(error) else f" ({brief(error, 120)})"
        raise BadInput(
            f"The {kind} {path} is damaged, or holds more than tensors, and loading that could "
            f"run code. Save tensors alone, such as model.state_dict().{cause}"
        ) from None


def _unpickle(path: Path, *, skip_objects: bool) -> object:
    placeholders: list[tuple[type, str]] = []
    if skip_objects and zipfile.is_zipfile(path):
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
            is_a_dict = name.lower().endswith("dict")
            placeholders.append((_SkippedDict if is_a_dict else _Skipped, name))
    # timm saves its flags, as a Namespace.
    with torch.serialization.safe_globals([argparse.Namespace, *placeholders]):
        return torch.load(path, map_location="cpu", weights_only=True)


def load_weights(
    model: torch.nn.Module, path: StrPath, *, training_only: Sequence[str] = ()
) -> str:
    """Load a checkpoint that has every weight of a model, and no layer that the model lacks.

    The weights may be under any prefix. A tied weight need be there only once. A loss, an
    optimizer, an EMA and buffers that the model makes for itself are passed over.

    Args:
        model: The model, which is changed.
        path: A safetensors file, a state dict, or a training checkpoint with one inside.
        training_only: The names of further parts to pass over, such as auxiliary heads.

    Returns:
        Words for the user that name the file, and what was passed over.

    Raises:
        BadInput: If the checkpoint is for another model, or holds unlike copies of this one.
    """
    entries = dict(_entries(read_tensors(path, "checkpoint", skip_objects=True)))
    if not entries:
        raise BadInput(
            f"{path} holds no state dict, and loading anything else could run code. "
            "Save model.state_dict()."
        )
    own_keys = {_unwrapped(key): key for key in model.state_dict()}
    copies = _prefixes_of_copies(entries, own_keys)
    prefix = _choose_copy(copies, entries, own_keys, path)
    used = {prefix + name: key for name, key in own_keys.items() if prefix + name in entries}
    state = {key: entries[name].tensor for name, key in used.items()}
    _require_same_shapes(state, model.state_dict(), path)

    harmless = {prefix + _unwrapped(name) for name, _ in model.named_buffers()}
    harmless |= {other + name for other in copies for name in own_keys}
    holders = {entries[name].holder for name in used}
    extra = []
    passed_over = []
    for name, entry in entries.items():
        if name in used:
            continue
        short_name = name.removeprefix(prefix).removeprefix("state_dict.")
        part = short_name.partition(".")[0]
        is_a_weight = entry.holder in holders or name.endswith((".weight", ".bias"))
        is_unused = name in harmless or part in training_only or TRAINING_ONLY.search(short_name)
        if is_a_weight and not is_unused:
            extra.append(short_name)
        else:
            passed_over.append(short_name if hasattr(model, part) else part)

    missing = _load_and_list_missing(model, state)
    if missing or extra:
        raise BadInput(
            f"{path} is for another model: it lacks {len(missing)} weights {missing[:2]}, and has "
            f"{len(extra)} others {extra[:2]}. A name in both zoos may need torchvision: in front. "
            "If the others are not used in inference, save the model's state_dict() alone."
        )
    if not passed_over:
        return f"weights from {path}"
    others = textwrap.shorten(", ".join(dict.fromkeys(passed_over)), 200)
    return f"weights from {path} (passed over: {others})"


def _entries(value: object, holder: str = "") -> Iterator[tuple[str, _Entry]]:
    """Yield the tensors of nested dicts, with their keys joined by dots."""
    if not isinstance(value, Mapping):
        return
    for key, item in value.items():
        name = f"{holder}.{key}" if holder else str(key)
        if torch.is_tensor(item):
            yield _unwrapped(name), _Entry(item, holder)
        else:
            yield from _entries(item, name)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _prefixes_of_copies(entries: Mapping[str, _Entry], own_keys: Mapping[str, str]) -> list[str]:
    """Return the prefixes, such as "state_dict.net.", under which the most weights are found."""
    counts: Counter[str] = Counter()
    for name in entries:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if name[start:] in own_keys)
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count == most] or [""]


def _choose_copy(
    copies: list[str], entries: Mapping[str, _Entry], own_keys: Mapping[str, str], path: StrPath
) -> str:
    """Take the trained copy rather than its average or its teacher. Refuse any other choice."""
    trained = [prefix for prefix in copies if not AVERAGED.search(prefix)]
    usual = [prefix for prefix in trained if set(prefix.split(".")[:-1]) <= USUAL_PLACES]
    first, *others = usual or trained or copies

    def is_like_the_first(prefix: str) -> bool:
        for name in own_keys:
            ours = entries.get(first + name)
            theirs = entries.get(prefix + name)
            if ours and not (theirs and torch.equal(ours.tensor, theirs.tensor)):
                return False
        return True

    if not all(map(is_like_the_first, others)):
        raise BadInput(
            f"{path} holds several such models, under {[first, *others]}. Save one by itself."
        )
    return first


def _require_same_shapes(
    state: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor], path: StrPath
) -> None:
    head = list(wanted)[-2:]
    for key in reversed(list(wanted)):
        if key not in state or state[key].shape == wanted[key].shape:
            continue
        if key in head and state[key].ndim:
            hint = f"Give --num-classes {len(state[key])}"
        elif "pos_embed" in key:
            hint = "Give the --image-size that it was trained at"
        else:
            hint = "Name the right model"
        raise BadInput(
            f"In {path}, {key} has shape {tuple(state[key].shape)}, and the model's is "
            f"{tuple(wanted[key].shape)}. {hint}."
        )


def _load_and_list_missing(model: torch.nn.Module, state: dict[str, torch.Tensor]) -> list[str]:
    """Load `state`, and return the keys that got no value, not even through a tied weight."""
    missing, _ = model.load_state_dict(state, strict=False)
    own = model.state_dict(keep_vars=True)
    loaded = {id(own[key]) for key in state}
    return [key for key in missing if id(own[key]) not in loaded]
