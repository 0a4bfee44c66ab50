"""Holding a rewritten image model to the original, when no example of its input is given."""

import warnings
from collections.abc import Sequence
from itertools import product

import torch
from torch import nn

from nbhelpers.errors import BuildFailed, WrongAnswer
from nbhelpers.runtimes.baselines import cast, copy_of
from nbhelpers.runtimes.exporting.before_after import require_same
from nbhelpers.runtimes.inputs import ModelInputs

SIDES = ((64, 96), (224, 224), (32, 32))


def checked(model: nn.Module, rewritten: nn.Module, *shapes: Sequence[int]) -> nn.Module:
    """Return `rewritten` if it gives the answers of `model`; else warn, and return a plain copy.

    They are compared on noise, in the first of `shapes` or of a few usual ones that `model` takes.
    """
    before, after = (cast(m, torch.float32, device="cpu") for m in (model, rewritten))
    channels = [m.in_channels for m in model.modules() if isinstance(m, nn.Conv2d)][:1]
    usual = [(count, *sides) for sides, count in product(SIDES, [*channels, 3, 1])]
    for shape in [shape[1:] for shape in shapes] + usual:
        x = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
        try:
            before(x.clone())
        except Exception:  # the model's own code
            continue
        try:
            require_same(before, after, ModelInputs({"x": x}))
        except (WrongAnswer, BuildFailed) as error:
            warnings.warn(
                f"This rewrite does not suit the model, and was left out. {error}", stacklevel=3
            )
            return copy_of(model)
        return rewritten
    warnings.warn("This rewrite is unchecked: the model takes no usual image.", stacklevel=3)
    return rewritten
