"""Exact rewrites of image models into forms that suit TensorRT. Each returns a checked copy."""

from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from nbhelpers.errors import BadInput
from nbhelpers.vision.rewrites.checked import checked
from nbhelpers.vision.rewrites.shortcuts import merge_shortcuts
from nbhelpers.vision.rewrites.splits import split_channels, split_rows
from nbhelpers.vision.rewrites.splits import split_taps as split_taps
from nbhelpers.vision.rewrites.stems import find_stem as find_stem
from nbhelpers.vision.rewrites.stems import has_resnet_stem, pooled_stem, space_to_depth_stem


def rewrite_for(model: nn.Module, *shapes: Sequence[int]) -> nn.Module:
    """Apply the rewrites that suit `model` and the shapes of the images that it will be given."""
    sides = {tuple(shape[2:]) for shape in shapes}
    in_fours = len(sides) == 1 and not any(side % 4 for side in sides.pop())
    if in_fours and has_resnet_stem(model):
        rewritten = pooled_stem(model)
        with suppress(BadInput):  # one that cannot be traced keeps its shortcuts
            rewritten = merge_shortcuts(rewritten)
    else:
        rewritten = space_to_depth_stem(model)
    if all(shape[0] == 1 for shape in shapes):
        rewritten = split_channels(split_rows(rewritten))
    return checked(model, rewritten, *shapes)
