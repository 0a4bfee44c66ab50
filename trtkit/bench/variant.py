"""The back ends, and a variant: one form of a model on one of them."""

from dataclasses import dataclass

from trtkit.errors import BadInput
from trtkit.measure.tensors import DTYPES, EIGHT_BITS
from trtkit.runtime import libraries
from trtkit.runtime.capabilities import why_missing
from trtkit.runtime.ort_runner import has_provider

# Each back end's name in a table, and the `backend` of its rows.
BACKENDS = {
    "eager": ("PyTorch eager", "eager"),
    "torch.compile": ("torch.compile", "torch.compile"),
    "onnxruntime": ("ONNX Runtime", "onnxruntime"),
    "onnxruntime-tensorrt": ("ONNX Runtime's TensorRT provider", "onnxruntime"),
    "torch-tensorrt": ("Torch-TensorRT", "torch-tensorrt"),
    "tensorrt": ("ONNX to TensorRT", "tensorrt"),
}


@dataclass(frozen=True)
class Variant:
    """A back end and a precision; if it is tuned, the rules applied and the streams used."""

    backend: str
    precision: str
    tuned: bool = False
    rules: tuple[str, ...] = ()
    lanes: int = 1

    @classmethod
    def parse(cls, text: str, precision: str | None, device: str) -> "Variant":
        """Read BACKEND[+tuned][:PRECISION]. TensorRT and torch.compile default to FP16 on a GPU."""
        name, _, stated = text.partition(":")
        backend = name.removesuffix("+tuned")
        half = device == "cuda" and backend not in ("eager", "onnxruntime")
        precision = stated or precision or ("fp16" if half else "fp32")
        if backend not in BACKENDS or precision not in DTYPES | EIGHT_BITS:
            raise BadInput(
                f"There is no back end {text!r} in {precision}. Back ends: {', '.join(BACKENDS)}. "
                f"Precisions: {', '.join(DTYPES | EIGHT_BITS)}."
            )
        return cls(backend, precision, name != backend)

    @property
    def label(self) -> str:
        tuned = ", rewritten" if self.tuned else ""
        return f"{BACKENDS[self.backend][0]} {self.precision.upper()}{tuned}"


def runnable_here(device: str, precision: str | None) -> list[str]:
    """List every back end that this machine has."""
    names = ["eager", "torch.compile"]
    if has_provider(device):
        names += ["onnxruntime"]
    if device == "cuda" and why_missing("gpu") is None:
        if has_provider("tensorrt") and not libraries.is_rtx():
            names += ["onnxruntime-tensorrt"]
        if not (precision == "int8" and libraries.is_rtx()):
            names += ["torch-tensorrt"]
        names += ["tensorrt", "tensorrt+tuned", "torch.compile+tuned"]
    return names
