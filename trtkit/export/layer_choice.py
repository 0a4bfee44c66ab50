"""Which layers of a module ModelOpt is to quantize, and why the others stay as they are."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from trtkit.errors import BadInput
from trtkit.export.calibration import not_quantized

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
MAX_STEM_CHANNELS = 4
UNSUPPORTED = "ModelOpt has no quantized form of them that exports"
NOT_CALLED = "the first calibration batch did not call them"
FP8_CONVOLUTION = "TensorRT-RTX gets FP8 convolutions wrong (INT8 takes them)"


def expose_layers(model: nn.Module) -> None:
    """Change a copy of a model so that its layers are called, and hold plain weights."""
    for module in list(model.modules()):
        if isinstance(module, nn.TransformerEncoderLayer):
            # Only its fast path reads this flag, and that path calls none of its layers.
            module.activation_relu_or_gelu = 0
        if _is_dense_or_convolution(module):
            _fold_computed_weights(module)


def layers_run(model: nn.Module, run: Callable[[], None]) -> list[nn.Module]:
    """Return the dense layers and convolutions that `run` calls, in the order of the calls."""
    ran: list[nn.Module] = []
    layers = filter(_is_dense_or_convolution, model.modules())
    hooks = [layer.register_forward_pre_hook(lambda m, _: ran.append(m)) for layer in layers]
    run()
    for hook in hooks:
        hook.remove()
    return ran


def choose(
    model: nn.Module, ran: Sequence[nn.Module], precision: str, leave_out: Sequence[str]
) -> tuple[dict[str, int | None], str]:
    """Choose the layers to quantize.

    Args:
        model: The model, after `expose_layers`.
        ran: What `layers_run` returned.
        precision: "int8" or "fp8".
        leave_out: Patterns that name layers to leave as they are.

    Returns:
        Each chosen layer's name, with the axis of its weight's scales (None for one scale); and
        sentences that list the other layers, but for the stem, the last and those left out.

    Raises:
        BadInput: If a pattern names no layer.
    """
    from modelopt.torch.quantization.nn import QuantModuleRegistry

    layers = {name: layer for name, layer in model.named_modules() if _has_matmuls(layer)}
    left_out: set[str] = set()
    for pattern in leave_out:
        matched = {name for name in layers if fnmatchcase(name, pattern)}
        if not matched:
            raise BadInput(f"leave_out has {pattern!r}, which names no dense layer or convolution.")
        left_out |= matched

    exempt = _stem_and_last(ran)
    for layer in layers.values():
        if isinstance(layer, nn.MultiheadAttention):
            exempt.add(layer.out_proj)  # the attention layer reads its weights, and is listed
    chosen = {}
    skipped = defaultdict(list)
    for name, layer in layers.items():
        if name in left_out or layer in exempt:
            continue
        label = f"{name} ({type(layer).__name__})".strip()
        if not _is_dense_or_convolution(layer) or type(layer) not in QuantModuleRegistry:
            skipped[UNSUPPORTED].append(label)
        elif layer not in ran:
            skipped[NOT_CALLED].append(label)
        elif precision == "fp8" and isinstance(layer, CONVOLUTIONS + TRANSPOSED):
            skipped[FP8_CONVOLUTION].append(label)
        else:
            chosen[name] = _weight_axis(layer)
    return chosen, not_quantized(skipped)


def _stem_and_last(ran: Sequence[nn.Module]) -> set[nn.Module]:
    """Return the layers that lose most to quantization, unless the model has no others."""
    inner = {layer for layer in ran[:-1] if not _is_stem(layer)}
    return set(ran) - inner if inner else set()


def _is_dense_or_convolution(module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D  # GPT-2's dense layer

    return isinstance(module, (nn.Linear, Conv1D, *CONVOLUTIONS, *TRANSPOSED))


def _has_matmuls(module: nn.Module) -> bool:
    others = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.Bilinear)
    return _is_dense_or_convolution(module) or isinstance(module, others)


def _is_stem(layer: nn.Module) -> bool:
    return isinstance(layer, CONVOLUTIONS + TRANSPOSED) and layer.in_channels <= MAX_STEM_CHANNELS


def _weight_axis(layer: nn.Module) -> int | None:
    """An FP16 matmul with a scale for each channel gives NaN in TensorRT-RTX, so it gets one."""
    if isinstance(layer, CONVOLUTIONS):
        return 0
    if isinstance(layer, TRANSPOSED) and layer.groups == 1:  # with groups, no axis is the outputs
        return 1
    return None


@torch.no_grad()
def _fold_computed_weights(layer: nn.Module) -> None:
    """Replace a weight that weight norm, spectral norm or pruning computes with its value."""
    for remove in (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm, prune.remove):
        with suppress(ValueError):  # the layer has none of this kind
            remove(layer, "weight")
    if not parametrize.is_parametrized(layer):
        return
    # remove_parametrizations edits the layer's class, which a copy shares with the original.
    names = [name for name, _ in layer.get_submodule("parametrizations").named_children()]
    values = {name: getattr(layer, name) for name in names}
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations
    for name, value in values.items():
        layer.register_parameter(name, nn.Parameter(value, requires_grad=False))
