"""Exact rewrites of image models into forms that suit TensorRT. Each returns a checked copy."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.optimization import fuse

from nbhelpers.errors import BadInput, BuildFailed, WrongAnswer, brief
from nbhelpers.runtimes.baselines import cast, copy_of
from nbhelpers.runtimes.exporting.before_after import require_same
from nbhelpers.runtimes.inputs import ModelInputs
from nbhelpers.vision.rewrites.convs import is_plain
from nbhelpers.vision.rewrites.shortcuts import MergedConvs
from nbhelpers.vision.rewrites.splits import CHANNEL_PARTS, SplitChannels, SplitRows, SplitTaps
from nbhelpers.vision.rewrites.stems import PooledStem, SpaceToDepthConv

SIDES = ((64, 96), (224, 224), (32, 32))


def rewrite_for(model: nn.Module, *shapes: Sequence[int]) -> nn.Module:
    """Apply the rewrites that suit `model` and the shapes of the images that it will be given."""
    sides = {tuple(shape[2:]) for shape in shapes}
    in_fours = len(sides) == 1 and not any(side % 4 for side in sides.pop())
    if in_fours and _has_resnet_stem(model):
        rewritten = pooled_stem(model)
        with suppress(BadInput):  # one that cannot be traced keeps its shortcuts
            rewritten = merge_shortcuts(rewritten)
    else:
        rewritten = space_to_depth_stem(model)
    if all(shape[0] == 1 for shape in shapes):
        rewritten = split_channels(split_rows(rewritten))
    return _checked(model, rewritten, *shapes)


def space_to_depth_stem(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with its first convolution as a `SpaceToDepthConv`."""
    convs = [name for name, layer in model.named_modules() if name and isinstance(layer, nn.Conv2d)]
    if not convs or not _is_stem(model.get_submodule(convs[0])):
        raise BadInput(
            "This rewrite needs a model whose first convolution is a plain, square nn.Conv2d with "
            "stride 2 and at most 4 input channels."
        )
    return _replace(model, convs[:1], SpaceToDepthConv)


def pooled_stem(model: nn.Module) -> nn.Module:
    """Return a copy of a ResNet, in evaluation mode, with a `PooledStem`."""
    if not _has_resnet_stem(model):
        raise BadInput(
            "This rewrite needs a ResNet's stem: a 7x7 conv1, then bn1, a ReLU and a 3x3 maxpool. "
            "space_to_depth_stem suits more models."
        )
    rewritten = copy_of(model).eval()
    rewritten.conv1 = PooledStem(rewritten.conv1, rewritten.bn1)
    rewritten.bn1, rewritten.maxpool = nn.Identity(), nn.Identity()
    return _checked(model, rewritten).eval()


def merge_shortcuts(model: nn.Module) -> nn.Module:
    """Return a copy with batch norm folded, and each sum of two 1x1 convolutions merged.

    Such a sum ends the first block of each stage of a ResNet-50. `torch.fx` must be able to trace
    the model, and the two outputs must have one shape.
    """
    try:
        traced: Any = torch.fx.symbolic_trace(copy_of(model).eval())
        _unshare(traced)
        traced = fuse(traced, inplace=True, no_trace=True)
    except Exception as error:  # tracing runs the user's own code, which may raise anything
        raise BadInput(f"This needs a model that torch.fx traces. {brief(error)}") from error
    for node in list(traced.graph.nodes):
        if convs := _summed_convs(traced, node):
            name, terms = f"merged_{node.name}", node.args
            traced.add_submodule(name, MergedConvs(*convs))
            node.op, node.target, node.args = "call_module", name, tuple(t.args[0] for t in terms)
            for term in terms:
                traced.graph.erase_node(term)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return _checked(model, traced).eval()


def split_taps(model: nn.Module, min_channels: int = 256) -> nn.Module:
    """Return a copy with each wide, plain 3x3 convolution as a `SplitTaps`."""
    return _replace(model, _wide_convs(model, 3, min_channels), SplitTaps)


def split_rows(model: nn.Module, min_channels: int = 128) -> nn.Module:
    """Return a copy with each wide, plain 3x3 convolution as a `SplitRows`."""
    return _replace(model, _wide_convs(model, 3, min_channels), SplitRows)


def split_channels(model: nn.Module, min_channels: int = 1024) -> nn.Module:
    """Return a copy with each wide, plain 1x1 convolution as a `SplitChannels`."""
    wide = _wide_convs(model, 1, min_channels)
    names = [name for name, conv in wide.items() if conv.in_channels % CHANNEL_PARTS == 0]
    return _replace(model, names, SplitChannels)


def _wide_convs(model: Any, size: int, min_channels: int) -> dict[str, Any]:
    plain = {name: conv for name, conv in model.named_modules() if name and is_plain(conv, size)}
    return {name: conv for name, conv in plain.items() if conv.in_channels >= min_channels}


def _is_stem(conv: Any) -> bool:
    if type(conv) is not nn.Conv2d or conv.in_channels > 4:
        return False
    square = len(set(conv.kernel_size)) == len(set(conv.padding)) == 1
    form = (conv.stride, conv.dilation, conv.groups, conv.padding_mode)
    return square and form == ((2, 2), (1, 1), 1, "zeros")


def _has_resnet_stem(model: nn.Module) -> bool:
    """Say whether `model` names its first layers as timm's and torchvision's plain ResNets do."""
    layers: Any = dict(model.named_children())
    conv, norm, pool = (layers.get(name) for name in ("conv1", "bn1", "maxpool"))
    kinds = [type(layer) for layer in (norm, layers.get("act1", layers.get("relu")), pool)]
    if kinds != [nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d] or pool.ceil_mode:
        return False
    window = (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    return _is_stem(conv) and is_plain(conv, 7) and window == (3, 2, 1, 1)


def _unshare(traced: Any) -> None:
    """Give each further call of a layer its own copy, into which to fold its batch norm."""
    seen = set()
    for node in traced.graph.find_nodes(op="call_module"):
        layer = traced.get_submodule(node.target)
        if layer in seen and isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            node.target = f"copy_{node.name}"
            traced.add_submodule(node.target, copy_of(layer))
        seen.add(layer)


def _summed_convs(traced: Any, node: Any) -> list[Any]:
    """Return the two convolutions whose sum `node` is, if they can be merged."""
    # With nothing run in between, no in-place operator can have changed their inputs.
    if node.target is not operator.add or set(node.args) != {node.prev, node.prev.prev}:
        return []
    if any(t.op != "call_module" or len(t.users) > 1 or not t.args for t in node.args):
        return []
    first, second = (traced.get_submodule(term.target) for term in node.args)
    alike = is_plain(first, 1) and is_plain(second, 1) and first.out_channels == second.out_channels
    return [first, second] if alike else []


def _replace(model: nn.Module, names: Iterable[str], form: Callable[[Any], nn.Module]) -> nn.Module:
    rewritten = copy_of(model)
    for name in names:
        rewritten.set_submodule(name, form(rewritten.get_submodule(name)))
    return _checked(model, rewritten)


def _checked(model: nn.Module, rewritten: nn.Module, *shapes: Sequence[int]) -> nn.Module:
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
