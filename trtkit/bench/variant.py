"""The backends, and a variant: one form of a model on one of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trtkit.errors import BadInput
from trtkit.measure.tensors import DTYPES, EIGHT_BITS
from trtkit.models.model import Model
from trtkit.models.onnx_model import OnnxModel
from trtkit.runtime import libraries
from trtkit.runtime.capabilities import why_missing
from trtkit.runtime.ort_runner import has_provider


class BackendNames(NamedTuple):
    """What a table calls a backend, and the `backend` field of its rows."""

    label: str
    in_rows: str


BACKENDS = {
    "eager": BackendNames("PyTorch eager", "eager"),
    "torch.compile": BackendNames("torch.compile", "torch.compile"),
    "onnxruntime": BackendNames("ONNX Runtime", "onnxruntime"),
    "onnxruntime-tensorrt": BackendNames("ONNX Runtime's TensorRT provider", "onnxruntime"),
    "torch-tensorrt": BackendNames("Torch-TensorRT", "torch-tensorrt"),
    "tensorrt": BackendNames("ONNX to TensorRT", "tensorrt"),
}
TAKE_ONNX = ("onnxruntime", "onnxruntime-tensorrt", "tensorrt")
PRECISIONS = (*DTYPES, *EIGHT_BITS)


@dataclass(frozen=True)
class Variant:
    """One form of a model.

    Attributes:
        backend: A key of `BACKENDS`.
        precision: One of `PRECISIONS`.
        tuned: Whether the model is rewritten for this backend.
        rules: The rewrite rules that are applied.
        num_streams: How many CUDA streams share the batch.
    """

    backend: str
    precision: str
    tuned: bool = False
    rules: tuple[str, ...] = ()
    num_streams: int = 1

    @classmethod
    def parse(cls, text: str, precision: str | None, device: str) -> "Variant":
        """Read a variant's name.

        Args:
            text: BACKEND[+tuned][:PRECISION].
            precision: The precision if `text` has none. Without either, TensorRT and
                torch.compile take FP16 on a GPU, and the rest take FP32.
            device: Where it is to run.

        Returns:
            The variant.

        Raises:
            BadInput: If the backend or the precision is unknown.
        """
        name, _, stated = text.partition(":")
        backend = name.removesuffix("+tuned")
        defaults_to_fp16 = device == "cuda" and backend not in ("eager", "onnxruntime")
        precision = stated or precision or ("fp16" if defaults_to_fp16 else "fp32")
        if backend not in BACKENDS or precision not in PRECISIONS:
            raise BadInput(
                f"There is no backend {text!r} in {precision}. Backends: {', '.join(BACKENDS)}. "
                f"Precisions: {', '.join(PRECISIONS)}."
            )
        return cls(backend, precision, tuned=name != backend)

    @property
    def label(self) -> str:
        """The label of its row."""
        suffix = ", rewritten" if self.tuned else ""
        return f"{BACKENDS[self.backend].label} {self.precision.upper()}{suffix}"


def baseline_of(model: Model) -> Variant:
    """Return the variant that always runs first: the model as it came."""
    backend = "onnxruntime" if isinstance(model, OnnxModel) else "eager"
    return Variant(backend, model.precision)


def variants_of(model: Model, names: Sequence[str] | None, precision: str | None) -> list[Variant]:
    """Turn backends' names into variants of a model.

    Args:
        model: The model.
        names: Names for `Variant.parse`. None is every backend that can run the model here.
        precision: The precision of each name that states none.

    Returns:
        The variants, which may include the baseline and may repeat.

    Raises:
        BadInput: If a name is unknown, or an ONNX file cannot be converted to a precision.
    """
    if isinstance(model, OnnxModel):
        return _variants_of_a_file(model, names, precision)
    if names is None:
        names = runnable_here(model.device, precision)
        precision = precision or ("fp16" if model.device == "cuda" else "fp32")
    return [Variant.parse(name, precision, model.device) for name in names]


def _variants_of_a_file(
    model: OnnxModel, names: Sequence[str] | None, precision: str | None
) -> list[Variant]:
    if names is None:
        names = [name for name in runnable_here(model.device, precision) if name in TAKE_ONNX]
    if precision is None and model.keep_fp32:
        precision = "fp16"
    variants = []
    for name in names:
        asked = Variant.parse(name, None, model.device)
        stated = name.partition(":")[2]
        plain = Variant(asked.backend, model.precision_for(stated or precision))
        variants += [plain, replace(plain, tuned=asked.tuned)]
    return variants


def runnable_here(device: str, precision: str | None) -> list[str]:
    """List every backend that this machine has for a device and a precision."""
    names = ["eager", "torch.compile"]
    if has_provider(device):
        names.append("onnxruntime")
    if device != "cuda" or why_missing("gpu"):
        return names
    if has_provider("tensorrt") and not libraries.is_rtx():
        names.append("onnxruntime-tensorrt")
    if not (precision == "int8" and libraries.is_rtx()):
        names.append("torch-tensorrt")
    return [*names, "tensorrt", "tensorrt+tuned", "torch.compile+tuned"]
