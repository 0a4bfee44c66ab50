"""INT8 and FP8 quantization of a PyTorch module, by NVIDIA's ModelOpt."""

import glob
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from types import ModuleType

import torch
from torch import nn

from trtkit import machine
from trtkit.error_hints import explain
from trtkit.errors import BadInput, BuildFailed, NbhelpersError, Unavailable, brief
from trtkit.export import calibration, layer_choice
from trtkit.export.calls import Flat, Inputs, name_inputs
from trtkit.measure.tensors import tensors_in
from trtkit.progress import progress, quietly
from trtkit.runtime.casting import cast, copy_of

BITS = {"int8": 8, "fp8": (4, 3)}  # as ModelOpt writes them


def quantize(
    model: nn.Module,
    calls: Sequence[Inputs],
    precision: str = "int8",
    *,
    leave_out: Sequence[str] = (),
) -> nn.Module:
    """Return a copy of `model`, calibrated by ModelOpt in "int8" or "fp8", for `export_onnx`.

    Each dense layer and convolution gets one scale for its input. A dense layer's weights get one
    scale, and a convolution's get one for each output channel. A stem on up to 4 channels and the
    last layer stay as they are. So do convolutions in FP8, which TensorRT-RTX gets wrong, and
    layers that ModelOpt cannot quantize: a warning lists those.

    Args:
        model: The model, which is left as it was.
        calls: A list of typical inputs.
        precision: "int8" or "fp8".
        leave_out: Patterns that name more layers to leave as they are.

    Returns:
        The copy. It runs in PyTorch, where it only rounds, and is no faster.

    Raises:
        BadInput: If a call fails or holds NaN, or if no layer can be quantized.
        BuildFailed: If ModelOpt fails, or its result does not run or is not finite.
        Unavailable: If ModelOpt is not installed.

    Example:
        >>> quantized = quantize(model, images.split(32), leave_out=["blocks.0.*"])
        >>> export_onnx(quantized, x, "int8.onnx")
    """
    has_calls = isinstance(calls, list | tuple) and len(calls) > 0
    if precision not in BITS or not has_calls:
        raise BadInput("quantize takes a list of calls to calibrate on, and 'int8' or 'fp8'.")
    modelopt = _import_modelopt()
    named = [name_inputs(model, call) for call in calls]
    calibration.refuse_nan(named)

    def calibrate(model: nn.Module, calls: Sequence[Inputs] = calls) -> None:
        for call in progress(calls, "Calibrating"):
            try:
                _run(model, call)
            except Exception as error:  # the user's own code, or ModelOpt's check for infinity
                cause = calibration.infinite_input(named) + explain(error)
                raise BadInput(f"A call to calibrate on fails. {cause}") from error

    quantized = copy_of(model).eval().requires_grad_(False)
    layer_choice.expose_layers(quantized)
    ran = layer_choice.layers_run(quantized, lambda: calibrate(quantized, calls[:1]))
    chosen, skipped = layer_choice.choose(quantized, ran, precision, leave_out)
    if not chosen:
        raise BadInput(f"No dense layer or convolution is left to quantize. {skipped}".strip())
    quantized = _apply(modelopt, quantized, _recipe(chosen, precision), calibrate)
    _require_scales(quantized, list(chosen))
    _require_finite_answers(model, quantized, calls[0])
    if skipped:
        warnings.warn(skipped, stacklevel=2)
    return quantized


def _import_modelopt() -> ModuleType:
    try:
        with quietly():
            import modelopt.torch.quantization as modelopt
    except ImportError as error:
        command = machine.install_command("quantize")
        raise Unavailable(f"ModelOpt does not load ({brief(error)}). Run: {command}") from error
    return modelopt


def _recipe(weight_axes: Mapping[str, int | None], precision: str) -> dict[str, object]:
    """Return ModelOpt's settings: every quantizer off, and then these layers' two on."""
    settings: list[dict[str, object]] = [{"quantizer_name": "*", "enable": False}]
    for name, weight_axis in weight_axes.items():
        for side, axis in (("input", None), ("weight", weight_axis)):
            quantizer = f"{name}.{side}_quantizer".lstrip(".")
            scale = {"num_bits": BITS[precision], "axis": axis}
            settings.append({"quantizer_name": glob.escape(quantizer), "cfg": scale})
    return {"quant_cfg": settings, "algorithm": "max"}


def _apply(
    modelopt: ModuleType,
    model: nn.Module,
    recipe: dict[str, object],
    calibrate: Callable[[nn.Module], None],
) -> nn.Module:
    try:
        with quietly(), redirect_stdout(io.StringIO()):
            return modelopt.quantize(model, recipe, calibrate).requires_grad_(False)
    except NbhelpersError:
        raise
    except Exception as error:  # ModelOpt's errors share no base class
        raise BuildFailed(f"ModelOpt could not quantize the model. {explain(error)}") from error


@torch.no_grad()
def _run(model: nn.Module, call: Inputs, samples: int | None = None) -> list[torch.Tensor]:
    """Run a call, or its first `samples`, on the model's device and in its type."""
    like = next(model.parameters(), torch.empty(0))
    given = []
    for x in name_inputs(model, call).values():
        part = x[:samples] if x.ndim else x
        dtype = like.dtype if x.is_floating_point() else x.dtype
        given.append(part.to(like.device, dtype, copy=True))
    return tensors_in(Flat(model, call).call(given))


def _require_scales(quantized: nn.Module, names: Sequence[str]) -> None:
    """A quantizer that calibration did not reach would compute its scale anew from each call."""
    for name in names:
        layer = quantized.get_submodule(name)
        for side in ("input_quantizer", "weight_quantizer"):
            if getattr(getattr(layer, side, None), "amax", None) is None:
                raise BuildFailed(f"ModelOpt did not calibrate {name!r}. Name it in leave_out.")


def _require_finite_answers(model: nn.Module, quantized: nn.Module, call: Inputs) -> None:
    """Run the result: two samples on the CPU if it can, since a GPU first compiles an extension."""
    with quietly():
        try:
            samples = 2
            answers = _run(cast(quantized, torch.float32, device="cpu"), call, samples)
        except Exception:  # the model is tied to its device, its type or its batch
            samples = None
            try:
                answers = _run(quantized, call)
            except Exception as error:
                raise BuildFailed(f"The quantized model fails. {explain(error)}") from error
        if not all(x.isfinite().all() for x in answers):
            calibration.require_as_finite(answers, _run(copy_of(model).eval(), call, samples))


def has_quantizers(model: nn.Module) -> bool:
    """Say whether a model has ModelOpt's quantizers, as modules or as traced nodes."""
    for module in model.modules():
        if type(module).__name__ == "TensorQuantizer":
            return True
        nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
        if any(is_quantizer(node) for node in nodes):
            return True
    return False


def is_quantizer(node: object) -> bool:
    """Say whether a traced node is ModelOpt's, which rounds a tensor to fewer bits and back."""
    return str(getattr(node, "target", "")) == "tensorrt.quantize_op.default"
