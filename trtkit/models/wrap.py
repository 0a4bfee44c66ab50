"""From a module or a file that the caller already has, and its inputs, to a `Model`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from trtkit.errors import BadInput
from trtkit.export import tracing
from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes, as_ranges
from trtkit.export.onnx_file import OnnxFile
from trtkit.models.onnx_model import OnnxModel, Original
from trtkit.models.torch_model import TorchModel
from trtkit.paths import StrPath


def wrap_model(
    model: torch.nn.Module | torch.export.ExportedProgram | StrPath,
    inputs: Inputs,
    *,
    name: str | None = None,
    shapes: Shapes | None = None,
    device: str = "cpu",
    reference: Original | None = None,
    keep_fp32: Sequence[str] = (),
    calibration: Sequence[Inputs] = (),
) -> TorchModel | OnnxModel:
    """Join a model and its inputs. The arguments are those of `benchmark`.

    Returns:
        An `OnnxModel` for a path, and otherwise a `TorchModel`.

    Raises:
        BadInput: If `model` is neither a module nor an ONNX file, or a module has a `reference`.
    """
    ranges = as_ranges(shapes)
    if isinstance(model, str | Path):
        file = OnnxFile(model)
        return OnnxModel(
            name=name or file.path.name,
            onnx_file=file,
            file=file.path,
            make_inputs=lambda batch: inputs,
            ranges=ranges,
            device=device,
            calibration=calibration,
            original=reference,
            keep_fp32=keep_fp32,
        )
    module = tracing.runnable(model)
    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"The model must be an nn.Module or an ONNX file, not {type(model)}.")
    if reference is not None:
        raise BadInput("reference= is for an ONNX file. A module's is itself, in FP32.")
    return TorchModel(
        name=name or type(model).__name__,
        module=module,
        make_inputs=lambda batch: inputs,
        ranges=ranges,
        device=device,
        calibration=calibration,
    )
