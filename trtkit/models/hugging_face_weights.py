"""Loading a Transformers model's weights whole, or refusing them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from trtkit.errors import BadInput
from trtkit.models.tensor_files import load_weights, read_tensors


def require_no_missing(missing: Collection[str], name: str) -> None:
    """Refuse a model for which Transformers would make up some weights at random."""
    if missing:
        raise BadInput(
            f"{name} lacks {len(missing)} of its weights, such as {sorted(missing)[:2]}, so they "
            "would be random. See that `architectures` in its config.json is the trained model."
        )


def load_in_library_format(model: PreTrainedModel, path: Path) -> bool:
    """Load a checkpoint that Transformers wrote, and say whether it was a whole one of `model`.

    Transformers renames keys, ties weights and drops old buffers as it loads.
    """
    state = read_tensors(path, "checkpoint", skip_objects=True)
    if not (isinstance(state, Mapping) and all(map(torch.is_tensor, state.values()))):
        return False
    loaded, report = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=dict(state),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if any(report[f"{problem}_keys"] for problem in ("missing", "unexpected", "mismatched")):
        return False
    model.load_state_dict(loaded.state_dict())
    return True


def load_checkpoint(model: PreTrainedModel, path: Path) -> str:
    """Load a checkpoint of `model`, and say in words what was loaded.

    Raises:
        BadInput: If it is not a whole checkpoint of this model.
    """
    if load_in_library_format(model, path):
        return f"weights from {path}"
    return load_weights(model, path)
